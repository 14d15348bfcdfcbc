"""What the other cores gain: for a large encrypted update, for images and for a simulation.

    python benchmarks/cores.py [update] [images] [simulation] [--scale 0.1]

Each column is measured in a new process, limited by OMP_NUM_THREADS. An update's times are the
best of three rounds, so its workers have started. The others include starting them.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import loading
import loky
import made_up
import numpy as np
from clocks import seconds
from round import WEIGHTS, Tuned

import sealfed
from sealfed.base.timing import Timer


def update(folder, scale):
    size, contender, rounds = int(scale * 25_000_000), Tuned(), []
    updates = 0.05 * np.random.default_rng(0).standard_normal((len(WEIGHTS), size), np.float32)
    for _ in range(3):
        contender(updates, timer := Timer(), Counter())
        rounds.append([timer.seconds[phase] for phase in ("encrypt", "aggregate", "decrypt")])
    encrypting, adding, decrypting = np.min(rounds, axis=0)
    return {
        f"A site encrypts {size:,} values": encrypting / len(WEIGHTS),
        "The server adds four such uploads": adding,
        "A site decrypts their total": decrypting / len(WEIGHTS),
        "The whole round of four sites": np.sum(rounds, axis=1).min(),
    }


def images(folder, scale):
    count, took, _ = loading.load(made_up.images(folder, int(scale * 10_000), side=512))
    return {f"Loading {count:,} JPEG files of 512×512": took}


def simulation(folder, scale):
    data = made_up.images(folder, int(scale * 5000), side=28)
    took, _ = seconds(sealfed.run, {"rounds": 10, "data": data, "method": {"name": "fedavg"}})
    return {"Ten rounds of a CNN at ten sites, under `ckks`": took}


PARTS = {part.__name__: part for part in (update, images, simulation)}


def measured(part, scale, cores):
    """In a new interpreter, since a worker of multiprocessing would start no workers itself."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, part, f"--scale={scale}", f"--in={folder}"]
        environment = os.environ | {"OMP_NUM_THREADS": str(cores)}
        return json.loads(subprocess.check_output(command, env=environment))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--scale", type=float, default=1, help="of the sizes")
    parser.add_argument("--in", dest="folder", type=Path, help=argparse.SUPPRESS)
    options, cores = parser.parse_args(), loky.cpu_count()
    if options.folder:
        logging.disable(logging.WARNING)
        print(json.dumps(PARTS[options.parts[0]](options.folder, options.scale)))
        sys.exit()
    print(f"| | One core, s | {cores} cores, s | Gain |\n|---|--:|--:|--:|")
    for part in options.parts:
        alone, shared = (measured(part, options.scale, count) for count in (1, cores))
        for name, one in alone.items():
            every = shared[name]
            print(f"| {name} | {one:.2f} | {every:.2f} | {one / every:.2f} |", flush=True)
