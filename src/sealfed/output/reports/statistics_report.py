"""The report's sections for exact studies: the cohort table, the forest plot and survival."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from sealfed.output import statistics_text
from sealfed.output.reports import charts, page
from sealfed.output.reports.charts import BLUE, COLOURS, GREY

Record = Mapping[str, Any]

_MOST_TERMS = 80
_MOST_BANDS = 4
_RISK_COLUMNS = 8


def sections(summary: Record) -> dict[str, Any] | None:
    """What statistics.html shows, or None for a study that is not exact."""
    if "cohort" in summary:
        return {"cohort": statistics_text.cohort(summary["cohort"]), "fit": None}
    if not (fit := summary.get("fit")):
        return None
    curves = {k: [*v] for k, v in groupby(summary.get("survival", ()), lambda row: row["group"])}
    return {
        "cohort": None,
        "fit": fit,
        "effect": statistics_text.effect_name(fit["model"]),
        "facts": list(statistics_text.of_fit(fit)),
        "forest": _forest(summary["coefficients"], fit["model"]),
        "coefficients": statistics_text.coefficients(summary),
        "survival": _survival(curves, fit["time"]) if curves else None,
        "at_risk": _at_risk(curves),
    }


def tiles(summary: Record) -> list[tuple[str, str]]:
    """The counts that lead an exact study's report."""
    if "tables" not in summary:
        return []
    fit = summary.get("fit", {})
    counts = {
        "Sites": summary["sites"],
        "Complete rows": fit.get("rows"),
        "Events": fit.get("events"),
    }
    return [(f"{count:,}", name) for name, count in counts.items() if count]


def write_own(path: Path, site: str, own: Sequence[Record], total: Sequence[Record]) -> None:
    """A site's own column beside that of all sites. It is kept apart from the report."""
    here, everywhere = map(statistics_text.cohort_lines, (own, total))
    rows = [
        {
            "": title,
            "This site": here.get(title, {}).get("all", "0"),
            "All sites": everywhere.get(title, {}).get("all", ""),
        }
        for title in everywhere | here
    ]
    page.write(path, "own_cohort.html", title=f"The cohort at {site}", rows=rows)


def _forest(coefficients: Sequence[Record], model: str) -> Markup | None:
    rows = [row for row in coefficients if row["term"] != "(intercept)"]
    if len(rows) > _MOST_TERMS:
        return None
    is_ratio, places = model in statistics_text.RATIOS, np.arange(len(rows))
    effects = np.array([statistics_text.effect(row, model) for row in rows])
    values, lows, highs = (effects.clip(1e-6, 1e6) if is_ratio else effects).T
    with charts.chart(height=0.9 + 0.27 * len(rows)) as made:
        [panel] = made.panels
        panel.axvline(int(is_ratio), color=GREY, linewidth=1)
        panel.hlines(places, lows, highs, color=BLUE)
        panel.plot(values, places, "s", color=BLUE, markersize=5)
        panel.set_yticks(places, [charts.label(row["term"], 40) for row in rows])
        panel.set(ylim=(len(rows) - 0.4, -0.6))
        panel.set_xlabel(f"{statistics_text.effect_name(model)}, with its 95% interval")
        charts.scale(panel.xaxis, "effect", logarithmic=is_ratio)
        beside = panel.secondary_yaxis("right")
        beside.set_yticks(places, [statistics_text.effect_text(row, model) for row in rows])
        for axis in (panel, beside):
            axis.tick_params(axis="y", length=0)
            axis.spines[["left", "right"]].set_visible(False)
    return made.svg


def _survival(curves: Mapping[str, Sequence[Record]], time: str) -> Markup | None:
    with charts.chart(height=3.8) as made:
        [panel] = made.panels
        for index, (name, points) in enumerate(curves.items()):
            times = [0, *(point["time"] for point in points)]
            estimate, low, high = (
                [1, *(point[key] for point in points)] for key in ("survival", "ci_low", "ci_high")
            )
            colour = COLOURS[index % len(COLOURS)]
            panel.step(times, estimate, where="post", color=colour, label=charts.label(name, 40))
            if len(curves) <= _MOST_BANDS:
                panel.fill_between(times, low, high, step="post", color=colour, alpha=0.14, lw=0)
        panel.set(xlabel=charts.label(time), ylabel="Without the event", ylim=(0, 1.02))
        panel.set_xlim(left=0)
        panel.yaxis.set_major_formatter("{x:.0%}")
        made.legend()
    return made.svg


def _at_risk(curves: Mapping[str, Sequence[Record]]) -> list[dict[str, str]]:
    """The rows that are still followed after a few of the times."""
    longest = max(curves.values(), key=len, default=[])
    starts = [0, *(point["time"] for point in longest)]
    shown = range(0, len(longest), 1 + len(longest) // _RISK_COLUMNS)
    return [
        {"At risk after": name}
        | {f"{starts[i]:g}": f"{points[i]['at_risk']:,}" if points[i:] else "<5" for i in shown}
        for name, points in curves.items()
    ]
