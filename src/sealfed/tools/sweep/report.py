"""A sweep's report: the trade-offs, and the cheapest setting that keeps the score."""

import json
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from sealfed.config.protections import PLAINTEXT, PROTECTIONS
from sealfed.output import scores
from sealfed.output.reports import charts, page
from sealfed.output.reports.charts import COLOURS, GREEN, GREY
from sealfed.output.run_folder import REPORT, read_rounds
from sealfed.tools.sweep.comparison import Comparison, Setting, grouped, setting_name

_MOST_LINES = 16  # In one panel.
_MOST_CHARTS = 12  # Of one kind.
_COSTS = ("bytes", "seconds.total", "l1_error")

Captioned = tuple[str, Markup | None]


def write(folder: Path) -> Path:
    sweep = Comparison.read(folder)
    rows = [(setting, row) for setting in sweep.settings for row in setting.rows]
    return page.write(
        folder / REPORT,
        "sweep.html",
        title=sweep.title,
        counts=(len(sweep.settings), len(rows), sum(len(s.done) for s in sweep.settings)),
        metric=charts.title(sweep.metric),
        margin=_margin(sweep),
        cheapest=[_verdict(sweep, *pair) for pair in sweep.cheapest()],
        overview=_overview(sweep),
        trade_offs=[chart for key in _axes(sweep) for chart in _against(sweep, key)],
        curves=list(_curves(sweep, folder)),
        table=sweep.table(),
        failures=[
            {"Setting": sweep.name(setting), "Seed": row["seed"], "Why": row["error"]}
            for setting, row in rows
            if row["status"] == "failed"
        ],
    )


def _margin(sweep: Comparison) -> str:
    metric = scores.metric(sweep.metric)
    if metric.form.endswith("%"):
        return f"{100 * sweep.tolerance:g} point(s)"
    return f"{sweep.tolerance:g}" if metric.rises else f"{100 * sweep.tolerance:g}%"


def _verdict(sweep: Comparison, reference: Setting, best: Setting | None) -> dict[str, str]:
    row = {"Held to": f"{sweep.name(reference)}: {sweep.shown(reference, sweep.metric)}"}
    row["Cheapest"] = sweep.name(best) if best else "none keeps the score"
    for figure in (sweep.metric, "bytes", "seconds.total"):
        row[charts.title(figure)] = sweep.shown(best, figure) if best else ""
    exposed = best and best.mean("clear_values")
    return row | {"Values in clear": f"{exposed:,.0f}" if exposed else "none" if best else ""}


def _overview(sweep: Comparison) -> Markup | None:
    scored = [setting for setting in sweep.settings if setting.each(sweep.metric)]
    if not scored:
        return None
    methods = list(dict.fromkeys(setting.done[0]["method"] for setting in scored))
    markers = dict(zip(PROTECTIONS, cycle("osD^v"))) | {PLAINTEXT: "x"}
    with charts.chart(2, height=3.8) as made:
        for panel, cost in zip(made.panels, _COSTS, strict=False):
            for same in grouped(scored, lambda s: [s.done[0][k] for k in ("method", "protection")]):
                method, protection = same[0].done[0]["method"], same[0].done[0]["protection"]
                panel.errorbar(
                    [setting.mean(cost) for setting in same],
                    [setting.mean(sweep.metric) for setting in same],
                    [setting.spread(sweep.metric) for setting in same],
                    fmt=markers[protection],
                    markersize=6,
                    elinewidth=0.6,
                    color=COLOURS[methods.index(method) % len(COLOURS)],
                    label=charts.label(
                        f"{Path(method).name}, {protection.replace(PLAINTEXT, 'plaintext')}"
                    ),
                )
            panel.set(title=charts.title(sweep.metric), xlabel=charts.title(cost))
            charts.scale(panel.xaxis, cost, logarithmic=True)
            charts.scale(panel.yaxis, sweep.metric)
        made.legend()
    return made.svg


def _axes(sweep: Comparison) -> list[str]:
    """The keys with numbers for values, and the last other one unless the charts go by job."""
    axes = [key for key in sweep.axes if key in sweep.keys]
    numeric = [
        key
        for key in axes
        if all(type(s.values[key]) in (int, float, type(None)) for s in sweep.settings)
    ]
    others = [key for key in axes if key not in numeric and not key.startswith("protection.")]
    by_job = any(key.startswith("protection.") for key in numeric)
    return numeric if by_job else others[-1:] + numeric


def _against(sweep: Comparison, key: str) -> Iterator[Captioned]:
    """A chart for each job if `key` is the protection's, with the other protections as levels."""
    by_job = key.startswith("protection.")
    for group in grouped(sweep.settings, lambda s: s.job if by_job else None)[:_MOST_CHARTS]:
        have = [setting for setting in group if setting.values[key] is not None]
        lines = [line for line in grouped(have, lambda s: sweep.name(s, [key])) if len(line) > 1]
        if not lines:
            continue
        levels = [setting for setting in group if setting.values[key] is None and setting.done]
        common = list(group[0].job) if by_job else []
        figures = (sweep.metric, *_COSTS)
        with charts.chart(len(figures), height=2.7 + 0.2 * (len(lines[:_MOST_LINES]) // 2)) as made:
            for panel, figure in zip(made.panels, figures, strict=True):
                _draw_lines(panel, sweep, key, figure, lines[:_MOST_LINES], common)
                for setting in levels[:4]:
                    colour = GREY if setting.is_plaintext else GREEN
                    name = charts.label(sweep.name(setting, common))
                    if setting.mean(figure) > 0:
                        style = {"color": colour, "linestyle": "--", "label": name}
                        panel.axhline(setting.mean(figure), linewidth=1.2, **style)
                is_wide = figure == "l1_error" and any(s.mean(figure) > 0 for s in group)
                charts.scale(panel.yaxis, figure, logarithmic=is_wide)
            made.legend(2)
        job = setting_name({k: v for k, v in group[0].job.items() if k in sweep.keys})
        yield f"{key}, for {job}" if by_job and job != setting_name({}) else key, made.svg


def _draw_lines(
    panel: Any,
    sweep: Comparison,
    key: str,
    figure: str,
    lines: list[list[Setting]],
    common: Sequence[str],
) -> None:
    values = [
        group[0].values[key]
        for group in grouped((s for line in lines for s in line), lambda s: s.values[key])
    ]
    is_numeric = all(type(value) in (int, float) for value in values)
    for line, colour in zip(lines, cycle(c for c in COLOURS if c != GREEN)):
        places = [s.values[key] if is_numeric else values.index(s.values[key]) for s in line]
        points = sorted(
            zip(
                places,
                (s.mean(figure) for s in line),
                (s.spread(figure) for s in line),
                strict=True,
            )
        )
        style = {"color": colour, "marker": "o", "elinewidth": 0.7, "capsize": 2}
        style["linestyle"] = ":" if line[0].is_plaintext else "-"
        name = charts.label(sweep.name(line[0], [key, *common]))
        panel.errorbar(*zip(*points, strict=True), label=name, **style)
    panel.set(title=charts.title(figure), xlabel=charts.label(key))
    if is_numeric and min(values) > 0 and max(values) > 30 * min(values):
        charts.scale(panel.xaxis, key, logarithmic=True)
    elif not is_numeric:
        names = [charts.label(v if isinstance(v, str) else json.dumps(v), 18) for v in values]
        panel.set_xticks(range(len(values)), names, rotation=25, ha="right")
    elif len(values) <= 8:
        panel.set_xticks(sorted(values))


def _curves(sweep: Comparison, folder: Path) -> Iterator[Captioned]:
    """A failed run has a curve too, up to where it stopped."""
    by_job = any(key.startswith("protection.") and key != "protection.name" for key in sweep.keys)
    first = next((key for key in reversed(sweep.axes) if key in sweep.keys), None)
    few = len(sweep.settings) <= _MOST_LINES
    groups = grouped(sweep.settings, lambda s: s.job if by_job else few or s.values.get(first))
    metric = scores.by_round(sweep.metric)
    for group in groups[:_MOST_CHARTS]:
        curves = [(setting, _curve(setting, folder, metric)) for setting in group[:_MOST_LINES]]
        if not (
            curves := [(setting, curve) for setting, curve in curves if np.isfinite(curve).any()]
        ):
            continue
        common = [k for k in sweep.keys if len({repr(setting.values[k]) for setting in group}) == 1]
        with charts.chart(height=3 + 0.2 * (len(curves) // 3)) as made:
            [panel] = made.panels
            for index, (setting, curve) in enumerate(curves):
                style = {
                    "color": COLOURS[index % len(COLOURS)],
                    "linestyle": "-" if index < len(COLOURS) else "--",
                }
                style |= (
                    {"color": "black", "linestyle": ":"} if setting.is_plaintext and by_job else {}
                )
                name = charts.label(sweep.name(setting, common), 52)
                panel.plot(
                    range(1, len(curve) + 1),
                    curve,
                    marker="o" if len(curve) < 8 else None,
                    label=name,
                    **style,
                )
            panel.set(title=charts.title(metric), xlabel="Round")
            charts.scale(panel.xaxis, "round")
            charts.scale(panel.yaxis, metric)
            made.legend(3)
        yield (
            setting_name({key: group[0].values[key] for key in common}) if common else "",
            made.svg,
        )


def _curve(setting: Setting, folder: Path, metric: str) -> Any:
    """The mean over seeds, for as many rounds as all of them have."""
    runs = [folder / row["folder"] for row in setting.rows]
    seeds = [
        [(line["personal"] or line["global"] or {}).get(metric) for line in read_rounds(run)]
        for run in runs
        if (run / "rounds.jsonl").exists()
    ]
    rounds = min(map(len, seeds), default=0)
    return np.array([values[:rounds] for values in seeds] or [[]], float).mean(0)
