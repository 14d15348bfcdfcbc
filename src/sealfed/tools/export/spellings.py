"""RE2 patterns for the spellings that `cells.keys` takes as one value.

ONNX can match text against a pattern, but cannot trim it, and changes its case only by a locale
that the scoring machine may lack.
"""

import re
import unicodedata
from collections import defaultdict
from functools import cache

from sealfed.data import cells

_SPACE = r"[\s\p{Z}]"
_NUMBER = re.compile(r"(-?)(\d+)(?:\.(\d+))?", re.ASCII)
# Alphabets, ligatures and full-width forms, some of which stand for other letters, as ß for ss.
_CHARACTERS = *range(0x80, 0x2200), *range(0xFB00, 0xFB07), *range(0xFF01, 0xFFEF)


def pattern(key: str) -> str:
    """Matches the key in any case and spacing, and a number with any padding by zeros."""
    with_stop, other_case = cells.keys([f"{key}.", key.swapcase()])
    if number := _NUMBER.fullmatch(key):
        minus, whole, fraction = number.groups()
        sign = "[+-]?" if key == "0" else minus or r"\+?"
        if fraction:
            body = rf"{sign}0*{whole.lstrip('0')}\.{fraction}0*"
        else:
            body = rf"{sign}0*{whole}(?:\.0*)?"
    else:
        body = "".join(map(_piece, _pieces().findall(key)))
    flags = "(?i)" if other_case == key else ""
    stop = r"\.?" if with_stop == key else ""
    return f"{flags}{_SPACE}*{body}{stop}{_SPACE}*"


def _piece(text: str) -> str:
    if text == " ":
        return f"{_SPACE}+"
    forms = {text, unicodedata.normalize("NFD", text), *_equivalents().get(text, ())}
    options = sorted(map(_literal, forms))
    if len(text) > 1:
        options.append("".join(map(_piece, text)))
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


def _literal(text: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else rf"\x{{{ord(c):x}}}" for c in text)


@cache
def _equivalents() -> dict[str, list[str]]:
    """For a piece of a key, the single characters that become it."""
    found = defaultdict(list)
    for character in map(chr, _CHARACTERS):
        folded = unicodedata.normalize("NFKC", character).casefold()
        if folded != character and " " not in folded:
            found[folded].append(character)
    return dict(found)


@cache
def _pieces() -> re.Pattern[str]:
    longer = sorted((text for text in _equivalents() if len(text) > 1), key=len, reverse=True)
    return re.compile("|".join([*map(re.escape, longer), "."]), re.DOTALL)
