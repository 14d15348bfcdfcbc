"""Time and memory from files to sites that are ready to train, at two sizes of each kind.

    python benchmarks/loading.py [--scale 0.1]

Each figure covers reading, the encrypted agreement of ten sites, encoding and scaling.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from made_up import images, table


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
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1, help="of the sizes")
    scale = parser.parse_args().scale
    print("| Data | Rows | Seconds | Growth of the process, MB |\n|---|--:|--:|--:|")
    for make, sizes in ((table, (250_000, 1_000_000)), (images, (25_000, 100_000))):
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder:
                rows, seconds, memory = apart(load, apart(make, Path(folder), int(scale * size)))
            print(f"| {make.__name__} | {rows:,} | {seconds:.1f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
