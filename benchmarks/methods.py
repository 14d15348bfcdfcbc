"""The accuracy of each method on FEMNIST and on data whose sites have different labels.

python benchmarks/methods.py --femnist femnist.parquet --heart FOLDER

A data set that is not given is left out. Each run's scores go to stderr as it ends.
"""

import argparse
import sys
from functools import cache
from pathlib import Path
from statistics import mean, stdev

import sealfed

EXAMPLES = Path(__file__).parents[1] / "examples"
SKEWED = ("data.split=dirichlet", "data.sites=10", "model.name=mlp")
MOMENTUM = "method.server_optimizer=momentum"

# The global model of `finetune-cv` is FedAvg's, so one run gives both rows.
ROWS = [
    ("`local`", "personal", "local"),
    ("`pooled`", "global", "pooled"),
    ("`fedavg`", "global", "finetune-cv"),
    ("`fedprox`", "global", "fedprox"),
    ("`scaffold`", "global", "scaffold"),
    ("`fedavg`, server `momentum`", "global", "finetune-cv", MOMENTUM),
    ("`fedavg`, server `adam`", "global", "fedavg", "method.server_optimizer=adam"),
    ("`fedavg`, server `yogi`", "global", "fedavg", "method.server_optimizer=yogi"),
    ("`fedper`", "personal", "fedper"),
    ("`ditto`", "personal", "ditto"),
    ("`finetune`", "personal", "finetune"),
    ("`finetune-cv`", "personal", "finetune-cv"),
    ("`finetune-cv`, server `momentum`", "personal", "finetune-cv", MOMENTUM),
]


def data_sets(options):
    """For each column of the table, an example config and changes to it."""
    if options.femnist:
        yield "FEMNIST", ("femnist.toml", f"data.path={options.femnist}", *options.femnist_set)
    yield "Digits, Dirichlet 0.1", ("digits.toml", *SKEWED, "data.alpha=0.1")
    if options.heart:
        yield "Heart disease", ("heart.toml", f"data.path={options.heart}/processed.*.data")


@cache
def run(example, *overrides):
    common = "rounds=30", "protection.name=none", "eval.rows=0", "eval.alone=false"
    summary = sealfed.run(sealfed.Config.load(EXAMPLES / example, [*common, *overrides])).summary
    found = {kind: summary[kind]["accuracy"] for kind in ("global", "personal") if summary[kind]}
    print(example, *overrides, found, file=sys.stderr, flush=True)
    return found


def main(options):
    columns = dict(data_sets(options))
    print(f"| Method | Model | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    for name, kind, method, *more in ROWS:
        cells = []
        for settings in columns.values():
            case = *settings, f"method.name={method}", *more
            scores = [100 * run(*case, f"seed={seed}")[kind] for seed in range(options.seeds)]
            cells.append(f"{mean(scores):.1f} ± {stdev(scores):.1f}")
        print(f"| {name} | {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--femnist", help="a table with the columns of flwrlabs/femnist")
    parser.add_argument("--femnist-set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--heart", help="the folder of the UCI Heart Disease files")
    parser.add_argument("--seeds", type=int, default=3, help="at least 2")
    main(parser.parse_args())
