"""A run's report, made from the files in its folder."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup
from rich.filesize import decimal

from sealfed.output import scores, statistics_text, summary_text
from sealfed.output.reports import charts, page, statistics_report, validation
from sealfed.output.reports.charts import GREEN, GREY, ORANGE, RED
from sealfed.output.run_folder import CARD, REPORT, read_json, read_rounds

Record = Mapping[str, Any]

_MODELS = {kind: validation.COLOURS[kind] for kind in ("global", "personal")}


def write(folder: Path) -> Path:
    summary, rounds = read_json(folder / "summary.json"), read_rounds(folder)
    cards = map(read_json, sorted(folder.glob(f"sites/*/{CARD}")))
    sites = {card["site"]: card["scores"] for card in cards if card.get("scores")}
    final = summary["personal"] or summary["global"] or {}
    metric = scores.headline(final.get)
    name = statistics_text.title(summary) or summary["method"] or "The server"
    return page.write(
        folder / REPORT,
        "run.html",
        title=f"{name} under {summary['protection']}",
        tiles=_tiles(summary, metric),
        facts=[row for row in summary_text.of_run(summary) if row[0] != "Caution"],
        curves=_curves(rounds, scores.by_round(metric), final),
        validation=validation.content(summary, sites, metric),
        costs=_costs(summary),
        statistics=statistics_report.sections(summary),
        readable=summary_text.readable(summary),
        exposed=not summary_text.is_encrypted(summary) or summary_text.is_selective(summary),
        warning=summary.get("warning"),
        attendance=_attendance(rounds),
        traffic=[
            {"Direction": name}
            | {k.title(): decimal(n) for k, n in summary[f"bytes_{way}_split"].items()}
            for way, name in (("up", "To the server"), ("down", "To the sites"))
        ],
        selective=_selective(summary.get("figures", {})),
        privacy=summary.get("privacy"),
        config=(folder / "config.toml").read_text(encoding="utf-8"),
    )


def _tiles(summary: Record, metric: str) -> list[tuple[str, str]]:
    tiles = statistics_report.tiles(summary) + validation.tiles(summary, metric)
    if plaintext := summary.get("bytes_plaintext"):
        tiles.append((f"{summary['bytes_up'] / plaintext:.2f}×", "Plaintext's bytes, up"))
    if summary_text.is_encrypted(summary):
        tiles.append(
            (f"{summary_text.encryption_share(summary['seconds']):.0%}", "Time in encryption")
        )
    if summary["shared_values"]:
        share = summary["clear_values"] / summary["shared_values"]
        tiles.append((f"{share:.1%}" if 0 < share < 1 else f"{share:.0%}", "Values sent in clear"))
    return tiles


def _attendance(rounds: Sequence[Record]) -> list[dict[str, str]]:
    return [
        {
            "Round": str(line["round"]),
            "Sites in each sum": ", ".join(map(str, line["sum_sizes"])),
            "Absent": ", ".join(line["absent"]) or str(line["absences"]),
        }
        for line in rounds
        if "sum_sizes" in line
    ]


def _curves(rounds: Sequence[Record], metric: str, final: Record) -> Markup | None:
    kinds = [kind for kind in _MODELS if any(line.get(kind) for line in rounds)]
    if not kinds:
        return None
    names = list(dict.fromkeys([*final.get("own_metrics", [])[:2], metric, "loss"]))
    with charts.chart(len(names)) as made:
        for panel, name in zip(made.panels, names, strict=True):
            for kind in kinds:
                values = np.array([(line.get(kind) or {}).get(name) for line in rounds], float)
                style = {"color": _MODELS[kind], "marker": "o" if len(rounds) <= 30 else None}
                panel.plot([line["round"] for line in rounds], values, label=kind, **style)
            if (guess := scores.guessing(final.get, name)) is not None:
                panel.axhline(guess, color=GREY, linestyle=":", label=scores.guess_name(name))
            panel.set(title=f"{charts.title(name)} on the test rows", xlabel="Round")
            charts.scale(panel.xaxis, "round")
            charts.scale(panel.yaxis, name)
        made.legend()
    return made.svg


def _costs(summary: Record) -> Markup | None:
    seconds = dict(summary["seconds"])
    seconds["other"] = max(0.0, 2 * seconds.pop("total") - sum(summary["seconds"].values()))
    encrypting = ("encrypt", "aggregate", "decrypt") if summary_text.is_encrypted(summary) else ()
    with charts.chart(2, height=2.7) as made:
        left, right = made.panels
        for row, way in enumerate(("up", "down")):
            start = 0
            for (kind, size), colour in zip(
                summary[f"bytes_{way}_split"].items(), (GREEN, RED, ORANGE), strict=True
            ):
                left.barh(row, size, 0.6, start, color=colour, label=kind)
                start += size
        names = ["Up", "Down"]
        if summary.get("bytes_plaintext"):
            left.barh(2, summary["bytes_plaintext"], 0.6, color=GREY)
            names.append("Plain float32,\neach way")
        left.set_yticks(range(len(names)), names)
        left.set_title("Bytes")
        charts.scale(left.xaxis, "bytes")
        phases = {phase: time for phase, time in seconds.items() if time}
        colours = [GREEN if phase in encrypting else GREY for phase in phases]
        bars = right.barh(list(phases), list(phases.values()), 0.7, color=colours)
        right.bar_label(bars, fmt="{:.3g}", padding=3)
        right.set_title("Seconds, with encryption's in green" if encrypting else "Seconds")
        for panel in made.panels:
            panel.invert_yaxis()
            panel.grid(axis="y", visible=False)
        made.legend()
    return made.svg


def _selective(figures: Record) -> Markup | None:
    if "hidden_columns" not in figures:
        return None
    with charts.chart(1 + ("cka" in figures), height=3.6) as made:
        if "cka" in figures:
            panel = made.panels[0]
            image = panel.pcolormesh(
                figures["cka"], vmin=0, vmax=1, cmap="viridis", rasterized=True
            )
            panel.set(title="CKA between blocks, at one site", xlabel="Block", aspect="equal")
            panel.invert_yaxis()
            made.figure.colorbar(image, ax=panel)
        has_quotas = "quotas" in figures
        counts = figures["quotas"] if has_quotas else list(figures["hidden_columns"].values())
        panel = made.panels[-1]
        panel.bar(range(len(counts)), counts, color=GREEN)
        panel.set(title="Quota of hidden columns", xlabel="Block" if has_quotas else "Matrix")
        panel.set_ylim(0, math.ceil(1.1 * max(*counts, 1)))
        charts.scale(panel.xaxis, "round")
        charts.scale(panel.yaxis, "round")
    return made.svg
