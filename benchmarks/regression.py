"""Times exact regression beside statsmodels on the pooled rows, and how Cox grows with the rows.

    python benchmarks/regression.py [--rows 1000000] [--columns 50] [--sites 10]

Times are of the CPU, for all sites and the server together, under the default protection. They run
from the table in memory to the results.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm

import sealfed
from sealfed.runtime.simulation.federation import Simulation
from sealfed.runtime.study import prepare


def patients(rows, columns, sites):
    random = np.random.default_rng(0)
    x = random.normal(size=(columns, rows)).T
    linear = x @ random.normal(size=columns) / columns**0.5
    return pd.DataFrame(x, columns=[f"x{n}" for n in range(columns)], copy=False).assign(
        site=np.arange(rows) % sites,
        label=(random.random(rows) < 1 / (1 + np.exp(-linear))).astype(int),
        days=np.ceil(1000 * random.exponential(np.exp(-linear))),
    )


def federated(table, model, **data):
    with tempfile.TemporaryDirectory() as folder:
        table.to_parquet(path := Path(folder, "rows.parquet"))
        config = {"data": {"path": path, "site": "site", **data}, "train": {"workers": 1}}
        draft = prepare(sealfed.Config(model={"name": model}, **config))
    started = time.process_time()
    result = Simulation(draft).run(time.perf_counter())
    return time.process_time() - started, pd.DataFrame(result.summary["coefficients"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rows": 1_000_000, "columns": 50, "sites": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    rows, columns, sites = vars(parser.parse_args()).values()

    table = patients(rows, columns, sites)
    ours, found = federated(table, "logistic", ignore="days")
    x = sm.add_constant(table.filter(like="x").to_numpy())
    started = time.process_time()
    pooled = sm.Logit(table.label.to_numpy(), x).fit(disp=0)
    errors, theirs = pooled.bse, time.process_time() - started
    print(f"logistic: {ours:.1f} s, statsmodels {theirs:.1f} s, {ours / theirs:.2f}×")
    print(f"  estimates differ by {abs(found.estimate - pooled.params).max():.1e}")
    print(f"  standard errors differ by {abs(found.std_error - errors).max():.1e}")
    del table, x, pooled

    for size in (rows // 4, rows // 2, rows):
        seconds, _ = federated(patients(size, columns, sites), "cox", time="days")
        print(f"cox, {size:,} rows: {seconds:.1f} s")


if __name__ == "__main__":
    main()
