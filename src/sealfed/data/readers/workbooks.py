"""The cells of an Excel or OpenDocument workbook, as text.

Calamine allocates the whole rectangle around a sheet's cells, and aborts its process if it cannot.
A file of a few kilobytes can thus ask for gigabytes. So this file runs as a script in a process of
its own, which ends when it has used more memory or time than the workbook's size can explain.
"""

import datetime
import io
import json
import os
import re
import subprocess
import sys
import threading
import time
import zipfile
from typing import Any, TypedDict

import psutil

LONGEST_CELL = 2**20  # Characters. Excel itself allows 32,767.

_UNREADABLE, _PAST_BUDGET = 10, 11  # The script's exit statuses.
_ERROR_CELL = re.compile(rb"""(<(?:\w+:)?c\s(?:[^<>]*?\s)?t=["'])e(?=["'])""")


class Sheet(TypedDict):
    """Only the rows and the columns that hold something. Both are numbered from 1."""

    rows: list[int]
    columns: list[int]
    cells: list[list[str]]  # By column.


def read(content: bytes, sheet: str | None) -> dict[str, Sheet]:
    """The named sheet, or else all of them."""
    command = [sys.executable, "-P", __file__, json.dumps(sheet)]
    done = subprocess.run(command, input=content, capture_output=True, check=False)
    if done.returncode == 0:
        return dict(json.loads(done.stdout))
    # Calamine has a limit of its own, which is far higher.
    if done.returncode == _PAST_BUDGET or b"Cell limit" in done.stdout:
        memory, seconds = _budget(len(content))
        raise ValueError(
            f"it takes more than {memory / 1e6:,.0f} MB or {seconds:,.0f} s to open, which is the "
            "limit for a workbook of its size. Remove any huge cell, and any stray cell far from "
            "the table (Ctrl+End goes there), or save the table as CSV"
        )
    if done.returncode == _UNREADABLE:
        raise ValueError(json.loads(done.stdout))
    cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise ValueError(f"its reader stopped ({cause or done.returncode}). Save the table as CSV")


def _budget(size: int) -> tuple[float, float]:
    """Bytes of memory and seconds of processor time, for a file of this many bytes."""
    return 400e6 + 100 * size, 5 + 5e-6 * size


def _exit_past(memory: float, seconds: float) -> None:
    process = psutil.Process()
    while process.memory_info().rss < memory and time.process_time() < seconds:
        time.sleep(0.005)
    os._exit(_PAST_BUDGET)


def _sheets(content: bytes, wanted: str | None) -> dict[str, Sheet]:
    from python_calamine import SheetTypeEnum, load_workbook

    book = load_workbook(_errors_as_text(content))
    names = [each.name for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    if wanted and wanted not in names:
        raise ValueError(f'it has no sheet "{wanted}". Set data.sheet to one of {names}')
    return {name: _sheet(book.get_sheet_by_name(name)) for name in ([wanted] if wanted else names)}


def _errors_as_text(content: bytes) -> io.BytesIO:
    """Calamine reads an error such as #DIV/0! as an empty cell. In an .xlsx, make them text."""
    result = io.BytesIO(content)
    if not content.startswith(b"PK"):
        return result
    with zipfile.ZipFile(result) as source:
        names = [name for name in source.namelist() if name.startswith("xl/worksheets/")]
        if any(b't="e"' in xml or b"t='e'" in xml for xml in map(source.read, names)):
            result = io.BytesIO()
            with zipfile.ZipFile(result, "w") as target:
                for name in source.namelist():
                    target.writestr(name, _ERROR_CELL.sub(rb"\1str", source.read(name)))
    result.seek(0)
    return result


def _sheet(source: Any) -> Sheet:
    sheet = Sheet(rows=[], columns=[], cells=[])
    if source.end is None:
        return sheet
    # The rows start at the sheet's first, and the columns at the first that holds something.
    rows = {n: row for n, row in enumerate(source.iter_rows(), 1) if row.count("") < len(row)}
    sheet["rows"] = list(rows)
    for number, column in enumerate(zip(*rows.values(), strict=True), source.start[1] + 1):
        if column.count("") == len(column):
            continue
        cells = list(map(_text, column))
        if len(longest := max(cells, key=len)) > LONGEST_CELL:
            raise ValueError(
                f'sheet "{source.name}", row {sheet["rows"][cells.index(longest)]}, column '
                f"{number} has {len(longest):,} characters, and the limit is {LONGEST_CELL:,}. "
                "Shorten the cell"
            )
        sheet["columns"].append(number)
        sheet["cells"].append(cells)
    return sheet


def _text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    # One column has one form, whether or not a cell's time is midnight.
    return f"{cell} 00:00:00" if type(cell) is datetime.date else str(cell)


def _main() -> int:
    content = sys.stdin.buffer.read()
    threading.Thread(target=_exit_past, args=_budget(len(content)), daemon=True).start()
    try:
        answer, status = json.dumps(_sheets(content, json.loads(sys.argv[1]))), 0
    except BaseException as error:  # A panic in Rust is no Exception.
        answer, status = json.dumps(str(error) or type(error).__name__), _UNREADABLE
    print(answer, flush=True)
    return status


if __name__ == "__main__":
    # Python's own shutdown can abort while the watching thread still runs.
    os._exit(_main())
