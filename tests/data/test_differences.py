"""One site's mistake in its data must not spoil the others' model."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Network, config, load
from hypothesis import given
from hypothesis import strategies as st
from test_tables import together

import sealfed
from sealfed import DataError
from sealfed.base import wire
from sealfed.data import scaling
from sealfed.data.agreement import robust_stats, secure_sums
from sealfed.runtime.simulation.federation import Simulation
from sealfed.runtime.study import prepare


def four_sites(rows=1200):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(rows, 4)), columns=list("wxyz"))
    table["label"] = (2 * table["w"] + table["x"] + random.normal(0, 0.4, rows) > 0).astype(int)
    table["chol"], table["temp"] = random.normal(240, 50, rows), random.normal(37, 0.6, rows)
    return table.assign(site=np.resize(list("abcd"), rows))


@pytest.fixture
def saved(tmp_path):
    def save(table, **data):
        table.to_csv(tmp_path / "rows.csv", index=False)
        return {"path": tmp_path / "rows.csv", "site": "site", **data}

    return save


def at_d(table, column, change):
    values = table[column].astype(object)
    return table.assign(**{column: values.mask(table["site"] == "d", values.map(change))})


@pytest.mark.parametrize(
    ("column", "change", "message"),
    [
        ("w", lambda x: 1000 * x, r'"w" is \d\d\d here, and about 0\.\d+ at'),
        ("x", lambda x: x / 100, r'"x" is 0\.00\d+ here'),
        ("chol", lambda x: x / 38.67, r'"chol" is 6\.\d+ here, and about 2\d\d at'),
        ("temp", lambda x: 1.8 * x + 32, r'"temp" is 98\.\d here, and about 3'),
        ("label", {0: "no", 1: "yes"}.get, '"no", "yes" here, and "0", "1" in'),
        ("label", lambda x: x + 1, '"1", "2" here, and "0", "1" in'),
        ("label", lambda x: 2 * x - 1, '"-1", "1" here'),
    ],
)
def test_a_site_that_differs_stops_even_if_it_joins_late(saved, column, change, message):
    agreed = load(**saved(four_sites())).schema
    data = saved(at_d(four_sites(), column, change))
    with pytest.raises(DataError, match=f'Site "d".*{message}'):
        load(**data)
    with pytest.raises(DataError, match=f'Site "d".*{message}'):
        prepare(config(data=data)).settle(agreed.to_json())
    assert len(load(**data, accept_differences=column).sites) == 4


def test_a_quantity_to_predict_in_another_unit_stops_its_site(saved):
    with pytest.raises(DataError, match=r'Site "d".*"chol" is 6\.\d+ here'):
        load(**saved(at_d(four_sites(), "chol", lambda x: x / 38.67), label="chol"))


@pytest.mark.parametrize(
    ("column", "change", "classes"),
    [
        ("w", lambda x: 3 * x + 2, 2),
        ("chol", lambda x: 0, 2),
        ("label", lambda x: 1, 2),
        ("label", lambda x: x + 2, 4),
        ("label", lambda x: 2 * x, 3),
    ],
)
def test_a_real_difference_runs(saved, column, change, classes):
    assert load(**saved(at_d(four_sites(), column, change))).schema.classes == classes


def test_tiny_sites_with_heavy_tails_raise_no_alarm(saved):
    table = pd.DataFrame(np.random.default_rng(0).lognormal(0, 1, (900, 10))).add_prefix("x")
    table = table.assign(label=np.arange(900) % 2, site=np.arange(900) // 9)
    assert len(load(**saved(table)).sites) == 100


def test_a_site_can_map_its_own_labels(saved):
    data = saved(at_d(four_sites(), "label", {0: "no", 1: "yes"}.get))
    assert load(**data, labels={"0": "no", "1": "yes"}).schema.labels == ["0", "1"]


@pytest.mark.parametrize(("column", "change"), [("label", lambda y: y + 1), ("chol", np.log)])
def test_a_site_that_differs_stops_before_any_category_leaves(saved, column, change):
    table = at_d(four_sites().assign(ward=np.resize([*"xyz"], 1200)), column, change)
    draft = prepare(config(protection="none", data=saved(table)))
    with pytest.raises(DataError, match=f'Site "d".*{column}'):
        Simulation(draft).run(0)
    assert "ward" not in draft.local_data.disclosed()


def test_a_site_that_leaves_the_opening_stops_everyone(saved):
    def d_leaves_before_the_counts(network, site, message):
        reply = network.ask(site, message)
        uploads[site] = uploads.get(site, 0) + 1
        gone = site == "d" and uploads[site] >= 8
        return [wire.pack("out", {"topic": wire.unpack(message).id}) if gone else reply]

    uploads, table = {}, four_sites(400)
    table.loc[3::8, "label"] = 7
    settings = config(data=saved(table), train={"class_weights": "balanced"}, rounds=1)
    with pytest.raises(sealfed.FederationError, match="opening round stopped: d could not"):
        Network(settings, d_leaves_before_the_counts, model=None, sites=None).run(0)


def test_outliers_do_no_harm_and_are_named(saved, caplog):
    def accuracy(table):
        return sealfed.run(config("fedavg", "none", 3, data=saved(table))).summary["global"][
            "accuracy"
        ]

    table = four_sites()
    clean = accuracy(table)
    assert not caplog.text
    table.loc[[1, 5, 10], "w"] = 9999
    assert accuracy(table) > clean - 0.01 > 0.88
    assert '3 cell(s) of "w"' in caplog.text
    assert '9999 at site "c"' in caplog.text
    assert "rows.csv, row 12" in caplog.text


def test_a_cell_too_large_for_any_sum_is_named(saved):
    table = four_sites(100)
    table.loc[7, "x"] = 1e30
    with pytest.raises(DataError, match=r'row 9: column "x" holds "1e\+30".*below 1e\+19'):
        load(**saved(table))


@given(st.floats(-1e6, 1e6), st.floats(1, 1e3), st.integers(3, 40), st.integers(0, 99))
def test_the_scale_is_that_of_the_cells_that_are_not_wild(centre, spread, sites, seed):
    clean = np.random.default_rng(seed).normal(centre, spread, 200)
    column = np.append(clean, [1e12, -1e9, 1e15, np.nan])
    parts = np.array_split(np.random.default_rng(seed).permutation(len(column)), sites)
    _, fences = together([robust_stats.typical([column], rows, sites) for rows in parts])[0]
    [mean], [std] = together([robust_stats.mean_and_std([column], rows, fences) for rows in parts])[
        0
    ]
    assert (mean, std) == pytest.approx((clean.mean(), clean.std()), rel=1e-2, abs=1e-6)


@given(st.integers(1, 2**30), st.integers(1, 50))
def test_counts_that_share_a_number_add_exactly(most, size):
    parts = np.random.default_rng(size).integers(0, most // 3 + 1, (3, size))
    assert np.array_equal(
        together([secure_sums.counts(own, most) for own in parts])[0], parts.sum(0)
    )


def test_tails_are_softened_in_order_and_the_middle_is_left_alone():
    inputs = torch.tensor([[-1e18, -7, 1, 9, 21, float("nan")]]).T
    found = scaling.standardise(scaling.for_table([1], [2], 1), inputs)
    assert found[:, 0].tolist() == pytest.approx([-10, -4, 0, 4, 7, 0])
