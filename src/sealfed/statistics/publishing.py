"""From what the sites found to the tables of a run's summary and folder."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from scipy import stats

from sealfed.base.files import write_atomically, writing
from sealfed.data.schema import Schema
from sealfed.output import spreadsheet, statistics_text
from sealfed.output.reports import statistics_report
from sealfed.output.run_folder import RunFolder
from sealfed.statistics import cohort as cohort_table
from sealfed.statistics.cohort_data import CohortData
from sealfed.statistics.design import Design

Rows = Sequence[Mapping[str, Any]]

_LARGEST_EXPONENT = 700


def regression(schema: Schema, folder: RunFolder | None) -> dict[str, Any]:
    """The summary's `fit`, `coefficients` and, for Cox, `survival`."""
    found, design = schema.found, Design(**schema.found["design"])
    freedom = found["fit"].get("residual_df")
    distribution = stats.t(freedom) if freedom else stats.norm()
    tables = {
        "coefficients": [
            _coefficient(*each, distribution, statistics_text.RATIOS.get(design.family))
            for each in zip(design.names, found["estimates"], found["std_errors"], strict=True)
        ]
    }
    if found["survival"]:
        tables["survival"] = list(map(_with_interval, found["survival"]))
    if folder:
        for name, rows in tables.items():
            _write(folder.path / f"{name}.csv", rows, list(rows[0]))
    fit = {"model": design.family, "label": schema.label, "time": found["time"]}
    fit |= {"event": found["outcomes"] and found["outcomes"][1], "references": found["references"]}
    fit |= {"ridge": design.ridge, "site_effects": design.site_effects} | found["fit"]
    return {"fit": fit, **tables, "tables": [f"{name}.csv" for name in tables]}


def cohort(schema: Schema, data: CohortData, folder: RunFolder | None) -> dict[str, Any]:
    """The summary's `cohort`. Each site's own table goes in that site's folder."""
    rows = [{key: row[key] for key in cohort_table.FIELDS} for row in schema.found["cohort"]]
    if folder:
        _write(folder.path / "cohort.csv", rows, cohort_table.FIELDS)
        for site, name in folder.names.items():
            place, own = folder.path / "sites" / name, data.own_table(schema, site)
            with writing(place):
                place.mkdir(parents=True, exist_ok=True)
            _write(place / "cohort.csv", own, cohort_table.FIELDS)
            statistics_report.write_own(place / "cohort.html", site, own, rows)
    return {"cohort": rows, "tables": ["cohort.csv"]}


def _coefficient(
    term: str, estimate: float, error: float, distribution: Any, ratio: str | None
) -> dict[str, Any]:
    """With Wald's interval and test."""
    margin = error * float(distribution.isf(0.025))
    ends = {"": estimate, "_low": estimate - margin, "_high": estimate + margin}
    row = {"term": term, "estimate": estimate, "std_error": error}
    row |= {"ci_low": ends["_low"], "ci_high": ends["_high"]}
    row["p_value"] = 2 * float(distribution.sf(abs(estimate) / error)) if error else None
    if ratio:
        row |= {ratio + end: math.exp(min(x, _LARGEST_EXPONENT)) for end, x in ends.items()}
    return row


def _with_interval(point: Mapping[str, Any]) -> dict[str, Any]:
    """On the scale of log(-log(survival)), so that it stays between 0 and 1."""
    survival, power = point["survival"], 1.0
    if 0 < survival < 1:
        spread = point["std_error"] / (survival * -math.log(survival))
        power = math.exp(float(stats.norm.isf(0.025)) * spread)
    row = {key: point[key] for key in ("group", "time", "at_risk", "survival", "std_error")}
    return row | {"ci_low": survival**power, "ci_high": survival ** (1 / power)}


def _write(path: Path, rows: Rows, fields: Sequence[str]) -> None:
    table = pd.DataFrame(rows, columns=fields)
    counts = {name: "Int64" for name in ("n", "missing") if name in table}
    write_atomically(path, spreadsheet.to_csv(table.astype(counts)).encode())
