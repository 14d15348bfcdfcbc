"""Simulations of thousands of sites, and of thousands of columns. Each runs in a new process."""

import argparse
import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import sealfed

ROWS_A_SITE, IN_A_ROUND, ROUNDS = 25, 10, 5


def many_sites(sites):
    random = np.random.default_rng(0)
    values = random.normal(size=(sites * ROWS_A_SITE, 16)).round(3)
    return (
        pd.DataFrame(values)
        .add_prefix("x")
        .assign(
            ward=random.choice([*"abc"], len(values)),
            label=(values[:, 0] + values[:, 1] > 0).astype(int),
            site=np.repeat([f"s{index}" for index in range(sites)], ROWS_A_SITE),
        )
    )


def many_columns(levels):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.choice(levels, (800, 2000))).add_prefix("x")
    return table.assign(label=random.integers(0, 2, len(table)), site=[*"abcd"] * 200)


def memory():
    """Of this process and its workers, with pages that they share counted once."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def measured(config):
    peak = [0]

    def watch():
        while True:
            peak[0] = max(peak[0], memory())
            time.sleep(1)

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    result = sealfed.run(config)
    return result.summary, result.rounds, time.perf_counter() - started, max(peak[0], memory())


def run(table, protection, **settings):
    with tempfile.TemporaryDirectory() as place:
        table.to_csv(path := Path(place, "table.csv"), index=False)
        settings |= {"data": {"path": str(path), "site": "site"}, "protection": protection}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(measured, settings).result()


def sites(counts, protections, method):
    print("| Sites | Protection | Method | Seconds | MB a site | Peak memory, GB |")
    print("|--:|---|---|--:|--:|--:|")
    for count in counts:
        for name in protections:
            settings = {
                "rounds": ROUNDS,
                "fraction": IN_A_ROUND / count,
                "method": {"name": method},
            }
            summary, _, seconds, peak = run(many_sites(count), {"name": name}, **settings)
            sent = (summary["bytes_up"] + summary["bytes_down"]) / count / 1e6
            print(
                f"| {count:,} | `{name}` | `{method}` | {seconds:.0f} | {sent:.2f} "
                f"| {peak / 1e9:.2f} |",
                flush=True,
            )


def columns(protections):
    print("| Values | Protection | Seconds | A round, MB up | All but the rounds, MB up |")
    print("|---|---|--:|--:|--:|")
    for levels in ([0, 1, 2], ["AA", "AB", "BB"]):
        for name in protections:
            summary, rounds, seconds, _ = run(many_columns(levels), {"name": name}, rounds=2)
            rest = summary["bytes_up"] - sum(line["bytes_up"] for line in rounds)
            print(
                f"| {', '.join(map(str, levels))} | `{name}` | {seconds:.0f} "
                f"| {rounds[-1]['bytes_up'] / 1e6:.1f} | {rest / 1e6:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["sites", "columns"])
    parser.add_argument("--sites", type=int, nargs="+", default=[2000])
    parser.add_argument("--protections", nargs="+", default=["secagg", "ckks"])
    parser.add_argument("--method", default="finetune-cv")
    given = parser.parse_args()
    if given.part == "sites":
        sites(given.sites, given.protections, given.method)
    else:
        columns(given.protections)
