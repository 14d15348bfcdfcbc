"""The progress bar and the tables that commands print."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from sealfed.output import scores, statistics_text, summary_text


@contextmanager
def progress(rounds: int, console: Console) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Show a progress bar. Yields the callback to call with each round's record."""
    columns = TextColumn("Round"), MofNCompleteColumn(), BarColumn(), TimeElapsedColumn()
    options: dict[str, Any] = {"transient": True, "disable": not console.is_terminal}
    with Progress(
        *columns, TextColumn("{task.description}", markup=False), console=console, **options
    ) as bar:
        task = bar.add_task("", total=rounds)

        def advance(line: Mapping[str, Any]) -> None:
            bar.update(task, completed=line["round"], description=brief_scores(line))

        yield advance


def brief_scores(line: Mapping[str, Any]) -> str:
    kinds = [kind for kind in ("global", "personal") if line[kind]]
    return ", ".join(f"{kind} {scores.line(line[kind], brief=True)}" for kind in kinds)


def of_run(summary: Mapping[str, Any]) -> list[Table | str]:
    """A run's summary, and then any table of an exact study."""
    tables = [part for rows in statistics_text.tables(summary) for part in ("", grid(rows))]
    return [listing(summary_text.of_run(summary)), *tables]


def listing(rows: Iterable[tuple[str, str]]) -> Table:
    """Two columns of names and values, with no header."""
    table = Table(show_header=False, box=None, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def grid(rows: Sequence[Mapping[str, str]]) -> Table:
    """A table whose header is the rows' keys."""
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(rows[0]):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row.values())
    return table
