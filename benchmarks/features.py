"""Each feature on a small and a large input, by command and from Python. speed.py runs this."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import loading

import sealfed
from sealfed.output.reports import run_report

EXAMPLES = Path(__file__).parents[1] / "examples"


def timed(work, *arguments, **options):
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def command(*words):
    line = [sys.executable, "-m", "sealfed", *map(str, words)]
    return timed(subprocess.run, line, check=True, capture_output=True)


def row(feature, size, by_command, from_python):
    print(f"| {feature} | {size} | {by_command:.1f} | {from_python:.1f} |", flush=True)


def run(feature, size, config, out, *settings):
    sets = [f"--set={each}" for each in settings]
    by_command = command("run", config, *sets, "--out", out, "--overwrite", "--record")
    started = time.perf_counter()
    result = sealfed.run(
        sealfed.Config.load(config, settings), out=out, overwrite=True, record=True
    )
    row(feature, size, by_command, time.perf_counter() - started)
    return result


def others(size, config, out, rows, *settings):
    sets, loaded = [f"--set={each}" for each in settings], sealfed.Config.load(config, settings)
    row("`plan`", size, command("plan", config, *sets), timed(sealfed.plan, loaded))
    row("`predict`", size, command("predict", out, rows), timed(sealfed.predict, out, rows))
    row("`audit`", size, command("audit", out), timed(sealfed.audit, out))
    row("`report`", size, command("report", out), timed(run_report.write, out))


def ordinary(folder):
    config, out = folder / "study.toml", folder / "out"
    config.write_text(
        'rounds = 2\nmethod.name = "fedavg"\ndata = {path = "a.csv", site = "site"}\n'
    )
    for count, batch in ((2000, 10), (300_000, 256)):
        size, own = f"{count:,} rows", [f"train.batch_size={batch}"]
        loading.table(folder, count)
        for name in ("ckks-classic", "ckks"):
            run(f"`run`, `{name}`", size, config, out, *own, f"protection.name={name}")
        run("`run`, DP-SGD", size, config, out, *own, "privacy.noise=1.0", "train.steps=10")
        run("`run`, `none`", size, config, out, *own, "protection.name=none")
        others(size, config, out, folder / "a.csv", *own)
    loading.table(folder, 2000)
    vary = "method.name=fedavg,ditto"
    by_command = command("sweep", config, "--vary", vary, "--out", folder / "first")
    row(
        "`sweep` of four runs",
        "2,000 rows",
        by_command,
        timed(sealfed.sweep, config, folder / "second", vary=[vary]),
    )
    images = (
        f"data.path={os.environ['FEMNIST']}",
        "rounds=1",
        "data.sites=105",
        "method.name=fedavg",
    )
    run("`run`, `ckks`", "16,288 images, 105 sites", EXAMPLES / "femnist.toml", out, *images)


def language(folder):
    config, out, rows = EXAMPLES / "language.toml", folder / "out", folder / "rows.csv"
    rows.write_text("".join((EXAMPLES / "desks.csv").read_text().splitlines(True)[:9]))
    for model in ("EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"):
        size = model.partition("/")[2]
        own = (
            f"model.name={model}",
            "rounds=1",
            "train.steps=3",
            "eval.answers=0",
            "data.test_share=0.1",
        )
        for method in ("lora", "cka-lora"):
            result = run(f"`run`, `{method}`", size, config, out, *own, f"method.name={method}")
        phases = {phase: round(seconds, 1) for phase, seconds in result.summary["seconds"].items()}
        others(size, config, out, rows, *own)
        print(f"cka-lora on {size}: {phases}", file=sys.stderr)


if __name__ == "__main__":
    print("| Feature | Input | Command, s | Python, s |\n|---|---|--:|--:|")
    with tempfile.TemporaryDirectory() as place:
        globals()[sys.argv[1]](Path(place))
