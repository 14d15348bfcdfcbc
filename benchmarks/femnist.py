"""FedAvg on FEMNIST under each protection, and the bytes of a recorded run of LEAF's model.

python benchmarks/femnist.py PATH/femnist.parquet
"""

import argparse
import tempfile
from pathlib import Path
from statistics import mean

import torch

import sealfed

CONFIG = Path(__file__).parents[1] / "examples/femnist.toml"
PROTECTIONS = ["none", "ckks", "ckks-classic"]


def run(path, *overrides, **options):
    return sealfed.run(sealfed.Config.load(CONFIG, [f"data.path={path}", *overrides]), **options)


def compare_protections(path, seeds):
    print("| Protection | Accuracy of `fedavg`, % | MB up |\n|---|---|--:|")
    for protection in PROTECTIONS:
        case = "method.name=fedavg", f"protection.name={protection}"
        runs = [run(path, *case, f"seed={seed}").summary for seed in range(seeds)]
        each = [100 * summary["global"]["accuracy"] for summary in runs]
        print(
            f"| `{protection}` | {mean(each):.1f} ({', '.join(f'{value:.1f}' for value in each)}) "
            f"| {mean(summary['bytes_up'] for summary in runs) / 1e6:,.0f} |",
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
    compare_protections(options.path, options.seeds)
    repeat(options.path)
    recorded_bytes(options.path, options.recorded_rounds)
