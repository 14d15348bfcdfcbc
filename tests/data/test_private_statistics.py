"""Under differential privacy, what the sites agree on before training is within the budget too."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import config, contents, settled
from test_differences import four_sites
from test_tables import together

import sealfed
from sealfed import DataError
from sealfed.data.agreement import private_stats
from sealfed.data.agreement.budget import Budget


@pytest.fixture
def private(tmp_path):
    def settings(table, epsilon=8, **data):
        table.to_csv(tmp_path / "rows.csv", index=False)
        data = {"path": tmp_path / "rows.csv", "site": "site", **data}
        return config("fedavg", "none", 1, data=data, privacy={"epsilon": epsilon})

    return settings


@pytest.mark.parametrize(
    "data", [{}, {"site": None, "split": "iid"}, {"site": None, "split": "dirichlet"}]
)
def test_removing_a_row_changes_no_other_training_row(private, data):
    def rows(table):
        study = settled(private(table, features=["w", "x"], **data))
        return {(site, str(row)) for site, own in contents(study).items() for row in own}

    table = four_sites(1000)
    whole = rows(table)
    assert len(whole) == pytest.approx(800, abs=50)
    assert {len(whole ^ rows(table.drop(index=row))) for row in range(3)} <= {0, 1}


def test_a_model_folder_holds_no_exact_statistic_and_the_budget_holds(private, tmp_path):
    table = four_sites().assign(ward=np.resize(["north", "south", "north"], 1200))
    table.loc[:27:4, "ward"] = "isolation"  # Seven rows at one site.
    table.loc[0, "x"] = np.nan
    cards = []
    for name in "ab":
        summary = sealfed.run(private(table, 4), out=tmp_path / name).summary
        cards.append(json.loads((tmp_path / name / "global/model.json").read_text()))
        assert 3.95 < summary["privacy"]["epsilon"] <= 4
        first = json.loads((tmp_path / name / "privacy.jsonl").read_text().split("\n")[1])
        assert first[2:] == [1, 1, pytest.approx(1e-6)]
    for part in ("mean", "std"):
        assert not np.isin(cards[0]["scaling"][part][:4], cards[1]["scaling"][part]).any()
    assert cards[0]["columns"][-1]["values"] == ["north", "south"]
    assert not any(column["gaps"] for column in cards[0]["columns"])


def test_statistics_from_the_config_are_taken_as_given(private):
    table = four_sites(40).assign(ward="north")
    given = {"ranges": {"chol": [100, 400]}, "levels": {"ward": ["North", "South"]}}
    result = sealfed.run(private(table, features=["chol", "ward"], classes=[0, 1, 2], **given))
    assert (result.scaling["mean"][0], result.scaling["std"][0]) == (250, 75)
    assert (result.schema.labels, result.schema.shape) == ([0, 1, 2], (3,))


def test_no_one_row_changes_the_labels_of_a_model(private):
    table = four_sites(200)
    table.loc[0, "label"] = 9
    assert settled(private(table, test_share=0)).schema.labels == ["0", "1"]
    table.loc[4, "label"] = 9
    with pytest.raises(DataError, match=r'5 rows of "9".*data\.classes'):
        settled(private(table, test_share=0))


@pytest.mark.parametrize("row", [[1e15, -1e15, 0.0], [np.nan, 3.0, 1e-9], [200.0, 0.1, -5.0]])
def test_one_row_moves_the_noisy_sums_by_no_more_than_the_budget_allows(row):
    """In units of each sum's own noise, the squared moves add up to at most 1/multiplier²."""

    def sums(table, draw, totals=None):
        budget = Budget(7.0, 1e-6, lambda count: np.full(count, draw))
        columns, rows, sent, answers = list(table.T), np.arange(len(table)), [], iter(totals or ())

        def statistics():
            _, start = yield from private_stats.typical(columns, rows, budget)
            yield from private_stats.mean_and_std(columns, rows, start, budget)

        steps, answer = statistics(), None
        with pytest.raises(StopIteration):
            while True:
                sent.append(np.array(steps.send(answer).numbers))
                answer = next(answers, sent[-1]).tolist(), 1
        return sent

    table = np.random.default_rng(0).normal([100, 0, 5], [20, 1, 2], (5000, 3))
    without = sums(table, 0.0)
    with_row, shifted = sums(np.vstack([table, row]), 0.0, without), sums(table, 1.0, without)
    moves, noise = (np.concatenate(each) - np.concatenate(without) for each in (with_row, shifted))
    assert np.count_nonzero(moves[noise == 0]) == 1  # The number of rows, which is public.
    assert 0 < np.sum((moves[noise > 0] / noise[noise > 0]) ** 2) <= 1 / 7.0**2


def test_noisy_scaling_is_close_where_there_are_rows_enough():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal([54, 0, 3e5], [9, 0.01, 1e5], (8000, 3)))
    table.iloc[:3], table.iloc[::2, 0] = 1e9, np.nan
    columns, parts = list(table.to_numpy().T), np.arange(8000).reshape(4, -1)

    def statistics(rows):
        budget = Budget(3.0, 1e-6, random.standard_normal)
        _, start = yield from private_stats.typical(columns, rows, budget)
        return (yield from private_stats.mean_and_std(columns, rows, start, budget))

    mean, std = together(list(map(statistics, parts)))[0]
    assert np.abs((mean - [54, 0, 3e5]) / [9, 0.01, 1e5]).max() < 0.2
    assert std == pytest.approx([9, 0.01, 1e5], rel=0.2)
