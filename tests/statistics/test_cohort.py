"""The cohort table against pandas, and its suppression against a reader who can subtract."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import sealfed
from sealfed.statistics import suppression

FIGURES = ["mean", "sd", "q1", "median", "q3"]


def patients(size=400):
    random = np.random.default_rng(1)
    table = pd.DataFrame(
        {
            "site": random.choice(["a", "b", "c"], size),
            "age": random.integers(20, 90, size),
            "marker": random.lognormal(-6, 2, size),
            "ward": random.choice(["East", "West", "=North"], size),
            "smoker": random.choice(["Yes", "No"], size),
            "label": random.choice(["ill", "well"], size, p=[0.3, 0.7]),
        }
    )
    table.loc[:39, ["marker", "ward"]] = None
    return table


def describe(folder, table, protection="none", **data):
    table.to_csv(folder / "rows.csv", index=False)
    config = {"data": {"path": folder / "rows.csv", "site": "site", **data}}
    config |= {"method": {"name": "describe"}, "protection": {"name": protection}}
    sealfed.run(config, out=folder / "run", overwrite=True)
    return read(folder / "run/cohort.csv")


def read(path):
    return (
        pd.read_csv(path).fillna({"level": ""}).set_index(["column", "level", "group"]).sort_index()
    )


def assert_describes(found, table):
    for group, rows in [("all", table), *table.groupby("label")]:
        for name in ("age", "marker"):
            row, values = found.loc[name, "", group], rows[name].dropna()
            assert (row.n, row.missing) == (len(values), len(rows) - len(values))
            assert [row["mean"], row.sd] == pytest.approx([values.mean(), values.std()], rel=1e-10)
            quartiles = values.quantile([0.25, 0.5, 0.75]).to_numpy()
            error = abs(row[FIGURES[2:]] - quartiles).max()
            assert error <= (1e-9 if name == "age" else 0.01 * np.ptp(quartiles))
        for name, level in [("ward", "East"), ("smoker", "Yes")]:
            row, count = found.loc[name, level, group], (rows[name] == level).sum()
            assert (row.n, row.missing) == (count, rows[name].isna().sum())
            assert row.percent == pytest.approx(100 * count / rows[name].count())


def test_the_table_is_that_of_the_pooled_rows_and_each_site_has_its_own(tmp_path):
    table = patients()
    found, run = describe(tmp_path, table, "ckks"), tmp_path / "run"
    assert_describes(found, table)
    assert found.loc["label", "ill", "all"].n == (table.label == "ill").sum()
    assert ("ward", "'=North", "all") in found.index
    assert_describes(read(run / "sites/b/cohort.csv"), table[table.site == "b"])
    assert "This site" in (run / "sites/b/cohort.html").read_text()
    assert "ward = East" in (run / "report.html").read_text()
    assert not list(run.rglob("model.*"))


def test_without_classes_there_is_one_group(tmp_path):
    table = patients()
    assert {*describe(tmp_path, table.drop(columns="label")).reset_index().group} == {"all"}
    found = describe(tmp_path, table.assign(label=table.age / 7))
    assert {*found.reset_index().group} == {"all"}
    assert found.loc["label", "", "all"]["mean"] == pytest.approx(table.age.mean() / 7)


def test_small_cells_and_what_would_give_them_away_are_left_empty(tmp_path):
    table = patients()
    ill, well = (table.index[table.label == label] for label in ("ill", "well"))
    table["flag"] = table.index.isin([*ill[:2], *well[:50]]) * 1
    table["test"] = table.age.where(table.index.isin([*ill[:3], *well])) + 0.5
    table.loc[ill[-2:], "ward"], table.loc[well[-60:], "ward"] = "South", "South"
    table["age"] = table.age.mask(table.index == 200)
    found = describe(tmp_path, table)
    assert not (found.n < 5).any() and not found.missing.between(1, 4).any()
    assert found.percent[found.n.isna()].isna().all()
    assert found.loc["ward", "South"].n.isna().sum() >= 2
    for name in ("flag", "test"):
        figures = found.loc[name, ""][FIGURES]
        assert figures.loc["all"].notna().all() and figures.loc[["ill", "well"]].isna().all(
            axis=None
        )
    age = found.loc["age", "", "all"]
    assert np.isnan(age.n) and age["mean"] == round(table.age.mean(), 1)


def test_a_small_group_is_pooled_with_the_next(tmp_path):
    table = patients()
    table.loc[100:102, "label"] = "gone"
    found = describe(tmp_path, table).reset_index()
    assert {*found.group} == {"all", "well", "(other)"} and "gone" not in {*found.level}


@pytest.mark.parametrize("seed", range(12))
def test_no_count_under_five_follows_from_the_published_ones(seed):
    random = np.random.default_rng(seed)
    shape = random.integers(2, 6), random.integers(1, 4)
    counts = random.choice([0, 1, 1, 4, 5, 9, 30, 60], shape)
    counts[0] += 5
    table = suppression.with_margins(counts)
    hidden = suppression.hidden_cells(table).ravel()
    # Each published figure is a sum of inner cells, and so is each group's size.
    units = np.eye(counts.size, dtype=int).reshape(-1, *shape)
    sums = np.array([suppression.with_margins(unit).ravel() for unit in units]).T
    known = np.vstack([sums[~hidden], units.sum(1).T])
    small = table < 5
    small[-2] &= table[-2] > 0
    for cell in np.flatnonzero(small):
        low, high = (
            sign * optimize.linprog(sign * sums[cell], A_eq=known, b_eq=known @ counts.ravel()).fun
            for sign in (1, -1)
        )
        assert high - low > 0.99


def test_a_table_with_no_small_cell_hides_nothing():
    table = suppression.with_margins(np.array([[5, 9], [20, 7], [0, 0]]))
    assert not suppression.hidden_cells(table).any()
