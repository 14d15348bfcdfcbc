"""The time of short commands on a table of 400 rows, beside that of their largest imports alone."""

import resource
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

CONFIG = 'rounds = 1\ndata = {path = "rows.csv", split = "iid", sites = 3}\n'
RUN = "-m sealfed run study.toml --out run --overwrite"
COMMANDS = {
    "import torch, pandas": "-c 'import torch, pandas'",
    "run": RUN,
    "run, AdamW": f"{RUN} --set train.optimizer=adamw",
    "predict": "-m sealfed predict run rows.csv",
    "evaluate": "-m sealfed evaluate run rows.csv",
}


def clocks():
    return np.array([time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])])


def seconds(arguments, folder):
    started = clocks()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return clocks() - started


if __name__ == "__main__":
    print("| Command, best of two | Seconds | CPU seconds |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        table = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 5)), columns=list("abcde"))
        table.assign(label=table.a + table.b > 0).to_csv(Path(folder, "rows.csv"), index=False)
        Path(folder, "study.toml").write_text(CONFIG)
        for name, arguments in COMMANDS.items():
            clock, cpu = np.min([seconds(shlex.split(arguments), folder) for _ in range(2)], axis=0)
            print(f"| {name} | {clock:.2f} | {cpu:.2f} |", flush=True)
