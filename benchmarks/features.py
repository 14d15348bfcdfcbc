"""Each feature on several kinds of input, through the command and from Python.

    python benchmarks/features.py [CASE ...]

Each is timed once. The calls from Python share one process, so they pay for an import only once.
The case `language` downloads a model, and runs only if it is named.
"""

import argparse
import logging
import tempfile
from functools import partial
from pathlib import Path

import made_up
import tomli_w
from clocks import python, seconds

import sealfed
from sealfed.output.reports import run_report

EXAMPLES = Path(__file__).parents[1] / "examples"
NETWORK = {"rounds": 2, "method": {"name": "fedavg"}}
LARGE_BATCHES = NETWORK | {"train": {"batch_size": 256}}
LANGUAGE = {
    "rounds": 1,
    "model": {"name": "EleutherAI/pythia-70m"},
    "train": {"steps": 3},
    "eval": {"answers": 0, "max_new_tokens": 8},
}


def desks(folder):
    path = str(EXAMPLES / "desks.csv")
    return {"path": path, "site": "desk", "prompt": "request", "response": "reply"}


SMALL = partial(made_up.table, rows=2000)
# A title, the data, the other settings, and the features beside `run`.
CASES = {
    "small": ("2,000 rows", SMALL, NETWORK, "plan predict evaluate report audit export sweep"),
    "private": ("2,000 rows, DP-SGD", SMALL, NETWORK | {"privacy": {"epsilon": 3.0}}, "plan"),
    "long": (
        "300,000 rows",
        partial(made_up.table, rows=300_000),
        LARGE_BATCHES,
        "plan predict evaluate",
    ),
    "wide": (
        "5,000 rows of 500 columns",
        partial(made_up.wide_table, rows=5000),
        NETWORK,
        "plan predict",
    ),
    "workbook": (
        "10,000 rows in Excel",
        partial(made_up.table, rows=10_000, name="table.xlsx"),
        LARGE_BATCHES,
        "predict",
    ),
    "cox": (
        "100,000 survival times, Cox",
        partial(made_up.survival_times, rows=100_000),
        {"model": {"name": "cox"}},
        "predict",
    ),
    "texts": ("10,000 texts", partial(made_up.texts, rows=10_000), LARGE_BATCHES, "predict"),
    "images": ("2,000 images", partial(made_up.images, count=2000), NETWORK, "plan predict"),
    "language": ("pythia-70m, LoRA", desks, LANGUAGE, "plan predict audit"),
}


def features(folder, rows, record):
    """For each, the words of its command and the same work as a call."""
    study, out, vary = folder / "study.toml", folder / "out", "method.name=fedavg,ditto"
    config = sealfed.Config.load(study)
    return {
        "run": (
            [study, "--out", out, *(["--record"] if record else [])],
            lambda: sealfed.run(config, out=out, overwrite=True, record=record),
        ),
        "plan": ([study], lambda: sealfed.plan(config)),
        "predict": ([out, rows], lambda: sealfed.predict(out, rows)),
        "evaluate": ([out, rows], lambda: sealfed.evaluate(out, rows)),
        "report": ([out], lambda: run_report.write(out)),
        "audit": ([out], lambda: sealfed.audit(out)),
        "export": (
            [out, "--out", folder / "first.onnx"],
            lambda: sealfed.export(out, folder / "second.onnx"),
        ),
        "sweep": (
            [study, "--vary", vary, "--out", folder / "first"],
            lambda: sealfed.sweep(study, folder / "second", vary=[vary]),
        ),
    }


def measure(folder, title, make_data, settings, names):
    data = make_data(folder)
    (folder / "study.toml").write_text(tomli_w.dumps(settings | {"data": data}))
    known = features(folder, data["path"], record="audit" in names)
    for name in ["run", *names.split()]:
        words, call = known[name]
        by_command, from_python = seconds(python, "-m", "sealfed", name, *words), seconds(call)
        cells = (f"{each:.1f}" for each in (*by_command, *from_python))
        print(f"| {title} | `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    cases = parser.parse_args().cases or [name for name in CASES if name != "language"]
    logging.disable(logging.WARNING)
    print("| Input | Feature | Command, s | Its CPU, s | Python, s | Its CPU, s |")
    print("|---|---|--:|--:|--:|--:|")
    for case in cases:
        with tempfile.TemporaryDirectory() as place:
            measure(Path(place), *CASES[case])
