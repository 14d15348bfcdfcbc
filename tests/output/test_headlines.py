"""A summary leads with a score that suits the task, and says when to doubt it."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from helpers import config, settled

import sealfed
from sealfed.learning import metrics
from sealfed.output import scores, summary_text
from sealfed.tools.sweep.comparison import Comparison, Setting

RARE = (np.arange(500) < 70).astype(int)


def two_classes(log_odds):
    return metrics.of_classes(np.stack([0 * log_odds, log_odds], 1), RARE)


def test_a_model_that_always_says_no_is_not_called_accurate():
    found = two_classes(np.full(500, -2.0))
    assert scores.line(found).startswith("AUC 0.500")
    assert "accuracy 86.0% (always guessing the majority gets 86.0%)" in scores.line(found)
    assert scores.verdict(found).startswith("no better than chance")


def test_a_model_that_ranks_well_but_finds_nobody_is_told_from_a_good_one():
    noise = np.random.default_rng(0).normal(size=500)
    timid = scores.verdict(two_classes(2 * RARE + noise - 9))
    assert "no better than always guessing the majority" in timid
    assert "finds 0% of one class" in timid
    assert scores.verdict(two_classes(5 * RARE + noise - 3)) is None


@pytest.mark.parametrize(
    ("sizes", "lead"), [([9, 8, 7], "accuracy"), ([20, 2, 2], "balanced_accuracy")]
)
def test_of_many_classes_accuracy_leads_unless_one_is_most_rows(sizes, lead):
    labels = np.repeat(range(3), sizes)
    assert scores.headline(metrics.of_classes(np.eye(3)[labels], labels).get) == lead


def test_a_regression_is_held_to_guessing_the_mean():
    values = np.random.default_rng(0).normal(size=100)
    verdicts = [scores.verdict(metrics.of_quantities(k * values, values)) for k in (0, 0.02, 0.9)]
    assert verdicts[0].startswith("no better than always guessing the mean")
    assert verdicts[1].startswith("not clearly better")
    assert verdicts[2] is None


def test_a_sweep_chooses_by_the_leading_score():
    def setting(name, size, log_odds):
        row = {f"global.{key}": value for key, value in two_classes(log_odds).items()}
        row |= {"status": "done", "case": "", "bytes_up": size, "bytes_down": 0}
        return Setting({"protection.name": "ckks", "method.name": name}, [row])

    blind, useful = (
        setting("a", 1, np.full(500, -2.0)),
        setting("b", 2, RARE + np.arange(500) % 2 - 0.5),
    )
    sweep = Comparison("", [], 0.01, [blind, useful], ["method.name"])
    assert blind.mean("accuracy") > useful.mean("accuracy")
    assert sweep.cheapest() == [(useful, useful)]
    assert [row["Guessing"] for row in sweep.table()] == ["0.500: the model is no better", "0.500"]


@pytest.fixture
def cohort(tmp_path):
    random = np.random.default_rng(0)
    died = random.random(600) < 0.3
    columns = {
        "age": random.normal(60, 10, 600) + 5 * died,
        "ward": random.choice(list("abcdefghijklmnopqrst"), 600),
        "creatinine": random.normal(size=600) + 1.5 * died,
        "followup_days": 100 * (random.normal(6, 1, 600) - 1.5 * died),
        "cause": np.where(died, random.choice(["heart", "lung"], 600), ""),
        "bill": np.where(died, np.nan, random.normal(size=600)),
    }
    pd.DataFrame(columns | {"label": died}).to_csv(tmp_path / "cohort.csv", index=False)
    return {"path": tmp_path / "cohort.csv", "split": "iid", "sites": 3}


def test_inputs_that_give_away_the_label_are_named_and_ordinary_ones_are_not(cohort):
    study = settled(config(protection="none", data=cohort))
    account = study.account(Counter())
    assert account["giveaways"].keys() == {"cause", "bill", "followup_days"}
    assert "alone nearly gives away the label" in dict(summary_text.of_data(account))["Caution"]


def test_the_report_says_that_class_weights_inflate_risks(cohort, tmp_path):
    settings = config(protection="none", rounds=1, data=cohort, train={"class_weights": "balanced"})
    sealfed.run(settings, out=tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    for words in ("inflates the predicted risks", "gives away the label", "What each site gains"):
        assert words in page
