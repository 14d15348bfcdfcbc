"""What a site's sums cost, for `sealfed plan`."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sealfed.base import wire
from sealfed.base.arrays import Floats, Spec

Cost = Counter[str]
"""Bytes "up" and "down", "nanoseconds", and "exchanges" of a message and its reply."""

REPLY_ID = "0" * 32


@dataclass
class Traffic:
    """What one site sends and gets in one stage of a run."""

    means: list[tuple[tuple[Spec, ...], tuple[str, ...]]] = field(default_factory=list)
    totals: list[list[int]] = field(default_factory=list)  # How many numbers of each `Kind`.
    plaintext: Cost = field(default_factory=Counter)  # The bytes of all those, unprotected.
    other: Cost = field(default_factory=Counter)  # The bytes that no protection changes.
    is_repeated: bool = False  # The round before had the same sums.


@dataclass(frozen=True)
class Job:
    """What a protection is asked to price."""

    round: Traffic
    sites: int  # In a round.
    weights: Callable[[], Floats] | None  # The first model's, if whole models are averaged.
    tolerance: float  # The error that the user accepts for one value.


@dataclass(frozen=True)
class Quote:
    details: dict[str, Any]  # For the plan: its error, and any settings.
    cost: Callable[[Traffic, int], Cost]  # For one site, among so many.
    as_configured: bool = True


@dataclass(frozen=True)
class Price:
    """Of one site's part in a sum of blocks."""

    envelope: int
    block: Cost

    def of(self, blocks: float, total_over_upload: float | None = None) -> Cost:
        """The second is for a total whose size depends on more than its blocks."""
        cost = Counter({part: round(blocks * size) for part, size in self.block.items()})
        if total_over_upload:
            cost["down"] = round(cost["up"] * total_over_upload)
        return cost + Counter(up=self.envelope, down=self.envelope, exchanges=1)

    @classmethod
    def measured(
        cls,
        encrypt: Callable[[], bytes],
        add: Callable[[list[bytes]], bytes],
        decrypt: Callable[[bytes], Any],
    ) -> "Price":
        """From a real sum of two uploads on this machine."""
        started = time.perf_counter_ns()
        uploads = [encrypt(), encrypt()]
        total = add(uploads)
        for _ in uploads:
            decrypt(total)
        each = (time.perf_counter_ns() - started) / len(uploads)
        return cls.of_messages(uploads[0], total, each, len(wire.unpack(total).parts))

    @classmethod
    def of_messages(cls, upload: bytes, total: bytes, nanoseconds: float, blocks: float) -> "Price":
        envelope = len(upload) - sum(8 + len(part) for part in wire.unpack(upload).parts)
        up, down = len(upload) - envelope, len(total) - envelope
        whole = {"up": up, "down": down, "nanoseconds": nanoseconds}
        return cls(envelope, Counter({k: round(size / blocks) for k, size in whole.items()}))
