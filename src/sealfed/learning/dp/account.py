"""The privacy budget spent. It is kept apart from a site's state, which can be rolled back."""

import json
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sealfed.base.files import writing


class PrivacyEvent(NamedTuple):
    """Repeated uses of the Gaussian mechanism."""

    noise: float  # The noise multiplier.
    rate: float  # The sampling rate.
    steps: int
    delta: float = 0.0  # Only the opening round spends any, on choosing categories.


class Spending:
    """Each site's privacy events, appended to a file if there is one."""

    def __init__(self, file: Path | None = None, resumed: bool = False) -> None:
        self.file = file
        self.entries: dict[str, list[PrivacyEvent]] = defaultdict(list)
        # Until a new run has begun, the file may be that of the run which it is to replace.
        self._unwritten: list[bytes] | None = None if resumed else []
        if file and resumed and file.exists():
            for line in file.read_bytes().splitlines():
                # A line that a crash cut short was for steps that were never taken.
                with suppress(ValueError):
                    site, *use = json.loads(line)
                    self.entries[site].append(PrivacyEvent(*use))

    def begin(self) -> None:
        """Call this once the run's folder is its own."""
        lines, self._unwritten = self._unwritten or [], None
        for line in lines:
            self._write(line)

    def add(self, site: str, use: PrivacyEvent) -> None:
        """It is on disk before the steps are taken, so no restart can make a budget shrink."""
        line = b"\n" + json.dumps([site, *use]).encode()
        if self._unwritten is None:
            self._write(line)
        elif self.file:
            self._unwritten.append(line)
        self.entries[site].append(use)

    def summary(self, delta: float, whole_sites: bool) -> dict[str, Any] | None:
        spent = {site: uses for site, uses in sorted(self.entries.items()) if uses}
        if not spent:
            return None
        from sealfed.learning.dp import accountant  # Opacus is slow to import.

        each = {site: accountant.epsilon(tuple(spent[site]), delta) for site in spent}
        covers = "one training example, in every model and update"
        if whole_sites:
            covers = "all of a site's training examples, in its updates"
        elif any(use.delta for uses in spent.values() for use in uses):
            covers = "one training example, in every model, update and statistic"
        return {"epsilon": max(each.values()), "delta": delta, "covers": covers, "sites": each}

    def _write(self, line: bytes) -> None:
        if self.file:
            with writing(self.file), self.file.open("ab") as file:
                file.write(line)
                file.flush()
                os.fsync(file.fileno())


@dataclass(frozen=True)
class Account:
    """One site's spending, and the steps that its budget must cover."""

    spending: Spending
    site: str
    steps_planned: int  # For the whole run.

    @property
    def on_statistics(self) -> tuple[PrivacyEvent, ...]:
        return tuple(use for use in self.spending.entries[self.site] if use.delta)

    @property
    def steps_taken(self) -> int:
        return sum(use.steps for use in self.spending.entries[self.site] if not use.delta)

    def spend(self, noise: float, rate: float, steps: int) -> None:
        self.spending.add(self.site, PrivacyEvent(noise, rate, steps))
