"""A sweep's rows, averaged over seeds and compared with plaintext."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Self

from rich.filesize import decimal

from sealfed.config.protections import PLAINTEXT
from sealfed.output import scores
from sealfed.output.reports import charts
from sealfed.output.run_folder import read_json

RECORD = "sweep.json"


@dataclass(frozen=True)
class Setting:
    values: dict[str, Any]
    rows: list[dict[str, Any]]  # One for each seed.

    @property
    def done(self) -> list[dict[str, Any]]:
        return [row for row in self.rows if row["status"] == "done"]

    @property
    def is_plaintext(self) -> bool:
        return bool(self.values["protection.name"] == PLAINTEXT)

    @property
    def job(self) -> dict[str, Any]:
        """What is trained, whatever protects it."""
        return {k: v for k, v in self.values.items() if not k.startswith("protection.")}

    def each(self, figure: str) -> list[Any]:
        """One value for each seed. A score is of the personal models, or else of the global."""
        found = (
            row["bytes_up"] + row["bytes_down"]
            if figure == "bytes"
            else row.get(figure, row.get(f"personal.{figure}", row.get(f"global.{figure}")))
            for row in self.done
        )
        return [value for value in found if value is not None]

    def mean(self, figure: str) -> float:
        return fmean(self.each(figure) or [math.nan])

    def spread(self, figure: str) -> float:
        return stdev(self.each(figure)) if len(self.each(figure)) > 1 else 0.0


@dataclass(frozen=True)
class Comparison:
    title: str
    axes: list[str]
    tolerance: float
    settings: list[Setting]
    keys: list[str]  # Those that tell the settings apart.

    @classmethod
    def read(cls, folder: Path) -> Self:
        record = read_json(folder / RECORD)
        by_values = grouped(record["rows"], lambda row: [row[key] for key in record["keys"]])
        settings = [Setting({k: rows[0][k] for k in record["keys"]}, rows) for rows in by_values]
        keys = [k for k in record["keys"] if len({repr(s.values[k]) for s in settings}) > 1]
        return cls(record["title"], record["axes"], record["tolerance"], settings, keys)

    @property
    def metric(self) -> str:
        def overall(name: str) -> float | None:
            values = [value for setting in self.settings for value in setting.each(name)]
            return fmean(values) if values else None

        # Runs that an earlier release left in the folder have only the scores of that time.
        name = scores.headline(overall)
        is_in_all = all(len(s.each(name)) == len(s.each("accuracy")) for s in self.settings)
        return name if is_in_all else scores.by_round(name)

    def name(self, setting: Setting, without: Iterable[str] = ()) -> str:
        return setting_name({k: setting.values[k] for k in self.keys if k not in set(without)})

    def plaintext(self, setting: Setting) -> Setting | None:
        twins = (s for s in self.settings if s.is_plaintext and s.job == setting.job and s.done)
        return next(twins, None)

    def keeps_score(self, setting: Setting, reference: Setting) -> bool:
        """A score that runs up to 1 may fall by the tolerance, and an error rise by that share."""
        ours, theirs = setting.mean(self.metric), reference.mean(self.metric)
        if len(setting.each(self.metric)) < len(setting.rows):
            return False
        if scores.metric(self.metric).rises:
            return ours >= theirs - self.tolerance
        return ours <= theirs + self.tolerance * abs(theirs)

    def cheapest(self) -> list[tuple[Setting, Setting | None]]:
        """Pairs of a reference and the encrypted setting of fewest bytes that keeps its score.

        Each job with a choice of protections is held to its plaintext twin. Where only the jobs
        differ, all are held to the best.
        """
        scored = [setting for setting in self.settings if setting.each(self.metric)]
        encrypted = [setting for setting in self.settings if not setting.is_plaintext]
        contests = [
            (twin, rivals)
            for rivals in grouped(encrypted, lambda setting: setting.job)
            if len(rivals) > 1 and (twin := self.plaintext(rivals[0]))
        ]
        if not contests and scored and encrypted:
            best = max if scores.metric(self.metric).rises else min
            contests = [(best(scored, key=lambda setting: setting.mean(self.metric)), encrypted)]
        return [
            (
                reference,
                min(
                    (rival for rival in rivals if self.keeps_score(rival, reference)),
                    key=lambda rival: rival.mean("bytes"),
                    default=None,
                ),
            )
            for reference, rivals in contests
        ]

    def table(self, brief: bool = False) -> list[dict[str, str]]:
        others = () if brief else ("accuracy", "rouge_l", "auc", "mmlu", "epsilon")
        own = [name for s in self.settings for names in s.each("own_metrics") for name in names]
        wanted = dict.fromkeys([*own, self.metric, *others])
        names = [name for name in wanted if any(s.each(name) for s in self.settings)]
        rows = []
        for setting in (each for job in grouped(self.settings, lambda s: s.job) for each in job):
            row = {"Setting": self.name(setting)}
            if any(each.rows[0]["case"] for each in self.settings):
                row["Case"] = setting.rows[0]["case"]
            row["Runs"] = f"{len(setting.done)}/{len(setting.rows)}"
            row |= {charts.title(name): self.shown(setting, name) for name in names}
            if any(self.guessing(each) for each in self.settings):
                row["Guessing"] = self.guessing(setting)
            row |= {
                "Bytes": self.shown(setting, "bytes"),
                "Time": self.shown(setting, "seconds.total"),
            }
            if not brief:
                row["L1 error"] = self.shown(setting, "l1_error")
                row["Values in clear"] = self.shown(setting, "clear_values")
            rows.append(row)
        return rows

    def guessing(self, setting: Setting) -> str:
        """What a constant answer gets on the leading score, and whether the setting beats that."""
        guess, ours = scores.guessing(setting.mean, self.metric), setting.mean(self.metric)
        if guess is None or math.isnan(guess + ours):
            return ""
        verdict = "" if scores.beats(self.metric, ours, guess) else ": the model is no better"
        return scores.number(self.metric, guess) + verdict

    def shown(self, setting: Setting, figure: str) -> str:
        mean, spread = setting.mean(figure), setting.spread(figure)
        if math.isnan(mean):
            return ""
        if figure in ("bytes", "seconds.total"):
            twin = None if setting.is_plaintext else self.plaintext(setting)
            times = f" ({mean / twin.mean(figure):.1f}×)" if twin else ""
            return (decimal(round(mean)) if figure == "bytes" else f"{mean:.1f} s") + times
        if figure in ("l1_error", "clear_values"):
            return f"{mean:.1e}" if figure == "l1_error" else f"{mean:,.0f}"
        form = scores.metric(figure).form
        spread_form = ".1%" if form == ".1%" else ".2g"
        if len(setting.each(figure)) == 1:
            return f"{mean:{form}}"
        return f"{mean:{form}} ± {spread:{spread_form}}".removesuffix("%")


def setting_name(values: Mapping[str, Any]) -> str:
    words = []
    for key, value in values.items():
        last = key.rpartition(".")[2]
        if key == "protection.name" and value == PLAINTEXT:
            words.append("plaintext")
        elif key == "protection.as_published":
            if value:
                words.append("as published")
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value)
            words.append(text if last == "name" else f"{last} {text}")
    return ", ".join(words) or "as configured"


def grouped(items: Iterable[Any], key: Callable[[Any], Any]) -> list[list[Any]]:
    """In the order in which they first appear. Keys need not be hashable."""
    groups: dict[str, list[Any]] = {}
    for item in items:
        groups.setdefault(repr(key(item)), []).append(item)
    return list(groups.values())
