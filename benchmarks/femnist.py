"""Every method on FEMNIST, and the bytes of a recorded run of LEAF's model.

python benchmarks/femnist.py PATH/femnist.parquet
"""

import argparse
import tempfile
from pathlib import Path
from statistics import mean

import torch

import sealfed

CONFIG = Path(__file__).parents[1] / "examples/femnist.toml"
CASES = [
    ("fedavg", "none"),
    ("fedavg", "ckks"),
    ("fedavg", "ckks-classic"),
    ("local", "ckks"),
    ("finetune", "ckks"),
    ("fedper", "ckks"),
    ("ditto", "ckks"),
]


def run(path, *overrides, **options):
    return sealfed.run(sealfed.Config.load(CONFIG, [f"data.path={path}", *overrides]), **options)


def accuracy(summaries, kind):
    each = [100 * summary[kind]["accuracy"] for summary in summaries if summary[kind]]
    return f"{mean(each):.1f} ({', '.join(f'{value:.1f}' for value in each)})" if each else ""


def compare_methods(path, seeds):
    print("| Method | Protection | Global % | Personal % | Values shared | MB up | Seconds |")
    print("|---|---|---|---|--:|--:|--:|")
    for method, protection in CASES:
        case = f"method.name={method}", f"protection.name={protection}"
        runs = [run(path, *case, f"seed={seed}").summary for seed in range(seeds)]
        print(
            f"| `{method}` | `{protection}` | {accuracy(runs, 'global')} "
            f"| {accuracy(runs, 'personal')} | {runs[0]['shared_values']:,} "
            f"| {mean(summary['bytes_up'] for summary in runs) / 1e6:,.0f} "
            f"| {mean(summary['seconds']['total'] for summary in runs):.0f} |",
            flush=True,
        )


def repeat(path):
    first, second = (run(path, "method.name=fedavg").state_dict() for _ in range(2))
    alike = all(torch.equal(first[name], second[name]) for name in first)
    print(f"\nTwo encrypted runs with one seed gave the same model, bit for bit: {alike}")


def recorded_bytes(path, rounds):
    with tempfile.TemporaryDirectory() as out:
        case = "method.name=fedavg", "model.name=leaf-femnist", f"rounds={rounds}"
        summary = run(path, *case, out=out, record=True).summary
        values = summary["shared_values"] * summary["sites"] * rounds
        up, down = (
            sum(file.stat().st_size for file in Path(out).glob(f"transcript/??????-{way}-*"))
            for way in ("up", "down")
        )
    print(
        f"leaf-femnist, {rounds} rounds, every file of the transcript: {up / values:.3f} bytes a "
        f"value up, {(up + down) / values:.3f} up and down"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--recorded-rounds", type=int, default=10, help="each takes 1.1 GB of disk")
    options = parser.parse_args()
    compare_methods(options.path, options.seeds)
    repeat(options.path)
    recorded_bytes(options.path, options.recorded_rounds)
