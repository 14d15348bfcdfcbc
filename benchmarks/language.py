"""Tuning SmolLM2-135M on four Natural Instructions tasks, each round checked against a dense SVD.

python benchmarks/language.py natural_instructions.jsonl [--runs lora/ckks ...] [--set KEY=VALUE]
"""

import argparse
import time
from pathlib import Path

import numpy as np

from sealfed import Config
from sealfed.learning.pretrained import lora_state
from sealfed.runtime.simulation.federation import Simulation
from sealfed.runtime.study import prepare

CONFIG = Path(__file__).parents[1] / "examples/natural-instructions.toml"
RUNS = ["lora/ckks", "lora/none", "cka-lora/ckks"]


def dense(state):
    return {name: f.b.astype(float) @ f.a for name, f in lora_state.matrices(state).items()}


def errors(old, new, trainings, sums_changes):
    """Ours and the best possible, against the exact mean, and the size of the round's update."""
    rank, old, new = lora_state.rank(old), dense(old), dense(new)
    total = sum(weight for _, _, weight in trainings)
    update = dict.fromkeys(old, 0)
    for start, end, weight in trainings:
        before, after = dense(start) if sums_changes else old, dense(end)
        for name in old:
            update[name] += weight / total * (after[name] - before[name])
    squares = np.zeros(3)
    for name in old:
        mean = old[name] + update[name]
        tail = np.linalg.svd(mean, compute_uv=False)[rank:]
        squares += [np.sum(part**2) for part in (mean - new[name], tail, update[name])]
    return np.sqrt(squares)


def measure(config):
    started, simulation = time.perf_counter(), Simulation(prepare(config))
    study, trainings, found = simulation.study, [], []
    train, old = study.trainer.train, [study.start.shared]

    def noted(start, examples, *options):
        trainings.append((start, train(start, examples, *options), len(examples)))
        return trainings[-1][1]

    def check(line):
        new = next(iter(simulation.sites.values())).state.shared
        sums_changes = config.method.name == "lora" and config.method.rule == "changes"
        found.append(errors(old.pop(), new, trainings, sums_changes))
        old.append(new)
        trainings.clear()

    study.trainer.train = noted
    return simulation.run(started, check), np.array(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--runs", nargs="+", default=RUNS, metavar="METHOD/PROTECTION")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    given = parser.parse_args()
    for run in given.runs:
        method, protection = run.split("/")
        named = [
            f"data.path={given.path}",
            "train.workers=1",  # Training is watched from this process.
            f"method.name={method}",
            f"protection.name={protection}",
        ]
        result, found = measure(Config.load(CONFIG, named + given.overrides))
        summary, (ours, best, update) = result.summary, found.T
        seconds, rounds = summary["seconds"], summary["rounds"]
        working = sum(line["seconds"] for line in result.rounds)
        hiding = seconds["encrypt"] + seconds["aggregate"] + seconds["decrypt"]
        print(f"\n{run}")
        for kind in ("base", "global", "personal"):
            print(f"  {kind}: {summary[kind]}")
        print(f"  error over the best possible, by round: {np.round(ours / best, 4).tolist()}")
        print(f"  error as a share of the update: {np.round(ours / update, 4).tolist()}")
        print("  seconds a round:", {k: round(v / rounds, 2) for k, v in seconds.items()})
        print(
            f"  a round takes {working / rounds:.1f} s, and its sums {hiding / working:.1%} of it"
        )
        print(f"  MB up a round: {summary['bytes_up'] / rounds / 1e6:.1f}")
        print(" ", {k: v for k, v in summary["figures"].items() if "ratio" in k}, flush=True)


if __name__ == "__main__":
    main()
