"""A site's memory of with whom it has summed each data set exactly.

The totals of two studies whose members differ by one site differ by exactly that site's sums. So
the memory outlives runs and kits, and lies beside the site's private key. It never leaves the site.
"""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock
import numpy as np
import pandas as pd
import pydantic

from sealfed.base.errors import DataError, FederationError
from sealfed.base.files import write_atomically, writing
from sealfed.base.wording import listed
from sealfed.data import hashing

SUFFIX = ".history.json"

_SAMPLED_ROWS = 64


@dataclass(frozen=True)
class _Entry:
    path: str
    rows: list[int]  # The smallest of the rows' hashes, which is a random sample of them.
    members: list[str]


_ENTRIES = pydantic.TypeAdapter(list[_Entry])


def admit(
    file: Path,
    path: Path,
    table: pd.DataFrame,
    members: Sequence[str],
    *,
    accepted: Collection[str],
    is_exact: bool,
) -> None:
    """Ask the operator if this data was summed with other members before, and then note these.

    Args:
        file: The site's memory.
        path: Where the data is. Data at an earlier study's path is taken to be the same.
        table: Its rows. Data that shares rows with an earlier study's is too.
        members: The sites that are about to be summed.
        accepted: Members that the operator has agreed to in advance.
        is_exact: Whether the study publishes exact statistics. Only such a study is noted.

    Raises:
        FederationError: The operator does not agree, or cannot be asked.
    """
    if not (is_exact or file.exists()):
        return
    hashes, members = np.unique(hashing.of_plain_rows(table)), sorted(members)
    own = _Entry(str(path.resolve()), hashes[:_SAMPLED_ROWS].tolist(), members)
    # Two studies that start at once must see each other.
    with writing(file), filelock.FileLock(f"{file}.lock"):
        entries = _read(file)
        earlier = [
            entry.members
            for entry in entries
            if entry.path == own.path or np.isin(np.array(entry.rows, np.uint64), hashes).any()
        ]
        if earlier and members not in earlier and sorted(accepted) != members:
            _ask(min(earlier, key=lambda other: len({*other} ^ {*members})), members)
        if is_exact and own not in entries:
            write_atomically(file, _ENTRIES.dump_json([*entries, own]), private=True)


def _read(file: Path) -> list[_Entry]:
    try:
        return _ENTRIES.validate_json(file.read_bytes()) if file.exists() else []
    except ValueError:
        raise DataError(
            f"{file} is damaged. Restore it, or delete it to forget the earlier studies."
        ) from None


def _ask(before: list[str], members: list[str]) -> None:
    risk = (
        f"This site has summed this data with {listed(before, 50)}, and the members are now "
        f"{listed(members, 50)}. Whoever has both results can work out the exact sums of "
        f"{listed(sorted({*before} ^ {*members}), 50)}."
    )
    if sys.stdin and sys.stdin.isatty():
        print(f"{risk} Go on? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return
    raise FederationError(
        f"{risk} No statistic was sent. If every site concerned agrees, join again with "
        f"--accept-members {','.join(members)} (from Python, accept_members=)."
    )
