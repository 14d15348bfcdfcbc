"""The time of short commands from start to exit, beside that of their largest imports alone."""

import compileall
import shlex
import shutil
import tempfile
from pathlib import Path

import made_up
import numpy as np
import pandas as pd
from clocks import python, seconds

import sealfed

CONFIG = 'rounds = 1\ndata = {path = "rows.csv", split = "iid", sites = 3}\n'
RUN = "-m sealfed run study.toml --out run --overwrite"
COMMANDS = {
    "`import torch, pandas`": "-c 'import torch, pandas'",
    "`run`, 400 rows": RUN,
    "`predict`, 400 rows": "-m sealfed predict run rows.csv",
    "`evaluate`, 400 rows": "-m sealfed evaluate run rows.csv",
    "`predict`, 300,000 rows": "-m sealfed predict large table.csv",
    "`status`": "-m sealfed status run",
    "`identity`": "-m sealfed identity north --out new",
    "`provision`": "-m sealfed provision study.toml --sites a,b,c --address 127.0.0.1:1 --out new",
    "`--help`": "-m sealfed --help",
}


def prepare(folder):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 5)), columns=list("abcde"))
    rows.assign(label=rows.a + rows.b > 0).to_csv(folder / "rows.csv", index=False)
    (folder / "study.toml").write_text(CONFIG)
    sealfed.run({"rounds": 1, "data": made_up.table(folder, 2_000)}, out=folder / "large")
    made_up.table(folder, 300_000)


def once(command, folder):
    shutil.rmtree(folder / "new", ignore_errors=True)
    return seconds(python, *shlex.split(command), cwd=folder)


if __name__ == "__main__":
    compileall.compile_dir(Path(sealfed.__file__).parent, quiet=1)  # As pip does when it installs.
    with tempfile.TemporaryDirectory() as place:
        prepare(folder := Path(place))
        print("| Command, best of three | Seconds | CPU seconds |\n|---|--:|--:|")
        for name, command in COMMANDS.items():
            clock, cpu = np.min([once(command, folder) for _ in range(3)], axis=0)
            print(f"| {name} | {clock:.2f} | {cpu:.2f} |", flush=True)
