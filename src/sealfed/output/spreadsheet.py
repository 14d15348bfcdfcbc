"""CSV that is safe to open in a spreadsheet. Arrow writes a column at a time, for speed."""

from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_FORMULA = r"^(?:[\s\p{Z}\p{Cc}]*[=+\-@]|[\t\r])"
_NUMBER = r"^[+-]?\d*\.?\d+([eE][+-]?\d+)?$"
_NEEDS_QUOTES = '[,"\n]'


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    header = ",".join(_fields(table.columns.to_series()).to_pylist())
    columns = [_fields(column) for _, column in table.items()]
    rows = pc.binary_join_element_wise(*columns, _text(","))
    # A reader would skip an empty line.
    return "\n".join([header, *(row or '""' for row in rows.to_pylist()), ""])


def _fields(column: pd.Series) -> Any:
    if pd.api.types.is_float_dtype(column):
        digits = pa.array(column).cast(pa.large_string()).fill_null("")
        return pc.replace_substring_regex(digits, r"^(-?\d+)$", r"\1.0")
    text = pa.array(column.astype(str), pa.large_string()).fill_null("")
    if pc.all(pc.match_substring_regex(text, _NUMBER + r"|^(\w[\w .]*)?$")).as_py():
        return text
    is_formula = pc.and_not(*(pc.match_substring_regex(text, p) for p in (_FORMULA, _NUMBER)))
    text = pc.if_else(is_formula, _between("'", text, ""), text)
    # A lone carriage return would start a new row.
    text = pc.replace_substring_regex(text, r"\r\n?", "\n")
    quoted = _between('"', pc.replace_substring(text, '"', '""'), '"')
    return pc.if_else(pc.match_substring_regex(text, _NEEDS_QUOTES), quoted, text)


def _between(before: str, text: Any, after: str) -> Any:
    return pc.binary_join_element_wise(_text(before), text, _text(after), _text(""))


def _text(value: str) -> Any:
    return pa.scalar(value, pa.large_string())
