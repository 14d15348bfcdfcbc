"""What each site has spent. It is kept apart from a site's state, since that can be rolled back."""

import json
import os
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Entry = tuple[float, float, int]
"""Uses of the Gaussian mechanism: its noise multiplier, its sampling rate, and how many."""


class Spending:
    def __init__(self, file: Path | None = None, resumed: bool = False) -> None:
        self._file = file
        self.entries: dict[str, list[Entry]] = defaultdict(list)
        if file and resumed and file.exists():
            for line in file.read_bytes().splitlines():
                # A line that a crash cut short was for steps that were never taken.
                with suppress(ValueError):
                    site, noise, rate, steps = json.loads(line)
                    self.entries[site].append((noise, rate, steps))

    def add(self, site: str, entry: Entry) -> None:
        """It is on disk before the steps are taken, so no restart can make a budget shrink."""
        if self._file:
            with self._file.open("ab", buffering=0) as file:
                file.write(b"\n" + json.dumps([site, *entry]).encode())
                os.fsync(file.fileno())
        self.entries[site].append(entry)

    def summary(self, delta: float, whole_sites: bool) -> dict[str, Any] | None:
        spent = {site: entries for site, entries in sorted(self.entries.items()) if entries}
        if not spent:
            return None
        from sealfed.privacy import accountant  # Opacus is slow to import.

        each = {site: accountant.epsilon(_joined(spent[site]), delta) for site in spent}
        covers = "one training example, in every model and update"
        return {
            "epsilon": max(each.values()),
            "delta": delta,
            "covers": "all of a site's training examples, in its updates"
            if whole_sites
            else covers,
            "sites": each,
        }


@dataclass(frozen=True)
class Account:
    """One site's view."""

    spending: Spending
    site: str
    steps_planned: int  # For the whole run.

    @property
    def steps_taken(self) -> int:
        return sum(steps for _, _, steps in self.spending.entries[self.site])

    def spend(self, noise: float, rate: float, steps: int) -> None:
        self.spending.add(self.site, (noise, rate, steps))


def _joined(entries: list[Entry]) -> tuple[Entry, ...]:
    steps: Counter[tuple[float, float]] = Counter()
    for noise, rate, count in entries:
        steps[noise, rate] += count
    return tuple((noise, rate, count) for (noise, rate), count in steps.items())
