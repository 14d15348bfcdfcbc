"""The time that `sealfed predict` takes on a large CSV file, from its start to its exit."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from loading import table

import sealfed

ROWS = 300_000


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sealfed.run({"rounds": 1, "data": table(folder, 2_000)}, out=folder / "run")
        command = ["predict", folder / "run", table(folder, ROWS)["path"]]
        before, start = cpu_seconds(), time.perf_counter()
        with (folder / "predictions.csv").open("wb") as out:
            subprocess.run([sys.executable, "-m", "sealfed", *command], stdout=out, check=True)
        seconds, cpu = time.perf_counter() - start, cpu_seconds() - before
    print(f"{ROWS:,} rows: {seconds:.1f} s, and {cpu:.1f} s of CPU time")


def cpu_seconds():
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


if __name__ == "__main__":
    main()
