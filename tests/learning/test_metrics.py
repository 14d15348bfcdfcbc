"""Scores and their intervals, against scikit-learn, SciPy and repeated sampling."""

import json

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn import calibration
from sklearn import metrics as oracle

from sealfed.learning import metrics


def predictions(rows, classes=2, seed=0, strength=1.5):
    random = np.random.default_rng(seed)
    labels = random.choice(classes, rows, p=special.softmax(-np.arange(classes) / 2))
    return random.normal(size=(rows, classes)) + strength * np.eye(classes)[labels], labels


@pytest.mark.parametrize("decimals", [0, 9], ids=["tied", "distinct"])
def test_two_classes_score_as_in_scikit_learn(decimals):
    logits, labels = predictions(400)
    logits = logits.round(decimals)
    risks, guesses = special.expit(logits[:, 1] - logits[:, 0]), logits.argmax(1)
    found = metrics.of_classes(logits, labels)
    expected = {
        "loss": oracle.log_loss(labels, risks),
        "auc": oracle.roc_auc_score(labels, risks),
        "pr_auc": oracle.average_precision_score(labels, risks),
        "brier": oracle.brier_score_loss(labels, risks),
        "sensitivity": oracle.recall_score(labels, guesses),
        "specificity": oracle.recall_score(labels, guesses, pos_label=0),
        "majority_accuracy": np.mean(labels == 0),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["confusion"] == oracle.confusion_matrix(labels, guesses).tolist()
    right = stats.binomtest(int((guesses == labels).sum()), len(labels))
    assert found["accuracy_ci"] == pytest.approx(list(right.proportion_ci(method="wilson")))
    assert oracle.auc(*np.transpose(found["roc"])) == pytest.approx(found["auc"], abs=0.002)


def test_many_classes_score_as_in_scikit_learn():
    logits, labels = predictions(600, classes=4)
    chances, found = special.softmax(logits, 1), metrics.of_classes(logits, labels)
    assert found["auc"] == pytest.approx(oracle.roc_auc_score(labels, chances, multi_class="ovr"))
    assert found["pr_auc"] == pytest.approx(oracle.average_precision_score(labels, chances))
    assert found["brier"] == pytest.approx(oracle.brier_score_loss(labels, chances))
    assert "sensitivity" not in found


def test_calibration_is_by_deciles_and_no_group_is_small():
    logits, labels = predictions(400)
    risks = special.softmax(logits, 1)[:, 1]
    expected = calibration.calibration_curve(labels, risks, n_bins=10, strategy="quantile")
    groups = metrics.of_classes(logits, labels)["calibration"]
    for name, values in zip(("observed", "predicted"), expected, strict=True):
        assert [group[name] for group in groups] == pytest.approx(values)
    sizes = [group["rows"] for group in metrics.of_classes(*predictions(37))["calibration"]]
    assert min(sizes) >= 10
    assert sum(sizes) == 37


def test_the_sum_of_sites_scores_as_the_pooled_rows_do():
    logits, labels = predictions(900)
    parts = zip(torch.tensor(logits).split(300), torch.tensor(labels).split(300), strict=True)
    sites = [metrics.class_sums(*part, final=True) for part in parts]
    total = {name: sum(site[name] for site in sites) for name in sites[0]}
    pooled = metrics.of_classes(logits, labels)
    for name, value in metrics.class_scores(total).items():
        assert value == pytest.approx(pooled[name], abs=1e-3)
    groups = zip(metrics.class_curves(total)["calibration"], pooled["calibration"], strict=True)
    assert max(abs(ours["predicted"] - theirs["predicted"]) for ours, theirs in groups) < 0.005


def test_intervals_cover_the_truth_nineteen_times_in_twenty():
    truth = {"auc": stats.norm.cdf(1.5), "balanced_accuracy": stats.norm.cdf(1.5 / 2**0.5)}
    trials = [metrics.of_classes(*predictions(120, seed=seed)) for seed in range(400)]
    errors = np.random.default_rng(0).normal(0, 2, (400, 120))
    trials = [t | metrics.of_quantities(e, 0 * e) for t, e in zip(trials, errors, strict=True)]
    for name, value in (truth | {"rmse": 2}).items():
        covered = np.mean([low <= value <= high for low, high in (t[f"{name}_ci"] for t in trials)])
        assert 0.92 <= covered <= 0.98, name


@pytest.mark.parametrize(
    ("logits", "labels", "auc"),
    [
        ([[0, -np.inf], [0, -1], [-np.inf, 0], [-1, 0]], [0, 0, 1, 1], 1),
        ([[0, 0]] * 4, [0, 0, 1, 1], 0.5),
        ([[0, 1], [1, 0]], [1, 1], None),
    ],
)
def test_a_few_rows_give_a_wide_interval_or_none(logits, labels, auc):
    found = metrics.of_classes(logits, labels)
    json.dumps(found, allow_nan=False)
    assert found["auc"] == auc
    assert found["auc_ci"] is None if auc is None else found["auc_ci"][0] < 0.5


def test_quantities_score_as_in_scikit_learn():
    random = np.random.default_rng(0)
    targets = 1e9 + random.normal(0, 5, 200)
    guesses = targets + random.normal(0, 2, 200)
    found = metrics.of_quantities(guesses, targets)
    assert found["rmse"] == pytest.approx(oracle.root_mean_squared_error(targets, guesses))
    assert found["r2"] == pytest.approx(oracle.r2_score(targets, guesses))
    assert found["mean_rmse"] == pytest.approx(targets.std())
