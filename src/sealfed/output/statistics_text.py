"""A regression's results and a cohort table in words, for the terminal and for the report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Record = Mapping[str, Any]

RATIOS = {"logistic": "odds_ratio", "poisson": "rate_ratio", "cox": "hazard_ratio"}
SUPPRESSED = "*"


def tables(summary: Record) -> Iterator[list[dict[str, str]]]:
    """Those that an exact study has."""
    if summary.get("cohort"):
        yield cohort(summary["cohort"])
    if summary.get("coefficients"):
        yield coefficients(summary)


def title(summary: Record) -> str | None:
    if fit := summary.get("fit"):
        return f"{fit['model'].capitalize()} regression"
    return "A cohort table" if "cohort" in summary else None


def effect_name(model: str) -> str:
    return RATIOS.get(model, "coefficient").replace("_", " ").capitalize()


def effect(row: Record, model: str) -> tuple[float, float, float]:
    """A term's ratio, or in a linear model its coefficient, and the ends of the 95% interval."""
    if ratio := RATIOS.get(model):
        return row[ratio], row[f"{ratio}_low"], row[f"{ratio}_high"]
    return row["estimate"], row["ci_low"], row["ci_high"]


def effect_text(row: Record, model: str) -> str:
    """With enough digits to tell the interval's ends apart."""
    value, low, high = effect(row, model)
    digits = next((n for n in range(3, 9) if high - low >= 10.0 ** (2 - n) * abs(value) / 2), 3)
    return "{} ({} to {})".format(*(_significant(x, digits) for x in (value, low, high)))


def coefficients(summary: Record) -> list[dict[str, str]]:
    model = summary["fit"]["model"]
    return [
        {
            "Term": row["term"],
            f"{effect_name(model)} (95% CI)": effect_text(row, model),
            "p": _p_value(row["p_value"]),
        }
        for row in summary["coefficients"]
    ]


def of_fit(fit: Record) -> Iterator[tuple[str, str]]:
    outcome = f'"{fit["label"]}"' + (f' = "{fit["event"]}"' if fit["event"] is not None else "")
    if fit["time"]:
        yield "Model", f'Cox, for the time in "{fit["time"]}" to {outcome}, stratified by site'
    else:
        effects = ", with an effect for each site" if fit["site_effects"] else ""
        yield "Model", f"{fit['model']}, for {outcome}{effects}"
    events = "" if fit["events"] is None else f", with {fit['events']:,} events"
    yield "Complete rows", f"{fit['rows']:,} at all sites{events}; {fit['left_out']:,} left out"
    if fit["references"]:
        yield "Reference levels", ", ".join(fit["references"])
    if fit["ridge"]:
        yield "Ridge", f"{fit['ridge']:g}, so the intervals and p-values are only approximate"
    figures = {
        "log_likelihood": "log-likelihood {:,.2f}",
        "concordance": "concordance {:.3f}",
        "r2": "R² {:.3f}",
        "residual_sd": "residual deviation {:.4g}",
    }
    shown = [form.format(fit[key]) for key, form in figures.items() if fit.get(key) is not None]
    yield "On the fitted rows", ", ".join(shown)
    if fit["caution"]:
        yield "Caution", fit["caution"]


def cohort(rows: Sequence[Record]) -> list[dict[str, str]]:
    """The table as a paper prints it, with a column for each group."""
    lines = cohort_lines(rows)
    groups = list(dict.fromkeys(row["group"] for row in rows))
    return [
        {"": title} | {f"{group} ": cells.get(group, "") for group in groups}
        for title, cells in lines.items()
    ]


def cohort_lines(rows: Sequence[Record]) -> dict[str, dict[str, str]]:
    """By each line's title, and then by group, the text of a cell."""
    lines: dict[str, dict[str, str]] = {}
    incomplete = {row["column"] for row in rows if row["missing"] != 0}
    last_levels = {row["column"]: row["level"] for row in rows}
    # Only the label has no rows for the groups, and it has no missing values.
    grouped = {row["column"] for row in rows if row["group"] != "all"}
    incomplete &= grouped or incomplete
    for row in rows:
        column, level = row["column"], row["level"]
        if level is None:
            cells = {
                f"{column}, mean (SD)": _filled("{} ({})", row["mean"], row["sd"]),
                f"{column}, median (IQR)": _filled(
                    "{} ({} to {})", row["median"], row["q1"], row["q3"]
                ),
            }
        else:
            share = "" if row["percent"] is None else f" ({row['percent']:.1f}%)"
            cells = {f"{column} = {level}": _count(row["n"]) + share}
        if column in incomplete and level == last_levels[column]:
            cells[f"{column}, missing"] = _count(row["missing"])
        for title, text in cells.items():
            lines.setdefault(title, {})[row["group"]] = text
    return lines


def _significant(value: float, digits: int = 3) -> str:
    is_whole = 10 ** (digits - 1) - 0.05 <= abs(value) < 1e9
    return f"{value:,.0f}" if is_whole else f"{value:#.{digits}g}"


def _count(count: int | None) -> str:
    return SUPPRESSED if count is None else f"{count:,}"


def _filled(form: str, *values: Any) -> str:
    if None in values:
        return SUPPRESSED
    return form.format(*(f"{v:,.0f}" if v % 1 == 0 else _significant(v) for v in values))


def _p_value(p: float | None) -> str:
    return "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"
