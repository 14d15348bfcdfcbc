"""The survival example from end to end, and a site's memory. Parties are threads on loopback."""

import io
import json
import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from test_deployment import free_address

import sealfed
from sealfed import DataError, FederationError
from sealfed.data.agreement import secure_sums
from sealfed.learning.task import SiteIdentity
from sealfed.runtime.deploy import history
from sealfed.runtime.study import prepare

EXAMPLES = Path(__file__).parents[2] / "examples"
HOSPITALS = ["east", "north", "south", "west"]
COX = ["protection.name=secagg", "eval.folds=2"]
DESCRIBE = [*COX, "method.name=describe"]


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("survival.py", "survival.toml"):
        shutil.copy(EXAMPLES / name, name)
    runpy.run_path("survival.py")


def deployed(name, overrides):
    config = sealfed.Config.load("survival.toml", overrides)
    sealfed.provision(config, HOSPITALS, free_address(), f"kits-{name}")
    with ThreadPoolExecutor(5) as threads:
        server = threads.submit(sealfed.serve, f"kits-{name}/server", f"{name}/server")
        sites = [
            threads.submit(sealfed.join, f"kits-{name}/{s}", f"survival/{s}.csv", f"{name}/{s}")
            for s in HOSPITALS
        ]
        return [each.result().summary for each in sites], server.result()


def test_the_cohort_table_is_the_same_simulated_and_deployed(example):
    sealfed.run(sealfed.Config.load("survival.toml", DESCRIBE), out="simulated")
    _, server = deployed("cohort", DESCRIBE)
    for site in HOSPITALS:
        for file in ("cohort.csv", f"sites/{site}/cohort.csv"):
            assert Path("cohort", site, file).read_text() == Path("simulated", file).read_text()
    assert "cohort" not in server and not list(Path("cohort/server").rglob("*.csv"))
    [noted] = json.loads(Path("kits-cohort/north/north.history.json").read_text())
    assert noted["members"] == HOSPITALS


def test_cox_goes_from_files_to_an_exported_model(example):
    simulated = sealfed.run(sealfed.Config.load("survival.toml", COX)).summary
    for summary in deployed("cox", COX)[0]:
        for key in ("coefficients", "survival", "fit", "cross_validation"):
            assert summary[key] == simulated[key]
    truth = {"treatment=New": 0.65, "age": 1.03, "stage=III": 2.8, "smoker=yes": 1.5}
    found = {row["term"]: row for row in simulated["coefficients"]}
    for term, ratio in truth.items():
        assert found[term]["hazard_ratio_low"] < ratio < found[term]["hazard_ratio_high"]
    held_out = simulated["cross_validation"]["global"]["concordance"]
    assert held_out == pytest.approx(simulated["fit"]["concordance"], abs=0.03)

    sealfed.export("cox/north", "cox.onnx")
    rows = pd.read_csv("survival/west.csv")
    feed = {
        name: rows[[name]].fillna("").to_numpy(object) for name in ("treatment", "stage", "smoker")
    }
    [values] = onnxruntime.InferenceSession("cox.onnx").run(
        ["value"], feed | {"age": rows[["age"]].to_numpy(np.float32)}
    )
    np.testing.assert_allclose(values[:, 0], sealfed.predict("cox/north", rows).prediction, 0, 1e-5)
    scores = sealfed.evaluate("cox/north", "survival/west.csv")
    assert 0.55 < scores["concordance"] < 0.75
    assert (
        scores["rows"] == rows.smoker.count() == len(rows) - scores["left_out"]["a missing value"]
    )


def test_a_sites_smallest_number_of_rows_counts_only_the_complete_ones(example):
    config = sealfed.Config.load("survival.toml", ["data.path=survival/west.csv"])
    draft = prepare(config, identity=SiteIdentity("west", HOSPITALS, min_rows=140))
    with pytest.raises(DataError, match=r'134 complete row.*min_rows is 140.*"smoker"'):
        secure_sums.alone(draft.local_data.agree("west", None))


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_site_asks_before_it_sums_its_data_with_other_members(tmp_path, monkeypatch):
    table = pd.DataFrame({"age": range(200), "ward": ["a", "b"] * 100})

    def admit(members, rows=table, path="a.csv", accepted=(), is_exact=True):
        file = tmp_path / "history.json"
        history.admit(file, Path(path), rows, members, accepted=accepted, is_exact=is_exact)

    admit("abc", is_exact=False)
    admit("abcd")
    admit("dcba")
    admit("abc", table + pd.Series({"age": 500, "ward": ""}), "other.csv")
    moved_and_edited = table[["ward", "age"]][::-2].astype({"age": float})
    for again in ({}, {"is_exact": False}, {"rows": moved_and_edited, "path": "b.csv"}):
        with pytest.raises(FederationError, match=r'exact sums of "d".*--accept-members a,b,c'):
            admit("abc", accepted="abe", **again)
    monkeypatch.setattr("sys.stdin", Terminal("\ny\n"))
    with pytest.raises(FederationError):
        admit("abc")
    admit("abc")
    admit("abc")  # It is not asked twice.
    admit("abe", accepted="eba")
