"""Time and memory from files to sites that are ready to train, at two sizes of each kind.

Each figure covers reading, the encrypted agreement of ten sites, encoding and scaling.
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image


def table(folder, rows):
    random = np.random.default_rng(0)
    columns = {f"x{n}": random.normal(size=rows).round(4) for n in range(15)}
    columns["x0"][::50] = np.nan
    columns |= {f"kind{n}": random.choice(list("abcdefgh"), rows) + "-kind" for n in range(4)}
    columns |= {"name": np.arange(rows).astype(str) + "-name", "site": np.arange(rows) % 10}
    pd.DataFrame(columns | {"label": np.arange(rows) % 3}).to_csv(folder / "a.csv", index=False)
    return {"path": folder / "a.csv", "site": "site"}


def images(folder, count):
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(folder / "one.jpg")
    content = (folder / "one.jpg").read_bytes()
    for n in range(count):
        place = folder / f"images/site{n % 10}/label{n % 3}"
        place.mkdir(parents=True, exist_ok=True)
        (place / f"{n}.jpg").write_bytes(content)
    return {"path": folder / "images"}


def load(data):
    from sealfed import Config
    from sealfed.data import file_data  # noqa: F401
    from sealfed.runtime.simulation.federation import Simulation
    from sealfed.runtime.study import prepare

    before, start = peak(), time.perf_counter()
    sites = Simulation(prepare(Config(data=data))).study.sites
    rows = sum(len(site.train) + len(site.test) for site in sites.values())
    return rows, time.perf_counter() - start, peak() - before


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def apart(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main():
    print("| Data | Rows | Seconds | Growth of the process, MB |\n|---|--:|--:|--:|")
    for make, sizes in ((table, (250_000, 1_000_000)), (images, (25_000, 100_000))):
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder:
                rows, seconds, memory = apart(load, apart(make, Path(folder), size))
            print(f"| {make.__name__} | {rows:,} | {seconds:.1f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
