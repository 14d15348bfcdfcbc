"""Naming rows and columns: in messages, and as people vary their spelling."""

import unicodedata
from collections.abc import Collection

Place = tuple[str, int]


def at(place: Place) -> str:
    return f"{place[0]}, row {place[1]}"


def loosely(name: object) -> str:
    """Names that differ only in case, spacing or the encoding of accents are the same name."""
    return " ".join(unicodedata.normalize("NFC", str(name)).replace("_", " ").casefold().split())


def listed(names: Collection[object], most: int = 12) -> str:
    shown = [f'"{str(name)[:60]}"' for name in list(names)[:most]]
    return ", ".join(shown) + (f" and {len(names) - most:,} more" if len(names) > most else "")
