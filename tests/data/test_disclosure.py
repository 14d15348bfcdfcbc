"""What leaves a site in the opening round, and what stays local."""

import numpy as np
import pandas as pd
import pytest
from helpers import config, contents, load

import sealfed
from sealfed import DataError
from sealfed.data.agreement import secure_sums

ROWS = 240


def visits(**columns):
    """Three clinics, at which each patient has eight rows."""
    random, patient = np.random.default_rng(0), np.arange(ROWS) // 8
    table = pd.DataFrame({"clinic": patient % 3, "x": random.normal(size=ROWS).round(3)})
    table["label"] = (table["x"] > 0).astype(int)
    return table.assign(
        **{
            name: [value(number) for number in patient] if callable(value) else value
            for name, value in columns.items()
        }
    )


@pytest.fixture
def schema_of(tmp_path):
    def agreed(table, **data):
        table.to_csv(tmp_path / "rows.csv", index=False)
        return load(tmp_path / "rows.csv", site="clinic", **data).schema

    return agreed


def levels(schema):
    return {feature.name: feature.values for feature in schema.columns if feature.values}


@pytest.fixture
def summed(monkeypatch):
    """Every number that any site adds to a sum."""
    found, total = [], secure_sums.total
    monkeypatch.setattr(
        secure_sums, "total", lambda own, *kind: found.append(np.ravel(own)) or total(own, *kind)
    )
    return found


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("PatientName", lambda n: f"Made Up{'abc'[n % 3]}", "a person's details"),
        ("surname", lambda n: "Madeup", "a person's details"),
        ("contact", lambda n: f"person{n % 4}@example.org", "a person's details"),
        ("reach", lambda n: f"(555) 010-{1000 + n}", "a person's details"),
        ("where", lambda n: f"{n + 1} Example Road", "a person's details"),
        ("Phone", lambda n: 5550100 + n, "a person's details"),
        ("DOB", lambda n: 20_000 + 99 * n, "a person's details"),
        ("zip_code", lambda n: 10_000 + n % 4, "a person's details"),
        ("callback", lambda n: 2_125_550_100 + 7919 * n, "an identifier"),
        ("Sample code number", lambda n: 1_000_025 + 2920 * n, "an identifier"),
        ("patient_id", lambda n: n // 3, "an identifier"),
        ("ticket", [f"{'PC ' * (n % 5 == 0)}{17_000 + n}" for n in range(ROWS)], "an identifier"),
        ("who", lambda n: f"Made-up {n}", "values that are rare, or particular to one site"),
        ("room", lambda n: f"wing {n % 6}", "values that are rare, or particular to one site"),
    ],
)
def test_a_column_that_shows_a_person_stays_local_unless_it_is_named(
    schema_of, name, value, reason
):
    table = visits(**{name: value})
    schema = schema_of(table)
    assert (schema.features, schema.unused) == (["x"], {name: reason})
    assert schema_of(table, categories=name, min_category_rows=1).features == ["x", name]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("has_phone", lambda n: ["yes", "no"][n % 2]),
        ("drug_name", lambda n: ["aspirin", "statin"][n % 2]),
        ("drive", lambda n: ["4 wheel drive", "2 wheel drive"][n % 2]),
        ("birth_weight", lambda n: 2500 + 37 * n),
        ("admission_type_id", lambda n: 1 + n % 4),
        ("education-num", lambda n: 1 + n % 16),
        ("salary", lambda n: 40_000 + 100 * n),
        ("price", lambda n: 9_000_001 + 777_777 * n),
        ("income", lambda n: 18_001 + 1777 * n),
    ],
)
def test_a_column_that_only_looks_personal_is_used(schema_of, name, value):
    assert schema_of(visits(**{name: value})).features == ["x", name]


def test_no_sum_depends_on_names_or_rare_remarks_so_no_guess_can_be_tested(schema_of, summed):
    def sums(word):
        remarks = [f"{word} said {n}" if n < 30 else "fine" for n in range(ROWS)]
        remarks[40:44] = [word] * 4
        table = visits(name=lambda n: f"{word} {n}", mail=lambda n: f"{word}{n}@example.org")
        summed.clear()
        assert levels(schema_of(table.assign(remark=remarks))) == {"remark": ["fine"]}
        return np.concatenate(summed)

    assert np.array_equal(sums("alpha"), sums("omega"))


def test_with_groups_five_patients_must_hold_a_value(schema_of):
    table = visits(patient=lambda n: n, sign=lambda n: "odd one" if n < 12 else "usual")
    assert levels(schema_of(table))["sign"] == ["odd one", "usual"]
    assert levels(schema_of(table, group="patient"))["sign"] == ["usual"]


def test_many_tiny_sites_use_the_categories_that_five_of_them_hold(schema_of, summed):
    colours = np.random.default_rng(0).choice(["red", "green", "blue"], ROWS).astype(object)
    colours[[0, 30, 60, 90]] = "puce"
    table = visits(colour=colours, note=[f"note {'x' * n}" for n in range(ROWS)])
    schema = schema_of(table.assign(clinic=np.arange(ROWS) // 3))
    assert levels(schema) == {"colour": ["blue", "green", "red"]}
    assert list(schema.unused) == ["note"]


def test_the_config_can_list_the_categories(schema_of):
    table = visits(room=lambda n: f"Wing {n}")
    schema = schema_of(table, levels={"room": ["wing 1", "Attic"]})
    assert levels(schema) == {"room": ["attic", "wing 1"]}


def test_a_label_of_free_text_is_refused_before_it_is_sent(schema_of):
    with pytest.raises(DataError, match="looks like free text"):
        schema_of(visits(label=[f"remark {n}" for n in range(ROWS)]))


def test_a_list_of_labels_is_refused(tmp_path):
    table = visits(label=lambda n: [["a", "b"], ["b", "a"]][n % 2])
    table.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    table.to_csv(tmp_path / "rows.csv", index=False)
    table.to_parquet(tmp_path / "rows.parquet")
    for name in ("rows.jsonl", "rows.csv", "rows.parquet"):
        with pytest.raises(DataError, match=r"row \d: .*only one label"):
            load(tmp_path / name, site="clinic")


def test_gaps_among_words_are_the_same_however_they_are_written(tmp_path):
    def read(gap, words=("low", "high")):
        table = visits(level=[[*words, gap][n % 3] for n in range(ROWS)])
        table.to_csv(tmp_path / "rows.csv", index=False)
        return load(tmp_path / "rows.csv", site="clinic")

    assert contents(read("NA")) == contents(read("?")) == contents(read(""))
    assert levels(read("NA", ["EU", "AS"]).schema) == {"level": ["as", "eu", "na"]}
    assert levels(read("NA", ["paved", ""]).schema) == {"level": ["na", "paved"]}


@pytest.mark.parametrize("days", [3, 200])
def test_dates_get_one_treatment_however_they_are_saved(tmp_path, days):
    dates = pd.Timestamp("2024-01-05") + pd.to_timedelta(np.arange(ROWS) % days, "D")
    serials = (dates - pd.Timestamp("1899-12-30")).days
    unambiguous = [dates, dates.strftime("%Y-%m-%d"), dates.strftime("%Y%m%d"), serials]
    for index, form in enumerate(
        [*unambiguous, dates.strftime("%d/%m/%Y"), dates.strftime("%b %d, %Y")]
    ):
        file = tmp_path / f"{index}.parquet"
        visits(seen=form).to_parquet(file)
        assert load(file, site="clinic").schema.unused == {"seen": "a date"}
        if index < len(unambiguous):
            result = sealfed.run(
                config(
                    "fedavg",
                    "none",
                    1,
                    data={"path": file, "test": file, "site": "clinic", "features": ["seen"]},
                )
            )
            assert result.scaling["mean"][0] == pytest.approx(np.mean(serials))
        else:
            with pytest.raises(DataError, match="a date such as 2024-01-31"):
                load(file, site="clinic", features=["seen"])


@pytest.mark.parametrize("name", ["patid", "SUBJID", "USUBJID", "pt_id"])
def test_an_abbreviated_patient_number_is_an_identifier(schema_of, name):
    assert schema_of(visits(**{name: lambda n: n})).unused == {name: "an identifier"}


@pytest.mark.parametrize(("filled", "unused"), [(1, {"dose": "too few values"}), (5, {})])
def test_a_number_that_few_rows_hold_stays_local(schema_of, summed, filled, unused):
    assert schema_of(visits(dose=[123.456] * filled + [None] * (ROWS - filled))).unused == unused
    assert np.isclose(np.concatenate(summed), 123.456 * filled).any() == (not unused)
