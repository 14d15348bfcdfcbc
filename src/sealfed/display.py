"""What the terminal shows of a run."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from sealfed.data.places import listed

_READABLE = {
    "ckks": "no weight, example count or score",
    "ckks-classic": "each site's example count, but no weight or score",
    "none": "every update, example count and score",
}
_SCORES = {
    "accuracy": "accuracy {:.1%}",
    "balanced_accuracy": "balanced {:.1%}",
    "auc": "AUC {:.3f}",
    "rmse": "RMSE {:.4g}",
    "mae": "MAE {:.4g}",
    "r2": "R² {:.3f}",
    "matthews": "Matthews {:.3f}",
    "perplexity": "perplexity {:.4g}",
    "rouge_l": "ROUGE-L {:.3f}",
    "mmlu": "MMLU {:.1%}",
    "loss": "loss {:.4g}",
}


@contextmanager
def progress(rounds: int, console: Console) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    columns = TextColumn("Round"), MofNCompleteColumn(), BarColumn(), TimeElapsedColumn()
    options: dict[str, Any] = {"transient": True, "disable": not console.is_terminal}
    with Progress(*columns, TextColumn("{task.description}"), console=console, **options) as bar:
        task = bar.add_task("", total=rounds)

        def advance(line: Mapping[str, Any]) -> None:
            bar.update(task, completed=line["round"], description=brief_scores(line))

        yield advance


def brief_scores(line: Mapping[str, Any]) -> str:
    kinds = [kind for kind in ("global", "personal") if line[kind]]
    return ", ".join(f"{kind} {_score(line[kind], brief=True)}" for kind in kinds)


def data_table(data: Mapping[str, Any]) -> Table:
    table = _table()
    for row in _account(data):
        table.add_row(*row)
    return table


def closing_table(summary: Mapping[str, Any]) -> Table:
    seconds, plaintext = summary["seconds"], summary["bytes_plaintext"]
    table = _table()
    table.add_row("Method", f"{summary['method']}, protection {summary['protection']}")
    table.add_row("Federation", f"{summary['sites']} sites, {summary['rounds']} rounds")
    for title, text in _account(summary["data"]):
        table.add_row(title, text)
    if summary["absences"]:
        table.add_row("Absences", f"{summary['absences']} (rounds.jsonl names the sites)")
    if summary["base"]:
        table.add_row("Untuned model", _score(summary["base"]))
    table.add_row("Global model", _score(summary["global"]))
    table.add_row("Personal models", _score(summary["personal"]))
    if summary["unscored"]:
        table.add_row("Not in the scores", ", ".join(summary["unscored"]))
    table.add_row("Values shared", f"{summary['shared_values']:,} a site and round")
    for way in ("up", "down"):
        sent = summary[f"bytes_{way}"]
        times = f", {sent / plaintext:.2f}× plaintext's {decimal(plaintext)}" if plaintext else ""
        table.add_row(f"Bytes {way}", decimal(sent) + times)
    time = f"{seconds['total']:.1f} s"
    if encrypted := summary["protection"] != "none":
        share = (seconds["encrypt"] + seconds["aggregate"] + seconds["decrypt"]) / seconds["total"]
        time += f", of which encryption took {share:.0%}"
    table.add_row("Time", time)
    readable = _READABLE[summary["protection"]]
    if (ratio := summary["figures"].get("actual_ratio")) is not None and encrypted:
        nominal = summary["figures"]["nominal_ratio"]
        table.add_row("Encrypted", f"{ratio:.2%} of each adapter (nominal ratio {nominal:.2%})")
        readable = (
            f"{1 - ratio:.2%} of each site's adapter, and its example count. "
            'That can give away training text: "lora" encrypts everything'
        )
    table.add_row("Server could read", readable)
    return table


def _table() -> Table:
    table = Table(show_header=False, box=None, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    return table


def _account(data: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Examples", f"{data['train']:,} to train on, {data['test']:,} to test"
    for reason, count in data["left_out"].items():
        yield "Rows left out", f"{count:,}: {reason}"
    if data["label"]:
        task = f"{data['classes']} classes" if data["classes"] else "a quantity"
        yield "To predict", f'"{data["label"]}", as {task}'
    for title, columns in (("Inputs", data["used"]), ("Not used", data["unused"])):
        alike = defaultdict(list)
        for name, how in columns.items():
            alike["categories" if re.match(r"\d+ categories", how) else how].append(name)
        for how, names in alike.items():
            yield title, f"{listed(names, 8)}: {how}"


def _score(score: Mapping[str, float | None] | None, brief: bool = False) -> str:
    if score is None:
        return "no score"
    shown = [form.format(score[key]) for key, form in _SCORES.items() if score.get(key) is not None]
    if score.get("loss", 0) is None:
        shown.append("loss not finite")
    return shown[0] if brief else ", ".join(shown)
