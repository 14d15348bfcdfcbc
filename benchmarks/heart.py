"""Each hospital alone beside the federation: python benchmarks/heart.py FOLDER"""

import sys
from pathlib import Path

import numpy as np

import sealfed

CONFIG = Path(__file__).parents[1] / "examples/heart.toml"
SEEDS = range(10)
CASES = {
    "Alone": ("local", "personal"),
    "Global": ("ditto", "global"),
    "Own": ("ditto", "personal"),
}


def runs(method):
    settings = [f"data.path={sys.argv[1]}", f"method.name={method}", "eval.rows=0"]
    return [sealfed.run(sealfed.Config.load(CONFIG, [*settings, f"seed={s}"])) for s in SEEDS]


def cell(scores):
    accuracy = [100 * score["accuracy"] for score in scores]
    auc = np.mean([score["auc"] for score in scores if score["auc"] is not None])
    return f"{np.mean(accuracy):.1f} ± {np.std(accuracy, ddof=1):.1f}, {auc:.3f}"


def main():
    results = {method: runs(method) for method in ("local", "ditto")}
    print(f"| Hospital | {' | '.join(CASES)} |\n|---|---|---|---|")
    for site in [*sorted(results["local"][0].site_scores), None]:
        cells = [
            cell([(r.site_scores[site] if site else r.summary)[kind] for r in results[method]])
            for method, kind in CASES.values()
        ]
        print(f"| {site or 'All'} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
