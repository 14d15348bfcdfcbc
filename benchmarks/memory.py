"""Peak memory of a site that encrypts and of a server that adds, each in a new process (Linux).

python benchmarks/memory.py
"""

import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import sealfed


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def growth(work):
    """The result of `work`, and how far it took the process above what it held before."""
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    return work(), megabytes("VmHWM") - before


def site(size):
    key = sealfed.SecretKey.generate()
    update = {"w": np.random.default_rng(0).standard_normal(size, np.float32)}
    ranges = sealfed.add(key.encrypt_ranges(update) for _ in range(2))
    upload, used = growth(lambda: key.encrypt(update, key.decrypt_ranges(ranges, update)))
    result = len(upload) / 1e6
    return f"| Encrypting {size:,} values, with a result of {result:.0f} MB | {used:.0f} |"


def server(files):
    _, used = growth(lambda: sealfed.add(file.read_bytes() for file in files))
    size = files[0].stat().st_size / 1e6
    return f"| Adding {len(files):,} uploads of {size:.1f} MB | {used:.0f} |"


def alone(work, argument):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(work, argument).result(), flush=True)


if __name__ == "__main__":
    print("| Work | Growth of the process at its peak, MB |\n|---|--:|", flush=True)
    alone(site, 100_000_000)
    key, update = sealfed.SecretKey.generate(), {"w": np.ones(1_000_000, np.float32)}
    layout = sealfed.Layout.fit([update] * 512)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(index)) for index in range(512)]
        for file in files:
            file.write_bytes(key.encrypt(update, layout))
        for count in (8, 64, 512):
            alone(server, files[:count])
