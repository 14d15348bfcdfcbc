"""Regressions against statsmodels on the pooled rows."""

import logging

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import settled
from sklearn.linear_model import LogisticRegression, Ridge
from statsmodels.duration.survfunc import SurvfuncRight

import sealfed
from sealfed import ConfigError, DataError
from sealfed.statistics import cox

FAMILIES = ["logistic", "linear", "poisson", "cox"]
TERMS = ["age", "dose", "stage=Late", "stage=Middle", "smoker=yes"]


def patients(family, size=450):
    """With tied times, a column far from zero, and a few missing values."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "site": random.choice(["a", "b", "c"], size, p=[0.5, 0.3, 0.2]),
            "age": random.normal(60, 10, size).round(1),
            "dose": 1e4 + random.gamma(2, 3, size),
            "stage": random.choice(["Early", "Middle", "Late"], size),
            "smoker": random.choice(["no", "yes"], size),
        }
    )
    linear = 0.04 * (table.age - 60) + 0.8 * (table.stage == "Late") - 0.5 * (table.site == "b")
    if family == "linear":
        table["y"] = 5000 + 300 * linear + random.normal(0, 200, size)
    elif family == "poisson":
        table["y"] = random.poisson(np.exp(linear))
    else:
        table["y"] = (random.random(size) < 1 / (1 + np.exp(-linear))).astype(int)
    if family == "cox":
        table["months"] = np.ceil(12 * random.exponential(np.exp(-linear)))
    table.loc[:6, "age"], table.loc[5:11, "stage"] = np.nan, None
    return table


def fit(folder, table, family, protection="none", data=(), out=None, more=(), **model):
    table.to_csv(folder / "rows.csv", index=False)
    reading = {"path": folder / "rows.csv", "site": "site", "label": "y", **dict(data)}
    reading |= {"time": "months"} if family == "cox" else {}
    config = {"data": reading, "model": {"name": family, **model}}
    return sealfed.run(config | {"protection": {"name": protection}, **dict(more)}, out=out)


def design(rows):
    levels = [rows.stage == "Late", rows.stage == "Middle", rows.smoker == "yes"]
    return pd.concat([rows.age, rows.dose, *levels], axis=1, keys=TERMS).astype(float)


def pooled(table, family, site_effects=False):
    rows = table.dropna()
    x = design(rows)
    if family == "cox":
        # It overflows on a column that is far from zero.
        model = sm.PHReg(rows.months, x - x.mean(), rows.y, strata=rows.site, ties="efron")
        return model.fit(tol=1e-12)
    if site_effects:
        x = pd.concat([x, pd.get_dummies(rows.site, dtype=float)], axis=1)
    else:
        x = sm.add_constant(x)
    if family == "linear":
        return sm.OLS(rows.y, x).fit()
    return {"logistic": sm.Logit, "poisson": sm.Poisson}[family](rows.y, x).fit(disp=0, tol=1e-10)


def assert_equal_fits(found, expected):
    columns = [expected.params, expected.bse, expected.conf_int(), expected.pvalues]
    wanted = np.column_stack(columns)[: len(found)]
    names = ["estimate", "std_error", "ci_low", "ci_high", "p_value"]
    np.testing.assert_allclose(found[names], wanted, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("family", "protection"), [*zip(FAMILIES, ["ckks", "none", "none", "ckks"], strict=True)]
)
def test_the_fit_is_that_of_the_pooled_complete_rows(tmp_path, family, protection):
    table = patients(family)
    summary = fit(tmp_path, table, family, protection, out=tmp_path / "run").summary
    found, expected = pd.read_csv(tmp_path / "run/coefficients.csv"), pooled(table, family)
    assert found.term.tolist() == (TERMS if family == "cox" else ["(intercept)", *TERMS])
    assert_equal_fits(found, expected)
    assert (summary["fit"]["rows"], summary["fit"]["left_out"]) == (438, 12)
    assert summary["data"]["left_out"] == {"a missing value": 12}
    if family == "linear":
        assert summary["fit"]["r2"] == pytest.approx(expected.rsquared)
    else:
        assert summary["fit"]["log_likelihood"] == pytest.approx(expected.llf)
        ratio = {"logistic": "odds", "poisson": "rate", "cox": "hazard"}[family]
        np.testing.assert_allclose(np.log(found[f"{ratio}_ratio"][1:]), found.estimate[1:])
    assert "stage=Late" in (tmp_path / "run/report.html").read_text()

    # The saved model predicts as the oracle does, and has no answer for an incomplete row.
    predicted = sealfed.predict(tmp_path / "run", table)
    values = predicted["probability_1" if family == "logistic" else "prediction"]
    assert values.isna().tolist() == table.isna().any(axis=1).tolist()
    if family == "cox":
        relative = np.log(values.dropna()) - design(table.dropna()) @ expected.params
        assert np.ptp(relative) < 1e-4
    else:
        np.testing.assert_allclose(values.dropna(), expected.predict(), rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_site_effects_equal_an_indicator_for_each_site(tmp_path, family):
    table = patients(family)
    result = fit(tmp_path, table, family, site_effects=True, out=tmp_path / "run")
    found, expected = pd.DataFrame(result.summary["coefficients"]), pooled(table, family, True)
    assert found.term.tolist() == TERMS
    assert_equal_fits(found, expected)
    rows = table.dropna()
    predicted = sealfed.predict(tmp_path / "run", rows[rows.site == "b"], site="b")
    values = predicted["probability_1" if family == "logistic" else "prediction"]
    np.testing.assert_allclose(values, expected.predict()[rows.site == "b"], rtol=1e-4)


def test_a_site_with_no_events_adds_nothing_under_site_effects(tmp_path):
    table = patients("logistic")
    table.loc[table.site == "c", "y"] = 0
    found = fit(tmp_path, table, "logistic", site_effects=True).summary["coefficients"]
    assert_equal_fits(pd.DataFrame(found), pooled(table[table.site != "c"], "logistic", True))


@pytest.mark.parametrize(
    ("family", "oracle"),
    [
        ("linear", Ridge(alpha=20)),
        ("logistic", LogisticRegression(C=1 / 20, solver="newton-cholesky", tol=1e-12)),
    ],
)
def test_ridge_penalises_the_standardised_coefficients(tmp_path, family, oracle):
    table = patients(family).dropna()
    x = design(table)
    scales = x.std().mask(x.columns.str.startswith("stage"), 1)
    expected = oracle.fit((x - x.mean()) / scales, table.y).coef_.ravel() / scales
    found = fit(tmp_path, table, family, ridge=20).summary["coefficients"][1:]
    np.testing.assert_allclose([row["estimate"] for row in found], expected, rtol=1e-7)


def test_the_reference_level_and_the_event_can_be_chosen(tmp_path):
    table = patients("logistic")
    summary = fit(tmp_path, table, "logistic", reference={"stage": "late", "y": 1}).summary
    found = {row["term"]: row["estimate"] for row in summary["coefficients"]}
    expected = pooled(table, "logistic").params
    assert found["stage=Early"] == pytest.approx(expected["stage=Late"])
    assert found["age"] == pytest.approx(-expected["age"])
    assert (summary["fit"]["references"], summary["fit"]["event"]) == (["stage=Late"], "0")
    with pytest.raises(ConfigError, match=r'"Lost" for "stage".*"early"'):
        fit(tmp_path, table, "logistic", reference={"stage": "Lost"})


@pytest.mark.parametrize(
    ("family", "column", "message"),
    [
        ("logistic", lambda t: t.y * 3 + t.dose % 1, r'"odd" grows without limit.*separation'),
        ("logistic", lambda t: t.y * (t.dose % 1 < 0.3), r'for "odd" grows'),
        ("poisson", lambda t: (t.y == 0) * (t.dose % 1 < 0.3) * 1, r'for "odd" grows'),
        ("cox", lambda t: (1 - t.y) * (t.dose % 1 < 0.3), r'for "odd" grows'),
        ("linear", lambda t: 2 * t.age - t.dose, r'"odd" is collinear with "age", "dose"'),
        ("logistic", lambda t: (t.stage == "Early") * 1, r'"odd" is collinear with.*stage=Late'),
        ("cox", lambda t: (t.site == "a") * 1, r'"odd" does not vary within any site'),
        ("logistic", lambda t: (t.site != "a") * 1, r'"odd" tells one site.*site_effects'),
        ("linear", lambda t: 0.1, r'same value of "odd"'),
        ("linear", lambda t: (t.index >= 448) * 1, r'Too few rows.*"odd"'),
    ],
)
def test_what_cannot_be_fitted_is_named(tmp_path, family, column, message):
    with pytest.raises(DataError, match=message):
        fit(tmp_path, patients(family).assign(odd=column), family)


def test_ridge_gives_separated_data_a_fit(tmp_path):
    table = patients("logistic").assign(odd=lambda t: t.y * 3 + t.dose % 1)
    odd = fit(tmp_path, table, "logistic", ridge=1).summary["coefficients"][-1]
    assert odd["term"] == "odd" and 1 < odd["estimate"] < 10


def test_too_few_events_for_the_terms(tmp_path):
    table = patients("logistic")
    with pytest.raises(DataError, match=r'6 events for 5 term.*"stage".*too few rows'):
        fit(tmp_path, table.assign(y=(table.index >= 444) * 1), "logistic")
    summary = fit(tmp_path, table.assign(y=(table.index >= 420) * 1), "logistic").summary
    assert "30 events for 5 term" in summary["fit"]["caution"]


def test_a_rare_level_stays_at_its_site_and_its_rows_are_counted(tmp_path, caplog):
    table = patients("linear")
    table.loc[100:101, "stage"] = "Unheard-of"
    with caplog.at_level(logging.WARNING):
        summary = fit(tmp_path, table, "linear").summary
    assert "unheard" not in str(summary).lower() and "data.levels" in caplog.text
    assert summary["data"]["left_out"]["a level that is rare at every site"] == 2
    expected = pooled(table.drop([100, 101]), "linear")
    assert_equal_fits(pd.DataFrame(summary["coefficients"]), expected)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("logistic", {"y": lambda t: t.dose}, "needs two"),
        ("poisson", {"y": lambda t: t.y - 1}, "row .*count cannot be negative"),
        ("cox", {"months": lambda t: t.months - 2}, "row .*time cannot be negative"),
        ("linear", {"age": lambda t: t.age.mask(t.site == "c")}, r'"c" has no complete.*"age"'),
    ],
)
def test_unfit_data_is_refused(tmp_path, family, change, message):
    with pytest.raises(DataError, match=message):
        fit(tmp_path, patients(family).assign(**change), family)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": {"name": "logistic"}, "privacy": {"epsilon": 1}}, "no ε"),
        ({"method": {"name": "describe"}, "privacy": {"noise": 1}}, "no ε"),
        ({"model": {"name": "linear"}, "deploy": {"absence": "continue"}}, "with and without"),
        ({"model": {"name": "linear"}, "method": {"name": "fedavg"}}, "Remove method.name"),
        ({"method": {"name": "newton"}}, "must be logistic"),
        ({"model": {"name": "cox"}}, "needs data.time"),
        ({"model": {"name": "mlp"}, "data": {"time": "days"}}, "survival study"),
        ({"model": {"name": "logistic"}, "data": {"time": "days"}}, "survival study"),
    ],
)
def test_settings_that_cannot_work(settings, message):
    with pytest.raises(ConfigError, match=message):
        sealfed.Config(**settings)


def test_a_time_makes_it_cox_in_one_round_of_all_sites():
    config = sealfed.Config(data={"time": "days"}, rounds=9, fraction=0.5)
    assert (config.model.name, config.rounds, config.fraction) == ("cox", 1, 1)


def test_curves_are_kaplan_meiers_where_times_are_on_the_grid(tmp_path):
    table = patients("cox")
    grid = {"curves_by": "smoker", "times": list(range(1, 200))}
    curves = pd.DataFrame(fit(tmp_path, table, "cox", **grid).summary["survival"])
    assert curves.at_risk.min() >= 5
    for level, rows in table.dropna().groupby("smoker"):
        oracle = SurvfuncRight(rows.months, rows.y)
        found = curves[curves.group == f"smoker={level}"].set_index("time")
        kept = oracle.surv_times <= found.index.max()
        expected = np.column_stack([oracle.surv_prob, oracle.surv_prob_se, oracle.n_risk])[kept]
        found = found.loc[oracle.surv_times[kept], ["survival", "std_error", "at_risk"]]
        np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("size", [0, 1, 2, 200])
def test_concordance_counts_every_pair(size):
    risk, time, event = np.random.default_rng(size).integers(0, [[30], [12], [2]], (3, size))
    outlives = (time[:, None] < time) | ((time[:, None] == time) & (event == 0))
    comparable = outlives & (event[:, None] == 1)
    credit = (1 + np.sign(risk[:, None] - risk)) / 2
    expected = [credit[comparable].sum(), comparable.sum()]
    assert cox.concordant_pairs(risk, time, event).tolist() == expected


@pytest.mark.parametrize("family", ["logistic", "cox"])
def test_a_folds_model_is_fitted_without_the_fold(tmp_path, family):
    table, more = patients(family), {"eval": {"folds": 3}}
    result = fit(tmp_path, table, family, more=more)
    study = settled(result.config)
    losses = []
    for parts in map(dict.values, study.folds):
        train, test = (
            pd.concat(table.iloc[getattr(part, which).rows.numpy()] for part in parts)
            for which in ("train", "test")
        )
        found, x = pooled(train, family).params, design(test)
        if family == "cox":
            held = sm.PHReg(test.months, x - x.mean(), test.y, strata=test.site, ties="efron")
        else:
            held = sm.Logit(test.y, sm.add_constant(x))
        losses.append(-held.loglike(np.asarray(found)))
    scores = result.summary["cross_validation"]["global"]
    assert scores["loss"] == pytest.approx(sum(losses) / 438, rel=1e-7)
    assert_equal_fits(pd.DataFrame(result.summary["coefficients"]), pooled(table, family))


def test_a_level_that_folds_would_divide_too_finely_is_refused(tmp_path):
    table = patients("linear").assign(odd=lambda t: (t.index % 40 == 20) * 1)
    with pytest.raises(DataError, match=r'under 25 complete rows.*"odd".*eval.folds'):
        fit(tmp_path, table, "linear", more={"eval": {"folds": 5}})


def test_a_poisson_model_is_exported_and_evaluated(tmp_path):
    table = patients("poisson")
    fit(tmp_path, table, "poisson", out=tmp_path / "run")
    sealfed.export(tmp_path / "run", tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    feed = {name: table[[name]].to_numpy(np.float32) for name in ("age", "dose")}
    feed |= {name: table[[name]].fillna("").to_numpy(object) for name in ("stage", "smoker")}
    expected = sealfed.predict(tmp_path / "run", table).prediction
    np.testing.assert_allclose(session.run(["value"], feed)[0][:, 0], expected, atol=1e-5)
    scores = sealfed.evaluate(tmp_path / "run", table)
    assert scores["rmse"] == pytest.approx(((expected - table.y) ** 2).mean() ** 0.5)
    assert (scores["rows"], scores["left_out"]) == (438, {"a missing value": 12})


def test_a_plan_counts_a_runs_bytes(tmp_path):
    result = fit(tmp_path, patients("logistic"), "logistic", "ckks")
    assert sealfed.plan(result.config)["bytes_up"] == pytest.approx(
        result.summary["bytes_up"], 0.05
    )


def test_a_file_of_the_users_is_not_replaced_by_a_table(tmp_path):
    (tmp_path / "survival.csv").write_text("mine")
    with pytest.raises(ConfigError, match=r"survival.csv is not part of a run"):
        fit(tmp_path, patients("cox"), "cox", out=tmp_path)
    assert (tmp_path / "survival.csv").read_text() == "mine"


def test_a_site_that_is_left_out_is_scored_by_the_others_fit(tmp_path):
    table = patients("linear")
    summary = fit(tmp_path, table, "linear", more={"eval": {"leave_one_site_out": True}}).summary
    new = table[table.site == "b"].dropna()
    errors = (
        pooled(table[table.site != "b"], "linear").predict(sm.add_constant(design(new))) - new.y
    )
    assert summary["leave_one_site_out"]["b"]["rmse"] == pytest.approx((errors**2).mean() ** 0.5)
