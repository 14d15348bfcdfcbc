"""A simulation and a sweep on FEMNIST: in one process, on local workers, and on a Dask cluster."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from ports import free_ports

import sealfed
from sealfed.base.cluster import connected

EXAMPLE = Path(__file__).parents[1] / "examples" / "femnist.toml"
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def dask(workers):
    [port] = free_ports(1)
    address, start = f"tcp://127.0.0.1:{port}", [sys.executable, "-m", "dask"]
    commands = [["scheduler", "--port", str(port)]]
    commands += [["worker", address, "--no-nanny", "--nthreads", "1"]] * workers
    options = {"stderr": subprocess.DEVNULL, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
    processes = [subprocess.Popen([*start, *each, *LOOPBACK], **options) for each in commands]
    try:
        with connected(address) as cluster:
            while len(cluster.workers()) < workers:
                time.sleep(0.2)
        yield address
    finally:
        for process in processes:
            process.kill()
            process.wait()


def seconds(data, workers, cluster=None):
    """Of one run, and of a sweep of four short ones."""
    common = [f"data.path={data}", "method.name=fedavg"]
    started = time.perf_counter()
    config = sealfed.Config.load(EXAMPLE, [*common, f"train.workers={workers}"])
    sealfed.run(config, cluster=cluster)
    between = time.perf_counter()
    config = sealfed.Config.load(EXAMPLE, [*common, "rounds=10", "sweep.seeds=[0,1]"])
    with tempfile.TemporaryDirectory() as out:
        sealfed.sweep(config, out, jobs=workers, cluster=cluster)
    return between - started, time.perf_counter() - between


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("femnist", type=Path)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    given = parser.parse_args()
    print("| Workers | | A run, s | A sweep, s |\n|--:|---|--:|--:|")
    for count in given.workers:
        row = "| {} | {} | {:.1f} | {:.1f} |"
        print(row.format(count, "local", *seconds(given.femnist.resolve(), count)), flush=True)
        with dask(count) as address:
            found = seconds(given.femnist.resolve(), count, address)
        print(row.format(count, "Dask", *found), flush=True)
