"""Using a finished model: export, evaluate, and the mark on inputs that are out of range."""

import csv
import io
import json
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import config
from PIL import Image
from sklearn import metrics
from typer.testing import CliRunner

import sealfed
from sealfed.cli import app
from sealfed.output import spreadsheet

MISSING = {"weight": -999, "ward": "unknown"}
SITE = "site-1"


@pytest.fixture(scope="module")
def patients():
    random, size = np.random.default_rng(0), 240
    table = pd.DataFrame(
        {
            "age": random.normal(60, 10, size).round(1),
            "weight": np.where(random.random(size) < 0.1, -999, random.normal(80, 9, size).round()),
            "ward": random.choice(["Nord|Süd", "Straße", "a `b`", "unknown"], size),
            "stage": random.choice([1, 2, 3], size),
            "smoker": random.choice(["yes", "no", None], size),
            "rare": (np.arange(size) % 60 == 0).astype(int),
            "value": random.normal(size=size).round(2),
        }
    )
    cost = 1000 + 40 * table["age"] + 300 * table["stage"] + random.normal(0, 50, size)
    return table.assign(cost=cost, outcome=np.where(cost > cost.median(), "ill", "well"))


def trained(folder, table, label, **given):
    table.drop(columns={"cost", "outcome"} - {label}).to_csv(folder / "rows.csv", index=False)
    data = {"path": folder / "rows.csv", "label": label, "sites": 3, "split": "iid"}
    data |= {"categories": ["stage"], "missing": MISSING}
    sealfed.run(config("ditto", "none", data=data), out=folder / "run", **given)
    return folder / "run"


@pytest.fixture(scope="module")
def classifier(patients, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("classifier"), patients, "outcome")


def scored(file, table):
    session, feed = onnxruntime.InferenceSession(file), {}
    for each in session.get_inputs():
        cells = table[each.name.removeprefix("input_")]
        is_text = each.type == "tensor(string)"
        feed[each.name] = (
            cells.astype(str).fillna("").to_numpy(object) if is_text else np.float32(cells)
        )[:, None]
    [output] = session.get_outputs()
    return output.name, session.run(None, feed)[0]


def test_a_classifier_scores_raw_values_as_predict_does(classifier, patients, tmp_path, capfd):
    file = tmp_path / "new/model.onnx"
    done = CliRunner().invoke(app, ["export", str(classifier), "--out", str(file), "--site", SITE])
    assert done.exit_code == 0
    odd = patients.head(4).assign(
        age=[np.nan, 1e6, -50, 0],
        ward=[" nord|süd ", "STRASSE", "never seen", None],
        stage=["1.0", "02", "7", "3"],
        smoker=["TRUE", "0", "n/a", "No"],
    )
    for rows in (patients, odd, patients.head(1)):
        expected = sealfed.predict(classifier, rows, site=SITE).filter(like="probability_")
        name, found = scored(file, rows)
        assert name == "probabilities"
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
    assert np.isnan(scored(file, patients.assign(smoker="perhaps"))[1]).all()
    metadata = onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["labels"]) == ["ill", "well"]
    assert "onnxruntime" not in capfd.readouterr().err
    assert b"prediction.py" not in file.read_bytes()

    card = (tmp_path / "new/model.model-card.md").read_text(encoding="utf-8")
    assert "site `site-1`" in card and "Also missing: -999" in card
    assert {line.count("|") for line in card.splitlines() if line.startswith("|")} == {4}


def test_a_regression_gives_values_and_scores_in_the_labels_unit(patients, tmp_path):
    run = trained(tmp_path, patients, "cost")
    expected = sealfed.predict(run, patients)["prediction"]
    sealfed.export(run, tmp_path / "model.onnx")
    name, found = scored(tmp_path / "model.onnx", patients)
    assert name == "value"
    np.testing.assert_allclose(found[:, 0], expected, 1e-5)
    scores = sealfed.evaluate(run, patients)
    assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(patients.cost, expected))
    assert scores["r2"] == pytest.approx(metrics.r2_score(patients.cost, expected))


def test_an_image_model_takes_pixels(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(24, 8, 8, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        place = tmp_path / f"images/site{index % 3}/label{index % 2}"
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(place / f"{index}.png")
    sealfed.run(config("fedavg", "none", 1, data={"path": tmp_path / "images"}), out=tmp_path / "a")
    sealfed.export(tmp_path / "a", tmp_path / "a.onnx")
    feed = {"image": np.float32(pixels.transpose(0, 3, 1, 2))}
    [found] = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, feed)
    expected = sealfed.predict(tmp_path / "a", pd.DataFrame({"image": list(pixels)}))
    np.testing.assert_allclose(found, expected.filter(like="probability_"), rtol=0, atol=1e-5)


def test_a_model_that_changes_as_onnx_is_not_written(patients, tmp_path):
    class Noisy(torch.nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) + torch.randn_like(inputs[:, :2])

    def model(shape):
        return Noisy(shape[0], 2)

    run = trained(tmp_path, patients, "outcome", model=model)
    with pytest.raises(sealfed.ConfigError, match="outputs differ"):
        sealfed.export(run, tmp_path / "model.onnx", model=model)
    assert not list(tmp_path.glob("model*"))


def test_a_missing_package_and_a_wrong_suffix_are_named(classifier, tmp_path, monkeypatch):
    with pytest.raises(sealfed.ConfigError, match=r"ends in \.onnx"):
        sealfed.export(classifier, tmp_path / "model.pt")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(sealfed.ConfigError, match=r"needs onnxscript\. .*\[export\]"):
        sealfed.export(classifier, tmp_path / "model.onnx")


def test_predict_marks_only_what_is_far_from_the_training_rows(classifier, patients, caplog):
    assert not sealfed.predict(classifier, patients)["out_of_range"].any()
    rows = patients.head(5).assign(age=[60, 720, np.nan, 95, 60], weight=[80, 80, -999, 80, 176])
    marks = sealfed.predict(classifier, rows)["out_of_range"]
    assert marks.tolist() == [False, True, False, False, True]
    assert 'row 2: "age" is 720' in caplog.text and 'row 5: "weight" is 176' in caplog.text


def test_evaluate_gives_scikit_learns_scores_on_the_rows_with_a_known_label(
    classifier, patients, tmp_path
):
    spelt = ["?", "transferred", *patients["outcome"][2:].str.upper()]
    patients.assign(outcome=spelt).to_csv(tmp_path / "new.csv", index=False)
    arguments = ["evaluate", str(classifier), str(tmp_path / "new.csv"), "--site", SITE]
    found = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    known = sealfed.predict(classifier, patients[2:], site=SITE)
    truth, risk = known["outcome"], known["probability_well"]
    assert found["rows"] == 238
    assert found["left_out"] == {"no label": 1, "a label that no training row has": 1}
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(truth, risk))
    assert found["auc_ci"][0] < found["auc"] < found["auc_ci"][1]
    assert found["brier"] == pytest.approx(metrics.brier_score_loss(truth == "well", risk))
    assert found["confusion"] == metrics.confusion_matrix(truth, known["prediction"]).tolist()
    assert f"{found['auc']:.3f} (95% CI" in CliRunner().invoke(app, arguments).stdout


def test_evaluate_needs_labels_in_the_models_terms(classifier, patients):
    coded = patients.drop(columns="outcome").assign(sick=(patients["outcome"] == "ill") * 1)
    with pytest.raises(sealfed.DataError, match='no column "outcome"'):
        sealfed.evaluate(classifier, coded)
    with pytest.raises(sealfed.DataError, match=r"240 of 240 rows.*data\.labels"):
        sealfed.evaluate(classifier, coded, overrides=["data.label=sick"])
    mapped = ["data.label=sick", "data.labels={ill=1, well=0}"]
    found = sealfed.evaluate(classifier, coded, overrides=mapped)
    assert found["auc"] == sealfed.evaluate(classifier, patients)["auc"]
    assert sealfed.evaluate(classifier, patients[patients["outcome"] == "ill"])["auc"] is None


def test_the_written_table_reads_back():
    table = pd.DataFrame(
        {
            'a "name", quoted': ['say "no"', "a\rb", None, "\N{NO-BREAK SPACE}=1"],
            "=x": np.float32([1, 0.1, np.nan, -1e-20]),
            "mixed": [1, "-", None, True],
        }
    )
    assert list(csv.reader(io.StringIO(spreadsheet.to_csv(table)))) == [
        ['a "name", quoted', "'=x", "mixed"],
        ['say "no"', "1.0", "1"],
        ["a\nb", "0.1", "'-"],
        ["", "", ""],
        ["'\N{NO-BREAK SPACE}=1", "-1e-20", "True"],
    ]
