"""Naming rows and columns: in messages, and as people vary their spelling."""

import difflib
import unicodedata
from collections.abc import Collection, Iterable

Place = tuple[str, int]


def at(place: Place) -> str:
    return f"{place[0]}, row {place[1]}"


def loosely(name: object) -> str:
    """Names that differ only in case, spacing or the encoding of accents are the same name."""
    return " ".join(unicodedata.normalize("NFC", str(name)).replace("_", " ").casefold().split())


def listed(names: Collection[object], most: int = 12) -> str:
    shown = [f'"{str(name)[:60]}"' for name in list(names)[:most]]
    return ", ".join(shown) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def suggestion(word: str, known: Iterable[str]) -> str:
    by_lower = {option.lower(): option for option in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f' Did you mean "{by_lower[close[0]]}"?' if close else ""
