"""CKA-LoRA's table of hidden columns against DAGER, with the attacks that adapt beside it.

python studies/audit.py CoLA/train.tsv --out runs/audit

Any table of short sentences will do: name its column with --column and its header with --columns.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

import pandas as pd

import sealfed
from sealfed.config.settings import DataConfig
from sealfed.data import partition

CONFIG = Path(__file__).with_suffix(".toml")
ROWS = {
    f"{count} hidden": [f"method.hidden_columns={count}"] for count in (0, 1, 3, 10, 20, 32, 64)
}
ROWS |= {
    f"`lora`, `{name}`": ["method.name=lora", f"protection.name={name}"]
    for name in ("none", "ckks")
}
SETTINGS = {
    "rank 64, one step of SGD": (64, []),
    "rank 8, four steps of SGD": (8, ["train.steps=4", "train.lr=0.1"]),
    "rank 16, four steps of AdamW": (
        16,
        ["train.steps=4", "train.optimizer=adamw", "train.lr=0.001"],
    ),
}


def run(out, *overrides, record=False):
    """A run that the folder already holds is kept."""
    if not (out / "summary.json").exists():
        sealfed.run(sealfed.Config.load(CONFIG, overrides), out=out, record=record, overwrite=True)
    return out


def sentences(options):
    """One file for training the adapter, and another that it has never seen for the attack."""
    [table] = partition.read(
        DataConfig(path=options.path, columns=options.columns), [options.column]
    )
    texts = table.rows[options.column].drop_duplicates().sample(400, random_state=0).to_numpy()
    options.out.mkdir(parents=True, exist_ok=True)
    for name, part in (("public", texts[:200]), ("private", texts[200:])):
        rows = pd.DataFrame({"sentence": part, "site": ["a", "b"] * 100})
        rows.to_csv(options.out / f"{name}.csv", index=False)
        yield f"data.path={options.out / name}.csv"


def audit(folder, site):
    kept = folder / f"audit-{site}.json"
    if not kept.exists():
        kept.write_text(json.dumps(sealfed.audit(folder, site=site)))
    return json.loads(kept.read_text())


def cell(found):
    keys = "token_recall", "token_precision", "rouge_l", "examples_recovered"
    return " / ".join(f"{100 * fmean(each[key] for each in found):.0f}" for key in keys)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path")
    parser.add_argument("--column", default="sentence")
    parser.add_argument("--columns", nargs="+", default=["source", "label", "mark", "sentence"])
    parser.add_argument("--out", type=Path, default=Path("runs/audit"))
    options = parser.parse_args()
    public, private = sentences(options)
    for title, (rank, training) in SETTINGS.items():
        tuning = "method.name=lora", "train.optimizer=adamw", "train.lr=0.001", "train.steps=10"
        start = run(options.out / f"adapter-{rank}", public, *tuning, f"method.ranks={rank}")
        print(f"\n{title}: token recall / precision / ROUGE-L / examples recovered, in percent\n")
        print("| | DAGER | DAGER, adapted | Sparse recovery | Blind guess | Tokens | Seconds |")
        print("|---|---|---|---|---|--:|--:|")
        # The paper's whole table is for the first setting, and the others get its ends.
        rows = (
            ROWS if rank == 64 else {k: v for k, v in ROWS.items() if k[:2] in ("0 ", "64", "`l")}
        )
        for name, protection in rows.items():
            place = options.out / f"rank-{rank}" / "".join(filter(str.isalnum, name))
            settings = private, f"model.adapter={start / 'global'}", *training, *protection
            audits = [audit(run(place, *settings, record=True), site) for site in "ab"]
            columns = zip(
                *([*each["attacks"], each["blind_guess"]] for each in audits), strict=True
            )
            tokens = fmean(each["blind_guess"]["tokens_true"] for each in audits)
            seconds = max(each["seconds"] for each in audits)
            print(
                f"| {name} | {' | '.join(map(cell, columns))} | {tokens:.0f} | {seconds:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
