"""A run's summary as HTML, for a notebook."""

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from sealfed.output import statistics_text, summary_text


def of_run(summary: Mapping[str, Any]) -> str:
    """The tables that the command prints at the end of a run."""
    rows = summary_text.of_run(summary)
    tables = [[_cells("th", [name]) + _cells("td", [value]) for name, value in rows]]
    for grid in statistics_text.tables(summary):
        tables.append([_cells("th", grid[0]), *(_cells("td", row.values()) for row in grid)])
    body = "".join(f"<table><tr>{'</tr><tr>'.join(table)}</tr></table>" for table in tables)
    # Without these classes, Jupyter would typeset whatever lies between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _cells(tag: str, texts: Iterable[str]) -> str:
    return "".join(f'<{tag} style="text-align: left">{escape(text)}</{tag}>' for text in texts)
