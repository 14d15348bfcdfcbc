"""CSV that is safe to open in a spreadsheet."""

import pandas as pd

_FORMULA = r"\s*[=+\-@]|[\t\r]"


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    safe = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]):
        safe[name] = _escaped(table[name].astype(str))
    header = _escaped(table.columns.to_series()).tolist()
    return str(safe.to_csv(index=False, header=header, lineterminator="\n"))


def _escaped(text: pd.Series) -> pd.Series:
    risky = text.str.match(_FORMULA) & ~text.str.fullmatch(r"[+-]?\d*\.?\d+([eE][+-]?\d+)?")
    # A lone carriage return is not quoted, and would start a new row.
    return text.mask(risky, "'" + text).str.replace(r"\r\n?", "\n", regex=True)
