"""A run's summary in words, for the terminal and for its report."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from rich.filesize import decimal

from sealfed.base.wording import listed
from sealfed.config.protections import described
from sealfed.output import scores, statistics_text, validation_text

Rows = Iterator[tuple[str, str]]


def of_run(summary: Mapping[str, Any]) -> Rows:
    """A server's summary, like one from an earlier release, has only some of these."""
    method = f"{summary['method']}, " if summary["method"] else ""
    yield "Method", f"{method}protection {summary['protection']}"
    rounds = "1 round" if summary["rounds"] == 1 else f"{summary['rounds']} rounds"
    yield "Federation", f"{summary['sites']} sites, {rounds}"
    if summary.get("smallest_sum"):
        yield "Smallest sum", f"{summary['smallest_sum']} sites"
    if summary.get("warning"):
        yield "Warning", summary["warning"]
    if summary.get("data"):
        yield from of_data(summary["data"], where=", this site" if summary.get("own") else "")
    if summary.get("fit"):
        yield from statistics_text.of_fit(summary["fit"])
    if summary.get("absences"):
        yield "Absences", f"{summary['absences']} (rounds.jsonl has them by round)"
    if summary.get("redos"):
        yield "Rounds redone", f"{summary['redos']}, after a member dropped out"
    if summary.get("changing_members"):
        yield "Changing members", summary["changing_members"]
    if summary.get("base"):
        yield "Untuned model", scores.line(summary["base"])
    if summary["method"] and (summary["global"] or "tables" not in summary):
        yield from validation_text.of_scores(summary)
        if summary.get("unscored"):
            yield "Not in the scores", ", ".join(summary["unscored"])
        if "tables" not in summary:
            yield "Values shared", f"{summary['shared_values']:,} a site and round"
    plaintext = summary.get("bytes_plaintext")
    for way in ("up", "down"):
        sent = summary[f"bytes_{way}"]
        times = f", {sent / plaintext:.2f}× plaintext's {decimal(plaintext)}" if plaintext else ""
        yield f"Bytes {way}", decimal(sent) + times
    time = f"{summary['seconds']['total']:.1f} s"
    if is_encrypted(summary):
        time += f", of which encryption took {encryption_share(summary['seconds']):.0%}"
    yield "Time", time
    if "l1_error" in summary:
        yield "Error", f"{summary['l1_error']:.2g} a value, against the exact mean"
    if spent := summary.get("privacy"):
        yield (
            "Privacy",
            f"ε = {spent['epsilon']:,.2f} at δ = {spent['delta']:g}, for {spent['covers']}",
        )
    figures = summary.get("figures", {})
    if "actual_ratio" in figures and is_encrypted(summary):
        actual, nominal = figures["actual_ratio"], figures["nominal_ratio"]
        yield "Encrypted", f"{actual:.2%} of each update (nominal ratio {nominal:.2%})"
    yield "Server could read", readable(summary)


def encryption_share(seconds: Mapping[str, float]) -> float:
    return (seconds["encrypt"] + seconds["aggregate"] + seconds["decrypt"]) / seconds["total"]


def is_encrypted(summary: Mapping[str, Any]) -> bool:
    return described(summary["protection"]).encrypts


def is_selective(summary: Mapping[str, Any]) -> bool:
    return is_encrypted(summary) and bool(summary["clear_values"] or summary.get("selective"))


def readable(summary: Mapping[str, Any]) -> str:
    if not is_selective(summary):
        return described(summary["protection"]).leaks
    ratio = summary.get("figures", {}).get("actual_ratio")
    share = "most" if ratio is None else f"{1 - ratio:.2%}"
    return (
        f"{share} of each site's update, and its example count. That can give away training "
        'data: "lora" and "fedavg" encrypt everything'
    )


def of_data(data: Mapping[str, Any], most_columns: int = 8, where: str = "") -> Rows:
    validation = f"{data['validation']:,} to validate, " if data.get("validation") else ""
    sizes = f"{data['train']:,} to train on, {validation}{data['test']:,} to test"
    uses_all = data.get("is_exact") and not data["test"]
    yield f"Examples{where}", f"{data['train']:,}" if uses_all else sizes
    for reason, count in data["left_out"].items():
        yield "Rows left out", f"{count:,}: {reason}"
    if data["label"] and not data.get("is_exact"):
        task = f"{data['classes']} classes" if data["classes"] else "a quantity"
        yield "To predict", f'"{data["label"]}", as {task}'
    for title, columns in (("Inputs", data["used"]), ("Not used", data["unused"])):
        alike = defaultdict(list)
        for name, how in columns.items():
            alike["categories" if re.match(r"\d+ categories", how) else how].append(name)
        for how, names in alike.items():
            yield title, f"{listed(names, most_columns)}: {how}"
    if caution := validation_text.giveaways(data):
        yield "Caution", caution
    if "disclosed" in data:
        yield from of_disclosed(data["disclosed"])


def of_disclosed(disclosed: Mapping[str, list[str]]) -> Rows:
    """Every value, so that an operator can read them all before any is sent."""
    title = "Values that leave a site"
    for column, values in disclosed.items():
        if values:
            yield title, f"{column!r}: {', '.join(map(repr, values))}"
    if not any(disclosed.values()):
        yield title, "no label or category"
