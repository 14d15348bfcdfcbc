"""Helpers for error messages, and for matching names that people spell in different ways."""

import difflib
import unicodedata
from collections.abc import Collection, Iterable

Place = tuple[str, int]


def at(place: Place) -> str:
    """A row's source file and number, for a message."""
    return f"{place[0]}, row {place[1]}"


def loosely(name: object) -> str:
    """The form in which names are compared: ignoring case, spacing and how accents are encoded."""
    return " ".join(unicodedata.normalize("NFC", str(name)).replace("_", " ").casefold().split())


def listed(names: Collection[object], most: int = 12) -> str:
    """The names in quotes, with a count in place of any beyond the first `most`."""
    shown = [f'"{str(name)[:60]}"' for name in list(names)[:most]]
    return ", ".join(shown) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def suggestion(word: str, known: Iterable[str]) -> str:
    by_lower = {option.lower(): option for option in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f' Did you mean "{by_lower[close[0]]}"?' if close else ""
