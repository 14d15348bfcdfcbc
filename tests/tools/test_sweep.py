"""Sweeps: their grid, their results and what they conclude."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import Network, blobs, config
from typer.testing import CliRunner

import sealfed
from sealfed import ConfigError
from sealfed.cli import app
from sealfed.tools.sweep import grid
from sealfed.tools.sweep.comparison import Comparison, Setting

STUDIES = sorted((Path(__file__).parents[2] / "studies").glob("*/*.toml"))
BASE = 'rounds = 2\nmethod.name = "fedavg"\ndata = {path = "rows.csv", site = "site"}\n'


@pytest.fixture
def study(tmp_path):
    rows = [f"{n % 7},{n % 2},{'ab'[n // 20]}" for n in range(40)]
    (tmp_path / "rows.csv").write_text("\n".join(["x,label,site", *rows]))

    def write(more=""):
        (tmp_path / "study.toml").write_text(BASE + more)
        return tmp_path / "study.toml"

    return write


def cells(path, *vary, seeds=None):
    return grid.expand(path, vary, [], seeds).cells


def test_a_grid_has_every_combination_and_one_plaintext_twin_for_each_job(study):
    found = cells(
        study(),
        "train.lr=0.1,0.2",
        "protection.name=ckks, ckks-classic",
        "protection.inner=22,26",
        seeds=2,
    )
    protections = [("ckks", None), ("ckks-classic", 22), ("ckks-classic", 26), ("none", None)]
    assert sorted((cell.seed, *cell.values.values()) for cell in found) == [
        (seed, lr, *protection)
        for seed in (0, 1)
        for lr in (0.1, 0.2)
        for protection in protections
    ]


def test_cases_fix_some_keys_and_vary_others(study, tmp_path):
    path = study("""
        [sweep]
        baseline = false
        seeds = [7]
        vary.method.ranks = [[1, 2], [3]]
        cases.short = { rounds = 1, method.ranks = [9], data.path = "other.csv" }
        cases.rates.vary.train.lr = [0.5]
    """)
    found = [
        (c.cases, c.seed, c.config.rounds, c.config.method.ranks, c.config.train.lr)
        for c in cells(path)
    ]
    assert found == [
        (["short"], 7, 1, [9], 0.05),
        (["rates"], 7, 2, [1, 2], 0.5),
        (["rates"], 7, 2, [3], 0.5),
    ]
    assert cells(path)[0].config.data.path == str(tmp_path / "other.csv")
    assert [cell.config.method.ranks for cell in cells(path, "method.ranks=[4,5]")] == [[4, 5]] * 2


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (["train.rl=1,2"], 'Did you mean "train.lr"'),
        (["train.lr="], "Give a list of values"),
        (["train.lr=-1,-2"], "train.lr is -1"),
        (["protection.inner=22,26"], "is for ckks-classic"),
        (
            [f"{key}={list(range(1, 200))}"[:-1].replace("[", "") for key in ("seed", "rounds")],
            "10,000 runs",
        ),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_before_it_starts(study, vary, message):
    with pytest.raises(ConfigError, match=message):
        cells(study(), *vary)


def test_a_runs_name_changes_with_its_data(study, tmp_path):
    before = cells(study())[0].name
    assert cells(study("[sweep]\ntolerance = 0.5"))[0].name == before
    (tmp_path / "rows.csv").write_text((tmp_path / "rows.csv").read_text().replace("6,", "5,"))
    assert cells(study())[0].name != before


def test_failures_are_recorded_and_a_second_sweep_plays_only_what_is_missing(study, tmp_path):
    (tmp_path / "dies.py").write_text("import os\n\ndef method(site):\n    os._exit(1)\n")
    path = study("""
        [sweep.cases]
        good = {}
        "=invalid" = { train.lr = -1.0 }
        killed = { method.name = "dies.py:method", protection.name = "none" }
        diverging = { train.lr = 1e30, protection.name = "none" }
    """)
    out = tmp_path / "out"
    done = CliRunner().invoke(app, ["sweep", str(path), "--out", str(out)], catch_exceptions=False)
    assert "2 of 5 runs finished" in done.stdout
    rows = {row["case"]: row for row in csv.DictReader((out / "results.csv").open())}
    assert "train.lr is -1" in rows["'=invalid"]["error"]
    assert "process died" in rows["killed"]["error"]
    assert "NaN or infinity" in rows["diverging"]["error"]
    summary = json.loads((out / rows["good"]["folder"] / "summary.json").read_text())
    assert float(rows["good"]["global.accuracy"]) == summary["global"]["accuracy"]
    assert rows["good"]["bytes_up"] == str(summary["bytes_up"])
    assert rows[""]["protection.name"] == "none"
    assert "process died" in (out / "report.html").read_text(encoding="utf-8")

    again = sealfed.sweep(study(), out, seeds=2)
    assert [row["status"] for row in again] == ["done"] * 4
    assert again[0]["seconds.total"] == summary["seconds"]["total"]


def test_a_sweep_replaces_no_file_of_anothers(study, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(ConfigError, match="is not part of a sweep"):
        sealfed.sweep(study(), tmp_path)


def test_the_l1_error_is_against_the_exact_mean_of_those_who_arrived():
    values, means = {n: np.random.default_rng(ord(n)).normal(size=500) / 9 for n in "abc"}, []

    def method(site):
        means.append(
            (
                yield sealfed.share(
                    {"w": values[site.name] * (1e9 if site.name == "c" else 1)}, site.examples
                )
            )
        )

    settings = config("fedavg", "ckks-classic", 1, eval={"error": True}, min_sites=2)
    summary = Network(settings, sites=blobs(), method=method).run(0).summary
    exact = np.average([values["a"], values["b"]], 0, [24, 30])
    assert summary["absences"] == 1
    assert summary["l1_error"] == pytest.approx(np.abs(means[0]["w"] - exact).mean())


def test_the_cheapest_setting_keeps_the_score_with_every_seed():
    def setting(name, size, *scores):
        rows = [
            {
                "status": "done" if score else "failed",
                "bytes_up": size,
                "bytes_down": 0,
                "global.accuracy": score,
            }
            for score in scores
        ]
        return Setting({"protection.name": name}, rows)

    plain, best = setting("none", 1, 0.8, 0.9), setting("best", 5, 0.84, 0.85)
    others = [
        setting("poor", 2, 0.83, 0.84),
        setting("flaky", 3, 0.9, None),
        setting("dear", 9, 0.9, 0.9),
    ]
    assert Comparison("", [], 0.01, [plain, best, *others], []).cheapest() == [(plain, best)]
    assert Comparison("", [], 0.01, [plain, *others[:2]], []).cheapest() == [(plain, None)]


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_run_of_a_study_is_a_valid_config(path):
    assert [cell.error for cell in cells(path, seeds=1) if cell.error] == []
    assert ("NOT RUN" in path.read_text()) == (path.parent.name != "small")


@pytest.mark.parametrize(
    ("settings", "file"),
    [
        ('data.path = "scans"', "scans/ill/1.bmp"),
        ('data.path = "named.csv"', "2.bmp"),
        ('data = {path = "named.csv", images = "scans/ill"}', "scans/ill/2.bmp"),
        ('data.path = "rows.csv"\nmodel.name = "base"', "base/model.safetensors"),
        ('model = {name = "owner/name", adapter = "base"}', "base/model.safetensors"),
        ('model.name = "owner/name"\neval.mmlu = "mmlu"', "mmlu/test/law_test.csv"),
    ],
)
def test_a_runs_name_changes_with_the_content_of_any_file_that_it_reads(tmp_path, settings, file):
    for name in ("scans/ill/1.bmp", "1.bmp", "other.bmp", file):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"before")
    (tmp_path / "named.csv").write_text("scan,label\n1.bmp,0\n2.bmp,1\n")
    (study := tmp_path / "study.toml").write_text(settings)
    before = cells(study)[0].name
    (tmp_path / "other.bmp").write_bytes(b"unread")
    (tmp_path / file).write_bytes(b"before")
    assert cells(study)[0].name == before
    (tmp_path / file).write_bytes(b"latter")
    assert cells(study)[0].name != before


def test_a_plug_in_is_named_by_its_function_and_by_its_file_only_if_need_be(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in ("a.py", "b.py"):
        (tmp_path / file).touch()
    vary = ["model.name=a.py:wide,a.py:deep,b.py:deep,a.py:mlp,mlp"]
    plan = grid.expand({"data": {"path": "sklearn://digits"}}, vary, [], 1)
    names = {cell.values["model.name"] for cell in plan.cells}
    assert names == {"wide", "a.py:deep", "b.py:deep", "a.py:mlp", "mlp"}
