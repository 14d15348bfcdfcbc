"""A process's account of a run: its bytes, time and rounds, kept across restarts."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sealfed import wire
from sealfed.checkpoints import Checkpoint
from sealfed.clock import Clock
from sealfed.config import Config
from sealfed.coordinator import Outcome, Transport
from sealfed.errors import MessageError
from sealfed.folder import FORMAT, RunFolder
from sealfed.names import SELECTIVE_METHODS
from sealfed.protection import clear, plain

_WAYS = ("up", "down")


@dataclass
class _Mark:
    time: float
    bytes: dict[str, int]


class Ledger:
    def __init__(self, folder: RunFolder | None = None, record: bool = False) -> None:
        self.folder, self.clock = folder, Clock()
        self.rounds: list[dict[str, Any]] = []
        self.started = time.perf_counter()
        self._record, self._exchanges = folder.record if folder and record else None, 0
        self._bytes = {way: {"ciphertext": 0, "clear": 0, "metadata": 0} for way in _WAYS}
        self.start_round()

    def counted(self, transport: Transport) -> Transport:
        def carry(message: bytes, sites: Sequence[str]) -> Iterator[tuple[str, bytes]]:
            self._exchanges += 1
            self.count("down", sites, message)
            for site, reply in transport(message, sites):
                self.count("up", [site], reply)
                yield site, reply

        return carry

    def count(self, way: str, sites: Sequence[str], data: bytes) -> None:
        try:
            message = wire.unpack(data)
            payload, scheme = sum(map(len, message.parts)), str(message.header.get("scheme"))
            kind = "clear" if scheme.startswith((plain.SCHEME, clear.PREFIX)) else "ciphertext"
        except MessageError:
            payload, kind = 0, "metadata"
        self._bytes[way][kind] += payload * len(sites)
        self._bytes[way]["metadata"] += (len(data) - payload) * len(sites)
        if self._record:
            for site in sites:
                self._record(self._exchanges, way, site, data)

    def leave_out(self, seconds: float) -> None:
        """Time that went into measuring the run is no part of it."""
        self.started += seconds
        self._mark.time += seconds

    def start_round(self) -> None:
        self._mark = _Mark(time.perf_counter(), self._totals())

    def end_round(self, outcome: Outcome, more: Mapping[str, Any]) -> None:
        line = {
            "round": outcome.round,
            "sites": outcome.sites,
            "absent": outcome.absent,
            "rejected": outcome.rejected,
            "sums": outcome.sums,
            **{name: total - self._mark.bytes[name] for name, total in self._totals().items()},
            "seconds": time.perf_counter() - self._mark.time,
            **more,
        }
        if self.folder:
            self.folder.add_round(line)
        self.rounds.append(line)

    def save(self, number: int, facts: Mapping[str, Any], messages: Mapping[str, bytes]) -> None:
        if self.folder:
            own = {"bytes": self._bytes, "exchanges": self._exchanges, "seconds": self._seconds()}
            self.folder.checkpoints.save(number, {**facts, **own}, messages)

    def restore(self, checkpoint: Checkpoint) -> None:
        assert self.folder is not None
        facts = checkpoint.facts
        self._bytes, self._exchanges = facts["bytes"], facts["exchanges"]
        self.started = time.perf_counter() - facts["seconds"]["total"]
        self.clock.seconds |= {k: v for k, v in facts["seconds"].items() if k != "total"}
        self.rounds[:] = self.folder.rounds_until(checkpoint.round)
        self.folder.cut_back(self.rounds, self._exchanges)

    def summary(self, config: Config, sites: int, unscored: Sequence[str]) -> dict[str, Any]:
        """All that a server can say of a run."""
        return {
            "format": FORMAT,
            "protection": config.protection.name,
            "selective": config.method.name in SELECTIVE_METHODS,
            "sites": sites,
            "rounds": config.rounds,
            **self._totals(),
            **{f"bytes_{way}_split": self._bytes[way] for way in _WAYS},
            "absences": sum(len(line["absent"]) for line in self.rounds),
            "unscored": list(unscored),
            "seconds": self._seconds(),
            **dict.fromkeys(
                ["method", "shared_values", "clear_values", "base", "global", "personal"]
            ),
        }

    def _totals(self) -> dict[str, int]:
        return {f"bytes_{way}": sum(self._bytes[way].values()) for way in _WAYS}

    def _seconds(self) -> dict[str, float]:
        return {"total": time.perf_counter() - self.started, **self.clock.seconds}
