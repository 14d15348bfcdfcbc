"""What the terminal shows of a run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

_READABLE = {
    "ckks": "no weight, example count or score",
    "ckks-classic": "each site's example count, but no weight or score",
    "none": "every update, example count and score",
}


@contextmanager
def progress(rounds: int, console: Console) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    columns = TextColumn("Round"), MofNCompleteColumn(), BarColumn(), TimeElapsedColumn()
    options: dict[str, Any] = {"transient": True, "disable": not console.is_terminal}
    with Progress(*columns, TextColumn("{task.description}"), console=console, **options) as bar:
        task = bar.add_task("", total=rounds)

        def advance(line: Mapping[str, Any]) -> None:
            kinds = [kind for kind in ("global", "personal") if line[kind]]
            scores = [f"{kind} {_score(line[kind], brief=True)}" for kind in kinds]
            bar.update(task, advance=1, description=", ".join(scores))

        yield advance


def closing_table(summary: Mapping[str, Any]) -> Table:
    seconds, plaintext = summary["seconds"], summary["bytes_plaintext"]
    table = Table(show_header=False, box=None, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("Method", f"{summary['method']}, protection {summary['protection']}")
    table.add_row("Federation", f"{summary['sites']} sites, {summary['rounds']} rounds")
    if summary["absences"]:
        table.add_row("Absences", f"{summary['absences']} (rounds.jsonl names the sites)")
    table.add_row("Global model", _score(summary["global"]))
    table.add_row("Personal models", _score(summary["personal"]))
    if summary["unscored"]:
        table.add_row("Not in the scores", ", ".join(summary["unscored"]))
    table.add_row("Values shared", f"{summary['shared_values']:,} a site and round")
    for way in ("up", "down"):
        sent = summary[f"bytes_{way}"]
        ratio = f", {sent / plaintext:.2f}× plaintext's {decimal(plaintext)}" if plaintext else ""
        table.add_row(f"Bytes {way}", decimal(sent) + ratio)
    time = f"{seconds['total']:.1f} s"
    if summary["protection"] != "none":
        share = (seconds["encrypt"] + seconds["aggregate"] + seconds["decrypt"]) / seconds["total"]
        time += f", of which encryption took {share:.0%}"
    table.add_row("Time", time)
    table.add_row("Server could read", _READABLE[summary["protection"]])
    return table


def _score(score: Mapping[str, float | None] | None, brief: bool = False) -> str:
    if score is None:
        return "no score"
    loss = "loss not finite" if score["loss"] is None else f"loss {score['loss']:.4g}"
    if score["accuracy"] is None:
        return loss
    return f"{score['accuracy']:.1%}" if brief else f"accuracy {score['accuracy']:.1%}, {loss}"
