"""Cross-validation, the best round, and what each site gains."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blobs, config, same, settled, small_net
from sklearn.metrics import roc_auc_score
from test_deployment import SITES, cluster, free_address, write_tables  # noqa: F401

import sealfed
from sealfed.base.errors import ConfigError, DataError
from sealfed.learning import selection
from sealfed.output import summary_text
from sealfed.runtime.deploy import kits


@pytest.fixture
def table(tmp_path):
    """Three clinics, with three visits by each patient, who may go to several."""
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"x": random.normal(size=180), "y": random.normal(size=180)})
    rows["label"] = np.where(rows.x + random.normal(size=180) > 0.5, "yes", "no")
    rows["clinic"], rows["patient"] = random.choice(list("abc"), 180), np.arange(180) // 3
    rows.to_csv(tmp_path / "visits.csv", index=False)
    return {"path": tmp_path / "visits.csv", "site": "clinic", "features": ["x", "y"]}


def run(settings, **given):
    return sealfed.run(settings, **{"model": small_net, "sites": blobs()} | given)


def tensors(examples):
    return examples.batch(torch.arange(len(examples)))


@pytest.mark.parametrize("method", ["ditto", "scaffold", "pooled"])
def test_cross_validation_equals_separate_runs_on_the_folds(method):
    settings, sites = config(method, eval={"folds": 3}), blobs()
    folds, risks, labels = settled(settings, model=small_net, sites=sites).folds, [], []
    for name, (train, _) in sites.items():
        held = torch.cat([tensors(fold[name].test)[0] for fold in folds])
        assert sorted(held.tolist()) == sorted(train[0].tolist())
        assert np.ptp([int(fold[name].test.targets().sum()) for fold in folds]) <= 1
    for fold in folds:
        parts = {n: (tensors(f.train), None) for n, f in fold.items()}
        model = run(config(method, "none"), sites=parts).model()
        for inputs, targets in (tensors(each.test) for each in fold.values()):
            risks += model(inputs).softmax(1)[:, 1].tolist()
            labels += targets.tolist()
    result, plain = run(settings), run(config(method))
    found = result.summary["cross_validation"]["global"]
    assert found["rows"] == 90
    assert found["auc"] == pytest.approx(roc_auc_score(labels, risks), abs=0.003)
    assert found["brier"] == pytest.approx(np.mean(np.subtract(risks, labels) ** 2), abs=1e-4)
    assert same(result.state_dict(), plain.state_dict())
    for key in ("global", "shared_values"):
        assert result.summary[key] == plain.summary[key]


def test_folds_cover_all_rows_unless_a_test_share_is_asked_for(table):
    summary = sealfed.run(config(protection="none", data=table, eval={"folds": 2})).summary
    assert summary["global"] == summary["cross_validation"]["global"]
    assert np.sum(summary["curves"]["global"]["confusion"]) == 180
    assert config(data=table | {"test_share": 0.3}, eval={"folds": 2}).data.test_share == 0.3


def test_a_group_is_on_one_side_at_every_site(table):
    evaluation, rows = {"folds": 3, "validation_share": 0.3}, pd.read_csv(table["path"])
    study = settled(config(protection="none", data=table | {"group": "patient"}, eval=evaluation))
    for fold in (each.values() for each in study.folds):
        sides = [
            {patient for site in fold for patient in rows.patient[getattr(site, part).rows.numpy()]}
            for part in ("train", "validation", "test")
        ]
        assert all(sides)
        assert sum(map(len, sides)) == 60


def test_a_site_alone_scores_as_with_the_local_method_and_tells_nobody(table):
    settings = {"protection": "none", "data": table}
    joined, local = (sealfed.run(config(name, **settings)) for name in ("fedavg", "local"))
    without = sealfed.run(config(eval={"alone": False}, **settings))
    for name, scores in joined.site_scores.items():
        assert scores["alone"] == local.site_scores[name]["personal"]
        assert "alone" not in without.site_scores[name]
    assert joined.summary["bytes_up"] == without.summary["bytes_up"]


def overshoot(site):
    """Learns for two rounds, and then turns the model round."""
    site.shared = yield from site.average(site.train(site.shared, epochs=5))
    if site.round > 2:
        site.shared["2.weight"] = -site.shared["2.weight"].abs()


@pytest.mark.parametrize("rows", [None, 0])
def test_the_best_round_is_kept_across_a_resume(rows, tmp_path):
    def settings(rounds):
        return config(rounds=rounds, eval={"validation_share": 0.25, "rows": rows})

    two = run(settings(2), method=overshoot, out=tmp_path)
    four = run(settings(4), method=overshoot, out=tmp_path, resume=True)
    assert four.summary["best_round"] == 2
    assert same(four.tensors(), two.tensors())
    assert [four.summary["data"][part] for part in ("train", "validation")] == [67, 23]


def test_a_run_that_got_worse_says_so():
    summaries = [run(config("fedavg", "none", n), method=overshoot).summary for n in (2, 3)]
    assert summaries[0]["least_loss"] is None
    assert any("least in round 2" in text for _, text in summary_text.of_run(summaries[1]))


@pytest.mark.parametrize("min_sites", [2, 7])
def test_a_site_that_the_federation_harms_keeps_its_own_model(min_sites):
    sites, evaluation = blobs("abcdefg", rows=120), {"validation_share": 0.25, "alone": True}
    sites["a"] = tuple((inputs[:50], 1 - labels[:50]) for inputs, labels in sites["a"])
    more = {"train": {"lr": 0.3, "batch_size": 30}, "min_sites": min_sites}
    result = run(config("fedavg", "none", 12, eval=evaluation, **more), sites=sites)
    scores, (inputs, labels) = result.site_scores["a"], sites["a"][1]
    assert scores["kept"] == "alone"
    assert scores["global"]["accuracy"] < 0.5 < 0.8 < scores["personal"]["accuracy"]
    # Less the global totals, the personal ones are a sum over the sites that keep another model.
    others = sum(own["kept"] != "global" for own in result.site_scores.values())
    assert 2 <= others < 7
    assert (result.summary["personal"] is None) == (min_sites == 7)
    right = result.model("a")(inputs).argmax(1) == labels
    assert float(right.float().mean()) == pytest.approx(scores["personal"]["accuracy"])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"privacy": {"epsilon": 1}, "eval": {"folds": 2}}, "no ε would cover"),
        ({"method": {"name": "nbafl"}, "eval": {"validation_share": 0.1}}, "no ε would cover"),
        ({"fraction": 0.5, "eval": {"folds": 2}}, "same sites"),
        ({"model": {"name": "gpt2"}, "eval": {"alone": True}}, "language model"),
    ],
)
def test_validation_that_cannot_work_is_refused(settings, words):
    with pytest.raises(ConfigError, match=words):
        sealfed.Config(**settings)


def test_a_method_from_python_that_adds_noise_is_not_cross_validated():
    with pytest.raises(ConfigError, match="no ε would cover"):
        run(config(eval={"folds": 2}), method=sealfed.Method(overshoot, adds_noise=True))


def test_a_site_of_one_row_cannot_be_cross_validated():
    with pytest.raises(DataError, match='Site "a" has too few'):
        run(config(eval={"folds": 2}), sites=blobs(rows=1))


def test_a_model_that_is_only_luckier_is_not_kept():
    usual = np.random.default_rng(0).exponential(size=30)
    luckier = usual + np.resize([0.3, -0.35], 30)
    assert selection.choose({"personal": usual, "alone": luckier}) == "personal"
    assert selection.choose({"personal": usual, "alone": 0.8 * usual}) == "alone"
    assert selection.choose({"personal": [np.inf], "global": [9]}) == "global"


@pytest.mark.parametrize("method", ["fedavg", "pooled"])
def test_a_site_that_is_left_out_is_scored_by_a_study_of_the_others(method, table, tmp_path):
    rows, data = pd.read_csv(table["path"]), table | {"test_share": 0}
    rows[rows.clinic != "b"].to_csv(tmp_path / "others.csv", index=False)
    rows[rows.clinic == "b"].to_csv(tmp_path / "b.csv", index=False)
    others = config(method, "none", data=data | {"path": tmp_path / "others.csv"})
    sealfed.run(others, out=tmp_path / "others")
    risks = sealfed.predict(tmp_path / "others", tmp_path / "b.csv")["probability_yes"]
    settings = config(method, "none", data=data, eval={"leave_one_site_out": True})
    result = sealfed.run(settings, out=tmp_path / "run")
    found, is_yes = (
        result.summary["leave_one_site_out"]["b"],
        rows.label[rows.clinic == "b"] == "yes",
    )
    assert found["brier"] == pytest.approx(np.mean((risks.to_numpy() - is_yes) ** 2), abs=1e-5)
    assert same(result.tensors(), sealfed.run(config(method, "none", data=data)).tensors())
    assert "At a site that took no part" in (tmp_path / "run/report.html").read_text("utf-8")


def test_leaving_a_site_out_needs_a_simulation_a_global_model_and_three_sites():
    evaluation = {"leave_one_site_out": True}
    with pytest.raises(ConfigError, match="for simulation"):
        kits.require_deployable(config(eval=evaluation), 3)
    with pytest.raises(ConfigError, match="needs a global model"):
        run(config("fedper", eval=evaluation))
    with pytest.raises(ConfigError, match="needs three sites"):
        run(config(eval=evaluation), sites=blobs("ab"))


def test_a_deployment_validates_as_a_simulation_does_and_labels_its_scores(cluster, tmp_path):  # noqa: F811
    write_tables(tmp_path)
    settings = {
        "rounds": 2,
        "data": {"path": "data"},
        "eval": {"folds": 2, "validation_share": 0.2},
    }
    sealfed.provision(settings, SITES, free_address(), "kits")
    cluster.serve()
    cluster.join(*SITES)
    simulated = sealfed.run(settings)
    cluster.assert_all_end_well()
    for name in SITES:
        summary = json.loads(Path(f"out/{name}/summary.json").read_text())
        assert summary["cross_validation"] == simulated.summary["cross_validation"]
        assert summary["own"] == simulated.site_scores[name]
        lines = dict(summary_text.of_run(summary))
        for whose, found in (("all sites", summary), ("this site", summary["own"])):
            assert f"accuracy {found['global']['accuracy']:.1%}" in lines[f"Global model, {whose}"]
        assert "Alone, this site" in Path(f"{name}.log").read_text()
