"""One FEMNIST study, deployed on loopback in stock Flower and in sealfed.

    python benchmarks/whole_job.py PATH/femnist.parquet [--rounds 5] [--only NAME ...]

The model, the optimiser and the 20 writers are those of examples/femnist.toml. Four sites have
five writers each, and the same held-out fifth in every job. Each process has one thread.

Where the jobs differ, Flower has less to do. It gets decoded and standardised images, uses no
TLS, keeps no checkpoints and scores only the final model. Its clock stops when `flwr run` exits,
since the SuperLink and the SuperNodes never do. sealfed's runs from `provision` to the last exit.
"""

import argparse
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import tomli_w
import torch
from PIL import Image
from ports import free_ports

import sealfed
from sealfed.learning.models import cnn

HERE = Path(__file__).parent
STUDY = sealfed.Config.load(HERE.parent / "examples/femnist.toml")
SITES, CLASSES = ["north", "east", "south", "west"], 62
PATIENCE = 1800  # Seconds.
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "OMP_NUM_THREADS": "1",
    "NO_PROXY": "127.0.0.1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


def prepare(path, folder):
    """Each site's rows, as Parquet for sealfed and as arrays for Flower."""
    table = pd.read_parquet(path)
    writers = table["writer_id"].value_counts().index[: STUDY.data.sites]
    table = table[table["writer_id"].isin(writers)].reset_index(drop=True)
    sites = np.array(SITES)[writers.get_indexer(table["writer_id"]) % len(SITES)]
    held_out = table.groupby("writer_id").sample(frac=STUDY.data.test_share, random_state=0).index
    parts = np.where(table.index.isin(held_out), "test", "train")
    pixels = np.float32([Image.open(io.BytesIO(each["bytes"])) for each in table["image"]])
    pixels = (pixels - pixels[parts == "train"].mean()) / pixels[parts == "train"].std()
    for (site, part), rows in table.groupby([sites, parts]):
        rows[["image", "character"]].to_parquet(folder / f"{site}-{part}.parquet", index=False)
        np.savez(folder / f"{site}-{part}.npz", pixels[rows.index, None], rows["character"])
    torch.manual_seed(0)
    start = cnn((1, 28, 28), CLASSES).state_dict().values()
    np.savez(folder / "start.npz", *(each.contiguous().numpy() for each in start))


@contextmanager
def running(home, *command):
    """A process that logs to `home`, and is ended with its children if it has not exited."""
    home.mkdir(exist_ok=True)
    with (home / "output.log").open("w") as log:
        environment = ENVIRONMENT | {"FLWR_HOME": str(home)}
        process = psutil.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
    try:
        yield process
    except Exception:
        print(f"{command}:\n{(home / 'output.log').read_text()[-2000:]}", file=sys.stderr)
        raise
    finally:
        for each in [process, *process.children(recursive=True)] if process.poll() is None else []:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def finish(process):
    if status := process.wait(PATIENCE):
        raise subprocess.CalledProcessError(status, process.args)


def wait_for(link, port):
    while link.poll() is None:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    finish(link)


def stock_flower(secagg, data, work, rounds):
    """The job's seconds, the moments at which its rounds ended, and its accuracy."""
    app = Path(shutil.copytree(HERE / "stock_flower", work / "app"))
    if secagg:
        project = app / "pyproject.toml"
        project.write_text(project.read_text().replace(":plaintext", ":secagg_plus"))
    port, *node_ports = free_ports(1 + len(SITES))
    links = {"default": "here", "here": {"address": f"127.0.0.1:{port}", "insecure": True}}
    (work / "user").mkdir()
    (work / "user/config.toml").write_text(tomli_w.dumps({"superlink": links}))
    settings = {"folder": str(data), "secagg": secagg, "rounds": rounds, "sites": len(SITES)}
    settings |= {"batch-size": STUDY.train.batch_size, "lr": STUDY.train.lr}
    (work / "run.toml").write_text(tomli_w.dumps(settings))
    (data / "flower.json").unlink(missing_ok=True)

    started, local = time.perf_counter(), ["--insecure", "--host", "127.0.0.1", "--port"]
    with ExitStack() as stack:
        link = stack.enter_context(running(work / "link", "flower-superlink", *local, port))
        for site, own in zip(SITES, node_ports, strict=True):
            node = "--superlink", f"127.0.0.1:{port}", "--node-config", f'data="{data / site}"'
            stack.enter_context(running(work / site, "flower-supernode", *local, own, *node))
        wait_for(link, port)
        run = "flwr", "run", app, "here", "--stream", "--run-config", work / "run.toml"
        finish(stack.enter_context(running(work / "user", *run)))
        seconds = time.perf_counter() - started
        found = json.loads((data / "flower.json").read_text())
    return seconds, found["ends"], found["accuracy"]


def ours(protection, data, work, rounds):
    """As `stock_flower`."""
    study = {
        "rounds": rounds,
        "data": {"label": "character", "classes": CLASSES},
        "model": {"name": "cnn"},
        "method": {"name": "fedavg"},
        "train": {"epochs": 1, "batch_size": STUDY.train.batch_size, "lr": STUDY.train.lr},
        "protection": {"name": protection},
    }
    (work / "study.toml").write_text(tomli_w.dumps(study))
    [port], kits, out = free_ports(1), work / "kits", work / "out"
    commands = {"server": ["serve", kits / "server"]}
    for site in SITES:
        files = f"--data={data / site}-train.parquet", f"--set=data.test={data / site}-test.parquet"
        commands[site] = ["join", kits / site, *files]

    started = time.perf_counter()
    with ExitStack() as stack:

        def start(name, *words):
            return stack.enter_context(running(work / name, "sealfed", *words))

        roster = f"--sites={','.join(SITES)}", f"--address=127.0.0.1:{port}"
        finish(start("organiser", "provision", work / "study.toml", *roster, "--out", kits))
        for party in [start(name, *words, "--out", out / name) for name, words in commands.items()]:
            finish(party)
    seconds = time.perf_counter() - started

    log = (out / "server/run.log").read_text().splitlines()
    done = (line.split()[0] for line in log if "Round" in line and "is done" in line)
    scores = [json.loads((out / site / "summary.json").read_text())["global"] for site in SITES]
    rows = [len(pd.read_parquet(data / f"{site}-test.parquet")) for site in SITES]
    accuracy = np.average([each["accuracy"] for each in scores], weights=rows)
    return seconds, [datetime.fromisoformat(each).timestamp() for each in done], accuracy


JOBS = {
    "flower": ("Flower, plaintext", partial(stock_flower, False)),
    "secagg+": ("Flower, SecAgg+", partial(stock_flower, True)),
    "ckks": ("sealfed, `ckks`", partial(ours, "ckks")),
    "secagg": ("sealfed, `secagg`", partial(ours, "secagg")),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path")
    parser.add_argument("--rounds", type=int, default=5, help="at least 2")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    options = parser.parse_args()
    print(f"| {options.rounds} rounds | Whole job, s | ÷ the first | A round, s | Accuracy |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as data:
        prepare(options.path, Path(data))
        first = None
        for title, job in map(JOBS.get, options.only):
            with tempfile.TemporaryDirectory() as work:
                seconds, ends, accuracy = job(Path(data), Path(work), options.rounds)
            first, a_round = first or seconds, np.diff(ends).mean()
            cells = f"{seconds:.1f} | {seconds / first:.2f} | {a_round:.2f} | {accuracy:.1%}"
            print(f"| {title} | {cells} |", flush=True)
