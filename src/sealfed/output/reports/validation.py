"""The parts of a run's report that say how good its models are, and what each site gains."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

from sealfed.output import scores, validation_text
from sealfed.output.reports import charts
from sealfed.output.reports.charts import BLUE, GREY, ORANGE
from sealfed.output.validation_text import AT_A_SITE, FEDERATED

Record = Mapping[str, Any]

COLOURS = {"alone": GREY, "global": BLUE, "personal": ORANGE}
_MARKERS = {"alone": "s", "global": "o", "personal": "D"}
_MOST_NAMED, _MOST_COUNTS_SHOWN = 30, 10


def tiles(summary: Record, name: str) -> list[tuple[str, str]]:
    """The leading score of each model, and of guessing."""
    found, title = [], scores.metric(name).title
    for kind in FEDERATED:
        if (own := summary[kind] or {}).get(name) is not None:
            ends = f"\n({ends})" if (ends := scores.interval(own, name)) else ""
            found.append((scores.number(name, own[name]), f"{title}, {kind}{ends}"))
    guess = scores.guessing((summary["global"] or summary["personal"] or {}).get, name)
    if found and guess is not None:
        found.append((scores.number(name, guess), f"{title} by {scores.guess_name(name)}"))
    return found


def content(summary: Record, sites: Mapping[str, Record], name: str) -> dict[str, Any]:
    """What validation.html and sites.html show. `name` is the leading score."""
    curves, folds = summary.get("curves") or {}, summary.get("cross_validation")
    final = summary["global"] or summary["personal"] or {}
    kinds = [kind for kind in FEDERATED if kind in curves]
    classes = range(len(curves[kinds[0]]["confusion"]) if kinds else 0)
    labels = [str(label) for label in curves.get("labels") or classes]
    # Every training row is in a fold, so the folds' intervals are the narrower.
    by_site = {site: own.get("cross_validation") or own for site, own in sites.items()}
    left_out = {s: {"global": own} for s, own in (summary.get("leave_one_site_out") or {}).items()}
    names = list(dict.fromkeys([name, scores.by_round(name)]))
    giveaways = validation_text.giveaways(summary.get("data") or {})
    return {
        "cautions": [*validation_text.cautions(summary), *filter(None, [giveaways])],
        "source": validation_text.source(summary),
        "table": _score_table(summary),
        "has_intervals": "rows" in final,
        "chart": _curves({kind: curves[kind] for kind in kinds}, labels),
        "labels": labels,
        "folds": folds and folds["folds"],
        "fold_table": _score_table(folds) if folds and not summary.get("scored_by") else [],
        "best_round": summary.get("best_round"),
        "gains": validation_text.gains(by_site, name),
        "site_chart": _site_chart(by_site, names),
        "site_table": _site_table(by_site, names),
        "kept": [
            {"Site": site, "Keeps": AT_A_SITE[own["kept"]]}
            for site, own in sites.items()
            if own.get("kept")
        ],
        "left_out_chart": _site_chart(left_out, names),
        "left_out_table": _left_out_table(summary.get("leave_one_site_out") or {}, names),
    }


def _score_table(models: Record) -> list[dict[str, str]]:
    found = {title: models[kind] for kind, title in FEDERATED.items() if models.get(kind)}
    if not any(own.keys() & {"rows", "concordance"} for own in found.values()):
        return []
    first = next(iter(found.values()))
    rows = [
        {"Score": scores.metric(name).title}
        | {title: scores.with_interval(own, name) for title, own in found.items()}
        | {"Guessing": scores.number(name, scores.guessing(first.get, name))}
        for name in dict.fromkeys([*first.get("own_metrics", ()), *scores.METRICS])
        if any(own.get(name) is not None for own in found.values())
    ]
    counts = {title: _rows(own) for title, own in found.items()}
    return [*rows, {"Score": "Rows"} | counts | {"Guessing": ""}] if "rows" in first else rows


def _left_out_table(
    sites: Mapping[str, Record | None], names: Sequence[str]
) -> list[dict[str, str]]:
    shown = [
        name for name in (*names, "brier") if any(name in (own or ()) for own in sites.values())
    ]
    return [
        {"Site": site, "Rows": _rows(own) if own else "no model could be trained"}
        | {scores.metric(name).title: scores.with_interval(own, name) for name in shown}
        for site, own in sites.items()
    ]


def _rows(found: Record | None) -> str:
    return f"{found['rows']:,}" if found and "rows" in found else ""


def _curves(models: Mapping[str, Record], labels: Sequence[str]) -> Markup | None:
    if not models:
        return None
    with charts.chart(3, height=3.5) as made:
        roc, calibration, confusion = made.panels
        for kind, found in models.items():
            if found["roc"]:
                roc.plot(*np.transpose(found["roc"]), color=COLOURS[kind], label=kind)
            groups = found["calibration"]
            risks = [group["predicted"] for group in groups]
            style = {"fmt": f"{_MARKERS[kind]}-", "color": COLOURS[kind], "linewidth": 1.2}
            calibration.errorbar(risks, *_with_errors(groups, "observed"), elinewidth=0.6, **style)
        # A rare outcome's risks would otherwise all lie in a corner.
        groups = [group for found in models.values() for group in found["calibration"]]
        reach = max((max(g["predicted"], g["observed_ci"][1]) for g in groups), default=1)
        for panel, top in ((roc, 1), (calibration, reach)):
            panel.plot([0, top], [0, top], ":", color=GREY, linewidth=1)
            panel.set(xlim=(-0.02 * top, 1.02 * top), ylim=(-0.02 * top, 1.02 * top))
        roc.set(title="ROC curve", xlabel="1 - specificity", ylabel="Sensitivity")
        calibration.set(title="Calibration", xlabel="Predicted risk", ylabel="Observed share")
        kind, found = next(iter(models.items()))
        _draw_confusion(confusion, np.array(found["confusion"]), labels)
        confusion.set_title(f"Confusion matrix, {kind}")
        made.legend()
    return made.svg


def _draw_confusion(panel: Any, counts: Any, labels: Sequence[str]) -> None:
    shares, size = counts / counts.sum(1, keepdims=True).clip(min=1), len(counts)
    edges = np.arange(size + 1) - 0.5
    panel.pcolormesh(edges, edges, shares, cmap="Blues", vmin=0, vmax=1)
    panel.set(xlabel="Predicted", ylabel="True", ylim=(size - 0.5, -0.5))
    panel.grid(False)
    names, font = [charts.label(label, 14) for label in labels], min(9, 150 / size)
    slant = {"rotation": 60, "ha": "right"} if sum(map(len, names)) > 28 else {}
    panel.set_xticks(range(size), names, fontsize=font, **slant)
    panel.set_yticks(range(size), names, fontsize=font)
    if size <= _MOST_COUNTS_SHOWN:
        for (row, column), count in np.ndenumerate(counts):
            style = {"color": "white" if shares[row, column] > 0.6 else "black", "va": "center"}
            panel.text(column, row, f"{count:,}", ha="center", size=min(11, 65 / size), **style)


def _with_errors(records: Sequence[Record | None], name: str) -> tuple[Any, Any]:
    """The values of one score, and the distances to the ends of their intervals."""
    found = [record or {} for record in records]
    values = np.array([each.get(name) for each in found], float)
    ends = np.array([each.get(f"{name}_ci") or [None, None] for each in found], float)
    return values, np.abs(ends.reshape(-1, 2).T - values)


def _site_chart(sites: Mapping[str, Record], names: Sequence[str]) -> Markup | None:
    found = {
        (kind, name): _with_errors([own.get(kind) for own in sites.values()], name)
        for kind in AT_A_SITE
        for name in names
    }
    kinds = list(
        dict.fromkeys(k for (k, _), (values, _) in found.items() if np.isfinite(values).any())
    )
    if not kinds:
        return None
    are_named, places = len(sites) <= _MOST_NAMED, np.arange(len(sites))
    order = places if are_named else np.argsort(found[kinds[-1], names[0]][0])
    height = 1.3 + len(sites) * (0.16 + 0.1 * len(kinds)) if are_named else 4.5
    with charts.chart(len(names), height) as made:
        for panel, name in zip(made.panels, names, strict=True):
            for index, kind in enumerate(kinds):
                values, errors = found[kind, name]
                panel.errorbar(
                    values[order],
                    places + (index - (len(kinds) - 1) / 2) * 0.24,
                    xerr=errors[:, order] if are_named else None,
                    fmt=_MARKERS[kind],
                    color=COLOURS[kind],
                    markersize=5 if are_named else 2.5,
                    elinewidth=1,
                    label=kind,
                )
            panel.set(title=charts.title(name), ylim=(len(sites) - 0.5, -0.5), yticks=[])
            panel.grid(axis="y", visible=False)
            charts.scale(panel.xaxis, name)
        if are_named:
            made.panels[0].set_yticks(places, [charts.label(site, 24) for site in sites])
        else:
            made.panels[0].set_ylabel("Sites, in the order of their scores")
        if len(kinds) > 1:
            made.legend()
    return made.svg


def _site_table(sites: Mapping[str, Record], names: Sequence[str]) -> list[dict[str, str]]:
    kinds = [kind for kind in AT_A_SITE if any(own.get(kind) for own in sites.values())]
    return [
        {"Site": site, "Rows": _rows(own.get(kinds[-1])), "Score": scores.metric(name).title}
        | {AT_A_SITE[kind]: scores.with_interval(own.get(kind), name) for kind in kinds}
        for name in (names if kinds else ())
        for site, own in sites.items()
    ]
