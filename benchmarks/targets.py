"""The speed targets, each a ratio of two timings that are taken in turn. speed.py runs this."""

import copy
import io
import multiprocessing
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from round import WEIGHTS, Stock, Tuned

import sealfed
from sealfed.base.timing import Timer
from sealfed.learning import models
from sealfed.protection.encoding import lanes

CONFIG, ROUNDS = Path(__file__).parents[1] / "examples/femnist.toml", 10


def fastest(*contenders, turns=2):
    """Each one's best time, so that a busy moment of the machine counts against none."""
    seconds = np.zeros((turns, len(contenders)))
    for turn, index in np.ndindex(seconds.shape):
        started = time.perf_counter()
        contenders[index]()
        seconds[turn, index] = time.perf_counter() - started
    return seconds.min(0)


@contextmanager
def one_core():
    cores, threads = os.sched_getaffinity(0), torch.get_num_threads()
    os.sched_setaffinity(0, {max(cores)})
    torch.set_num_threads(1)
    yield
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(threads)


def show(what, ours, theirs):
    print(f"| {what} | {ours:.3g} | {theirs:.3g} | {ours / theirs:.2f} |", flush=True)


def a_round(contender, values):
    updates = [
        0.05 * np.random.default_rng(n).standard_normal(values, np.float32)
        for n in range(len(WEIGHTS))
    ]
    return lambda: contender(updates, Timer(), Counter())


def femnist(protection, workers):
    settings = [f"data.path={os.environ['FEMNIST']}", "method.name=fedavg", f"rounds={ROUNDS}"]
    settings += [f"protection.name={protection}", f"train.workers={workers}"]
    return partial(sealfed.run, sealfed.Config.load(CONFIG, settings))


def bare_loop():
    """The same job as one would write it by hand, reading and scoring included."""
    table, sites = pd.read_parquet(os.environ["FEMNIST"]), []
    for writer in table["writer_id"].value_counts().index[:20]:
        rows = table[table["writer_id"] == writer]
        pixels = [np.asarray(Image.open(io.BytesIO(each["bytes"]))) for each in rows["image"]]
        x, y = (
            torch.tensor(np.stack(pixels))[:, None] / -64 + 3.8,
            torch.tensor(rows["character"].tolist()),
        )
        sites.append((x, y, round(0.8 * len(y))))
    model = models.cnn((1, 28, 28), 62)
    for _ in range(ROUNDS):
        start, mean = copy.deepcopy(model.state_dict()), Counter()
        for x, y, size in sites:
            model.load_state_dict(start)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for batch in torch.randperm(size).split(10):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
            for name, tensor in model.state_dict().items():
                mean[name] += tensor * (size / sum(site[2] for site in sites))
        model.load_state_dict(dict(mean))
        with torch.no_grad():
            for x, y, size in sites:
                torch.nn.functional.cross_entropy(model(x[size:]), y[size:])


def crowd(sites):
    rows = torch.randn(50, 64), torch.arange(50) % 10
    settings = {"rounds": 3, "method": {"name": "fedavg"}, "train": {"workers": 1}}
    data = {str(n): ((rows[0] + torch.randn(50, 64), rows[1]), rows) for n in range(sites)}
    return partial(sealfed.run, settings, sites=data)


def apart(work, count):
    """What this machine gains from a second core when nothing is shared."""

    def alone():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        work()

    processes = [multiprocessing.get_context("fork").Process(target=alone) for _ in range(count)]
    for action in ("start", "join"):
        for process in processes:
            getattr(process, action)()


def padding(values):
    """The share of a round's lanes that carry nothing: in the ranges, the values and the scores."""
    layout = sealfed.Layout.fit(
        [{"w": np.random.default_rng(n).normal(size=values)} for n in (0, 1)]
    )
    used = values / 3 + 256 + 20 * layout.width.limbs
    return 1 - used / ((layout.ciphertexts + 2) * lanes.PER_BLOCK)


def on_one_core():
    with one_core():
        paper = Stock(8192, [28, 26, 28], 26, server_weighs=True)
        show(
            "A round of 1,500,000 values: TenSEAL, sealfed",
            *fastest(a_round(paper, 1_500_000), a_round(Tuned(), 1_500_000)),
        )
        bare, plain, hidden = fastest(bare_loop, femnist("none", 1), femnist("ckks", 1))
        show("FEMNIST: encrypted, plaintext", hidden, plain)
        show("FEMNIST: plaintext, a bare loop", plain, bare)
        many, few = fastest(crowd(500), crowd(50), turns=1)
        show("A site's share: of 500, of 50", many / 500, few / 50)


def on_two_cores():
    work = femnist("ckks", 1)
    one, two, both = fastest(work, femnist("ckks", 2), partial(apart, work, 2), turns=1)
    show("FEMNIST, encrypted: one worker, two", one, two)
    show("The machine's limit: two such runs in turn, side by side", 2 * one, both)
    large = a_round(Tuned(), 10_000_000)
    show("A round of 10,000,000 values: one core, two", *fastest(one_core()(large), large))

    ask = partial(subprocess.run, [sys.executable, "-m", "sealfed", "--help"], capture_output=True)
    print(f"\n--help takes {fastest(ask, turns=5)[0]:.2f} s.")
    sizes = 10_000, 55_210, 222_078, 1_000_000
    print("Padding:", ", ".join(f"{padding(size):.0%} at {size:,} values" for size in sizes))


if __name__ == "__main__":
    print("| Seconds of | First | Second | Ratio |\n|---|--:|--:|--:|")
    for part in sys.argv[1:] or ["on_one_core", "on_two_cores"]:
        globals()[part]()
