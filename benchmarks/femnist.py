"""A simulation of examples/femnist.toml under each protection, beside a bare PyTorch loop.

    python benchmarks/femnist.py PATH/femnist.parquet [--rounds 30]

Times are of the CPU on one thread, from the file to the final scores, the faster of two runs.
"""

import argparse
import copy
import io
import logging
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from threadpoolctl import threadpool_limits

import sealfed
from sealfed.learning.models import cnn

CONFIG = Path(__file__).parents[1] / "examples/femnist.toml"


def simulation(protection, config):
    summary = sealfed.run(config.updated("protection", name=protection)).summary
    return summary["global"]["accuracy"]


def bare_loop(config):
    """The same job as one would write it by hand. It holds out other rows."""
    torch.manual_seed(config.seed)
    table, sites = pd.read_parquet(config.data.path), []
    for writer in table["writer_id"].value_counts().index[: config.data.sites]:
        rows = table[table["writer_id"] == writer].sample(frac=1, random_state=config.seed)
        pixels = np.float32([Image.open(io.BytesIO(each["bytes"])) for each in rows["image"]])
        images = torch.tensor((pixels - pixels.mean()) / pixels.std())[:, None]
        size = round((1 - config.data.test_share) * len(rows))
        sites.append((images, torch.tensor(rows["character"].tolist()), size))
    model = cnn((1, 28, 28), 62)
    optimizer = torch.optim.SGD(model.parameters(), config.train.lr)
    for _ in range(config.rounds):
        start, mean = copy.deepcopy(model.state_dict()), Counter()
        for x, y, size in sites:
            model.load_state_dict(start)
            for batch in torch.randperm(size).split(config.train.batch_size):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
            for name, tensor in model.state_dict().items():
                mean[name] += tensor * (size / sum(site[2] for site in sites))
        model.load_state_dict(dict(mean))
        with torch.no_grad():
            hits = torch.cat([model(x[size:]).argmax(1) == y[size:] for x, y, size in sites])
    return hits.float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    settings = [f"data.path={options.path}", f"rounds={options.rounds}"]
    config = sealfed.Config.load(CONFIG, [*settings, "method.name=fedavg", "train.workers=1"])
    threadpool_limits(1)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    jobs = {f"`{name}`": partial(simulation, name) for name in ("none", "secagg", "ckks")}
    jobs["A bare loop"] = bare_loop
    results = {name: [] for name in jobs}
    for name in [*jobs] * 2:
        started = time.process_time()
        accuracy = jobs[name](config)
        results[name].append((time.process_time() - started, accuracy))
    print("| | Seconds | ÷ `none` | Accuracy |\n|---|--:|--:|--:|")
    for name, each in results.items():
        (seconds, accuracy), (plain, _) = min(each), min(results["`none`"])
        print(f"| {name} | {seconds:.1f} | {seconds / plain:.2f} | {accuracy:.1%} |")
