"""Numbers as each country writes them: 1,234.5 or 1.234,5."""

from collections.abc import Collection

import pandas as pd

from sealfed.data.cells import BLANKS

_SPACES = " '\xa0\u202f\u2019"
_GROUPS = {".": f"[,{_SPACES}]", ",": f"[.{_SPACES}]"}
_FORMS = {
    mark: rf"[+-]?((\d+|[1-9]\d?\d?({group}\d\d\d)+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?"
    for mark, group in _GROUPS.items()
}


def plain(table: pd.DataFrame, mark: str | None, delimiter: str, skip: Collection[str]) -> None:
    """Rewrite the table's numbers with a point and no grouping.

    Unless `mark` says, a column shows its own decimal mark, or else the file's other columns do.
    """
    names = [name for name in table if name not in skip]
    localised = rf"^[+-]?[\d.]*[,{_SPACES}]\d"
    if delimiter == ";" or mark == ",":
        localised += r"|\.\d\d\d$"
    if not any(table[name].str.contains(localised).any() for name in names):
        return
    fits, marks = {}, {}
    for name in names:
        cells = table[name].dropna()
        point, comma = (cells.str.fullmatch(_FORMS[each]) for each in ".,")
        if 2 * (point | comma).sum() > len(cells) - cells.str.lower().isin(BLANKS).sum():
            fits[name] = {".": point, ",": comma}
            marks[name] = [
                m for m, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()
            ]
    in_file = set().union(*marks.values())
    for name, fit in fits.items():
        cells = table[name].dropna()
        chosen = mark or next(iter(marks[name]), min(in_file) if len(in_file) == 1 else None)
        unclear = cells[cells.str.contains("[.,]" if delimiter == ";" or in_file else ",")]
        if chosen is None and len(unclear := unclear[fit["."][unclear.index]]):
            raise ValueError(
                f'row {unclear.index[0]}, column "{name}" holds "{unclear.iloc[0]}", in which the '
                'mark may group thousands or start decimals. Set data.decimal to "." or ","'
            )
        numbers = cells[fit[chosen or "."]].str.replace(_GROUPS[chosen or "."], "", regex=True)
        table.loc[numbers.index, name] = numbers.str.replace(",", ".")
