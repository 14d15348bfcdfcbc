"""All terminal output passes through here, so that control codes in user data are escaped."""

import logging
import os
import re
import sys
import traceback
from typing import Any

import typer
from rich.console import Console
from rich.text import Text

# Control codes but tab and newline, marks that reorder text, and bytes that were never decoded.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    r"""Escape each character that a terminal would interpret, as in \x1b."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


class _PlainConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(visible(text), **options)


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return visible(super().format(record))


def console(stderr: bool = False) -> Console:
    return _PlainConsole(stderr=stderr, markup=False, emoji=False)


def echo(text: str, stderr: bool = False) -> None:
    typer.echo(visible(text), err=stderr)


def show_log(timed: bool = False) -> Console:
    """Send the log to standard error. Returns that console, for a progress bar to share."""
    from rich.logging import RichHandler

    notes = console(stderr=True)
    handler: logging.Handler = logging.StreamHandler()
    form = "%(asctime)s %(message)s" if timed else "%(message)s"
    if notes.is_terminal:
        handler, form = RichHandler(console=notes, show_time=timed, show_path=False), "%(message)s"
    handler.setFormatter(_PlainFormatter(form))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("sealfed").setLevel(logging.INFO)
    return notes


def show_traceback(kind: object, error: BaseException, trace: object) -> None:
    """For sys.excepthook: an unexpected error can quote a user's text too."""
    echo("".join(traceback.format_exception(error)).rstrip(), stderr=True)


def write_data(text: str) -> None:
    """Write all of the text to standard output in UTF-8, or raise an OSError."""
    # Redirected output is unchanged except for ESC, since a pipe often ends at a terminal too.
    text = visible(text) if sys.stdout.isatty() else text.replace("\x1b", visible("\x1b"))
    rest = memoryview(text.encode(errors="backslashreplace"))
    try:
        # An unbuffered stream takes what fits, and raises only at the next write.
        while rest:
            rest = rest[sys.stdout.buffer.write(rest) :]
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python would try to flush the rest as it exits, and complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise OSError(error.errno, error.strerror, "Standard output") from None
