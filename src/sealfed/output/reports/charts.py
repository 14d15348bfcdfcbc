"""Matplotlib figures in the pages' style, as inline SVG.

Matplotlib is imported with the first chart, since workers and many runs draw none.
"""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from sealfed.output import scores

BLUE, ORANGE, GREEN, RED, GREY = "#2563a8", "#d9822b", "#2a9078", "#c2453e", "#8a93a0"
COLOURS = [
    BLUE,
    ORANGE,
    GREEN,
    RED,
    "#7d5ba6",
    "#a67c52",
    "#d669a8",
    "#4fb0d4",
    "#8a9a2b",
    "#333b47",
]

_DRAWING = threading.Lock()  # Matplotlib's style is one for the whole process.
_WIDTH = 10.0
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "sealfed",
    "text.parse_math": False,  # A site may have dollars in its name.
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # Searching for a free place would measure every tick label again.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
    "lines.linewidth": 1.7,
    "lines.markersize": 4,
}


@dataclass
class Chart:
    figure: Any
    panels: Any
    svg: Markup | None = None  # Once its `with` block has ended.

    def legend(self, columns: int = 4) -> None:
        """Draw one legend for all panels, under them."""
        pairs = (zip(*panel.get_legend_handles_labels(), strict=True) for panel in self.panels)
        entries = {label: handle for each in pairs for handle, label in each}
        if entries:
            self.figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns)


@contextmanager
def chart(panels: int = 1, height: float = 3.0) -> Iterator[Chart]:
    import matplotlib
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure

    # Glyphs are drawn by the reader's browser, so those that Matplotlib's font lacks do no harm.
    with _DRAWING, matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure((_WIDTH, height), layout="constrained")
        canvas: Any = FigureCanvasSVG(figure)
        made = Chart(figure, figure.subplots(1, panels, squeeze=False)[0])
        yield made
        text = io.StringIO()
        # savefig would draw the figure twice, the first time only to lay it out.
        canvas.print_svg(text, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    made.svg = Markup("<svg" + text.getvalue().partition("<svg")[2])


def scale(axis: Any, figure: str, logarithmic: bool = False) -> None:
    """Set the ticks that suit a metric."""
    from matplotlib import ticker

    if logarithmic:
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})
        low, high = axis.get_data_interval()
        if low > 0 and high < 100 * low:
            few = (1, 2, 5) if high > 4 * low else range(1, 10)
            axis.set_major_locator(
                ticker.LogLocator(subs=tuple(few)) if high > 2 * low else ticker.AutoLocator()
            )
        axis.set_minor_locator(ticker.NullLocator())
    if scores.metric(figure).form.endswith("%"):
        axis.set_major_formatter(lambda value, _: f"{100 * value:.4g}%")
    elif figure == "bytes":
        axis.set_major_formatter(ticker.EngFormatter("B"))
    elif figure == "round":
        axis.set_major_locator(ticker.MaxNLocator(integer=True))
    else:
        axis.set_major_formatter(lambda value, _: f"{value:.4g}")


def title(figure: str) -> str:
    others = {"bytes": "Bytes, both ways", "seconds.total": "Seconds", "l1_error": "L1 error"}
    return (others | {"epsilon": "ε"}).get(figure) or scores.metric(figure).title


def label(text: str, most: int = 60) -> str:
    """Matplotlib hides a label that starts with an underscore, and XML has no control codes."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    text = text if len(text) <= most else text[: most - 1] + "…"
    return f" {text}" if text.startswith("_") else text
