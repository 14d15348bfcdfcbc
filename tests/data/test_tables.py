"""What the sites agree on about a table, what they train, and what comes of it afterwards."""

import io
import json
from itertools import takewhile

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Network, config, contents, load
from hypothesis import given
from hypothesis import strategies as st
from pinned import FIXTURES
from sklearn import metrics
from typer.testing import CliRunner

import sealfed
from sealfed import ConfigError, DataError
from sealfed.base import wire
from sealfed.cli import app
from sealfed.data import scaling
from sealfed.data.agreement import secure_sums
from sealfed.data.examples import InMemory


@pytest.fixture
def clinics(tmp_path):
    """Illness goes with age and with the ward "icu". Only the first clinic has that ward."""
    random, count = np.random.default_rng(0), 600
    table = pd.DataFrame({"clinic": np.arange(count) % 3, "PatientID": np.arange(count) + 7000})
    table["name"] = [f"Person{n}" for n in range(count)]
    table["age"] = random.integers(20, 90, count)
    table["ward"] = np.where(random.random(count) < 0.3 * (table["clinic"] == 0), "icu", "Dayroom")
    table["smokes"] = random.choice(["yes", "no"], count)
    table["chol"] = random.choice([0, 180.5, 250], count)
    table["days"] = 1000 + 10 * table["age"] + 300 * (table["ward"] == "icu")
    ill = table["days"] + random.normal(0, 60, count) > 1700
    table["outcome"] = np.where(ill, "=Unwell", "Well")
    table.to_csv(tmp_path / "clinics.csv", index=False)
    return {
        "path": tmp_path / "clinics.csv",
        "site": "clinic",
        "label": "outcome",
        "ignore": "days",
    }


def together(sites):
    """Runs each site's generator, with sums in clear."""
    answer = None
    while True:
        asked, results = [], []
        for site in sites:
            try:
                asked.append(site.send(answer).numbers)
            except StopIteration as end:
                results.append(end.value)
        if results:
            return results
        answer = np.sum(asked, 0).tolist(), len(sites)


@given(st.lists(st.sets(st.text(max_size=30) | st.integers(), max_size=60), min_size=2, max_size=5))
def test_the_union_is_found_from_sums_alone(sets):
    expected = {item: sum(item in own for own in sets) for item in set().union(*sets)}
    for found in together([secure_sums.union(own) for own in sets]):
        assert dict(found) == expected


def test_a_union_far_larger_than_any_sites_set():
    sets = [range(start, start + 20) for start in range(0, 3000, 20)]
    found = together([secure_sums.union(own) for own in sets])[0]
    assert sorted(found) == [(item, 1) for item in range(3000)]


def test_the_run_says_how_it_used_each_column(clinics, tmp_path):
    settings = {
        "rounds": 1,
        "data": clinics | {"path": str(clinics["path"]), "missing": {"chol": 0}},
    }
    (tmp_path / "study.toml").write_text(sealfed.Config(**settings).to_toml())
    shown = CliRunner().invoke(
        app, ["run", str(tmp_path / "study.toml"), "--out", str(tmp_path / "out")]
    )
    account = json.loads((tmp_path / "out/summary.json").read_text())["data"]
    used = {
        "age": "number",
        "ward": "2 categories",
        "smokes": "boolean",
        "chol": "number with gaps",
    }
    assert account["used"] == used
    assert account["unused"] == {
        "PatientID": "an identifier",
        "name": "a person's details",
    }
    assert '"PatientID": an identifier' in shown.stdout


@pytest.mark.parametrize("protection", ["ckks", "ckks-classic"])
def test_the_server_sees_no_column_category_or_label(clinics, protection):
    network = Network(
        config(protection=protection, rounds=2, fraction=0.5, data=clinics), model=None, sites=None
    )
    assert network.run(0).schema.labels == ["=Unwell", "Well"]
    everything, messages = b"".join(network.seen), list(map(wire.unpack, network.seen))
    opening = takewhile(lambda message: message.header.get("stage") != "train", messages)
    assert {message.header["scheme"] for message in opening if message.kind == "upload"} == {"ckks"}
    assert not any(word in everything for word in (b"Unwell", b"dayroom", b"Person", b"smokes"))


def test_an_identifier_never_leaves_its_site(clinics, monkeypatch):
    offered, union = [], secure_sums.union
    monkeypatch.setattr(
        secure_sums, "union", lambda items: offered.append(str(list(items))) or union(items)
    )
    load(**clinics)
    assert "icu" in "".join(offered)
    assert "erson" not in "".join(offered)


@pytest.mark.parametrize("protection", ["ckks", "none"])
def test_scaling_and_categories_are_those_of_the_training_rows(clinics, tmp_path, protection):
    table = pd.read_csv(clinics["path"]).assign(flat=0.1)
    table.to_parquet(tmp_path / "train.parquet")
    table[:9].assign(age=900, ward="moon").to_parquet(tmp_path / "test.parquet")
    data = clinics | {"path": tmp_path / "train.parquet", "test": tmp_path / "test.parquet"}
    data |= {"features": ["ward", "chol", "age", "flat"], "missing": [0]}
    result = sealfed.run(config(protection=protection, rounds=1, data=data))
    numbers = table[["chol", "age", "flat"]].replace(0, np.nan)
    assert result.schema.columns[0].values == ["dayroom", "icu"]
    np.testing.assert_allclose(result.scaling["mean"], [*numbers.mean(), 0, 0, 0], rtol=1e-6)
    np.testing.assert_allclose(
        result.scaling["std"], [*numbers.std(ddof=0)[:2], 1, 1, 1, 1], rtol=1e-6
    )


def test_labels_merge_and_codes_can_be_categories(tmp_path):
    (tmp_path / "a.csv").write_text("stage,gene,label\n1,AA,0\n2.0,Aa,1\n")
    (tmp_path / "b.csv").write_text("stage,gene,label\n2,aa,4.0\n3a,AA,3\n")
    with pytest.raises(DataError, match=r'b\.csv, row 3: .*"3a".*data\.categories'):
        load(tmp_path)
    labels = {"ill": [1, 2, 3, 4], "well": 0}
    study = load(tmp_path, categories=["stage", "gene"], labels=labels, min_category_rows=1)
    assert [feature.values for feature in study.schema.columns] == [
        ["1", "2", "3a"],
        ["AA", "Aa", "aa"],
    ]
    assert contents(study)["b"] == [([0, 0, 1, 1, 0, 0], "ill"), ([0, 1, 0, 0, 0, 1], "ill")]


@pytest.mark.parametrize(
    ("labels", "task", "classes"),
    [
        (np.arange(200) % 40, None, 40),
        (np.arange(200) % 3 * 100, None, 3),
        (np.arange(200) % 40 + 50, None, None),
        (np.arange(200) % 3 / 2, None, None),
        (np.arange(200) % 3 / 2, "classification", 3),
        (np.arange(200) % 3, "regression", None),
    ],
)
def test_classes_or_a_quantity(tmp_path, labels, task, classes):
    pd.DataFrame({"x": 1, "label": labels}).to_csv(tmp_path / "rows.csv", index=False)
    schema = load(tmp_path / "rows.csv", split="iid", sites=2, task=task).schema
    assert (schema.labels and len(schema.labels)) == classes
    assert schema.target == (None if classes else pytest.approx((labels.mean(), labels.std())))


@pytest.mark.parametrize("label", ["outcome", "chol", "days"])
def test_the_federations_scores_are_those_of_its_pooled_predictions(clinics, tmp_path, label):
    data = clinics | {
        "label": label,
        "test": clinics["path"],
        "features": ["age", "ward"],
        "ignore": None,
    }
    data["task"] = "classification" if label == "chol" else None
    scores = sealfed.run(config(rounds=3, data=data), out=tmp_path / "out").summary["global"]
    table = sealfed.predict(tmp_path / "out", clinics["path"])
    truth, guess = table[label], table["prediction"]
    if label == "days":
        truth = truth.astype(float)
        expected = {
            "rmse": metrics.root_mean_squared_error,
            "mae": metrics.mean_absolute_error,
            "r2": metrics.r2_score,
        }
        assert scores["r2"] > 0.9
    else:
        expected = {"accuracy": metrics.accuracy_score, "matthews": metrics.matthews_corrcoef}
        expected["balanced_accuracy"] = metrics.balanced_accuracy_score
        areas = [
            metrics.roc_auc_score(truth == name, table[f"probability_{name}"])
            for name in truth.unique()
        ]
        assert scores["auc"] == pytest.approx(np.mean(areas), abs=0.002)
    for name, score in expected.items():
        assert scores[name] == pytest.approx(score(truth, guess), rel=1e-4)


def test_class_weights_move_the_best_guess_as_they_should(tmp_path):
    def chance_of_rare(weights):
        train = {"class_weights": weights, "batch_size": 20, "steps": 200, "lr": 0.1}
        data = {"path": tmp_path, "test_share": 0}
        result = sealfed.run(config(protection="none", rounds=1, data=data, train=train))
        return result.model()(torch.zeros(1, 1)).softmax(1)[0, 1].item()

    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("x,label\n" + "1,common\n" * 9 + "1,rare\n")
    assert chance_of_rare(None) == pytest.approx(0.1, abs=0.01)
    assert chance_of_rare("balanced") == pytest.approx(0.5, abs=0.01)
    assert chance_of_rare({"Rare": 3}) == pytest.approx(0.25, abs=0.01)
    with pytest.raises(ConfigError, match='names "rar"'):
        chance_of_rare({"rar": 3})


def test_predicting_new_rows_as_they_come(clinics, tmp_path, caplog):
    sealfed.run(config("fedper", rounds=3, data=clinics), out=tmp_path / "out")
    rows = "Ward;note;CHOL;smokes;Age\nICU;=1+1;180,5;no;85\n\nattic;b;;YES;21\n"
    (tmp_path / "new.csv").write_text(rows)
    arguments = ["predict", str(tmp_path / "out"), str(tmp_path / "new.csv")]
    assert "Name a site" in CliRunner().invoke(app, arguments).stderr
    table = pd.read_csv(io.StringIO(CliRunner().invoke(app, [*arguments, "--site", "0"]).stdout))
    assert table["prediction"].tolist() == ["'=Unwell", "Well"]
    assert table["note"].tolist() == ["'=1+1", "b"]
    assert '"attic", which training never saw' in caplog.text

    (tmp_path / "new.csv").write_text(rows, encoding="utf-16")
    again = CliRunner().invoke(app, [*arguments, "--site", "0", "--set", "data.encoding=utf-16"])
    assert pd.read_csv(io.StringIO(again.stdout)).equals(table)

    frame = pd.DataFrame({"age": 85, "ward": "icu", "smokes": False, "chol": 180.5}, index=["p"])
    twin = sealfed.predict(tmp_path / "out/sites/0", frame).loc["p"]
    assert twin["prediction"] == "=Unwell"
    assert twin["probability_Well"] == pytest.approx(table["probability_Well"][0], abs=1e-6)
    with pytest.raises(DataError, match='no column "age"'):
        sealfed.predict(tmp_path / "out", frame.drop(columns="age"), site="0")


def test_your_own_model_with_batch_statistics_and_a_frozen_layer(clinics, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def build(shape, classes):\n"
        "    frozen = nn.Linear(shape[0], 16).requires_grad_(False)\n"
        "    return nn.Sequential(frozen, nn.BatchNorm1d(16), nn.Linear(16, classes))\n"
    )
    settings = config(
        data=clinics | {"test": clinics["path"]}, model={"name": f"{tmp_path}/net.py:build"}
    )
    summary = sealfed.run(settings, out=tmp_path / "out").summary
    assert summary["shared_values"] == 4 * 16 + 1 + 16 * 2 + 2
    (tmp_path / "net.py").rename(tmp_path / "moved.py")
    table = sealfed.predict(tmp_path / "out", clinics["path"], model=f"{tmp_path}/moved.py:build")
    assert (table["prediction"] == table["outcome"]).mean() == summary["global"]["accuracy"] > 0.85


def test_a_model_whose_card_names_no_kinds_of_column_predicts():
    folder = FIXTURES / "v1/table-model"
    rows = pd.read_csv(folder / "expected.csv")
    found = sealfed.predict(folder, rows[["y", "x"]], model=lambda: torch.nn.Linear(2, 2))
    np.testing.assert_allclose(found["probability_yes"], rows["probability_yes"], atol=1e-6)


def test_batches_that_are_encoded_together_equal_those_encoded_alone(monkeypatch):
    monkeypatch.setattr(scaling, "_SMALL", 50)
    generator = torch.Generator().manual_seed(0)
    raw = InMemory(9 * torch.randn(47, 3, generator=generator), torch.arange(47))
    examples = scaling.applied(scaling.for_table([1, 2, 3], [2, 1, 4], 3), raw)
    batches = torch.randperm(47, generator=generator).split(5)
    found = [block.batch(rows) for block, rows in examples.prefetched(iter(batches))]
    for together, rows in zip(found, batches, strict=True):
        assert all(map(torch.equal, together, examples.batch(rows)))
