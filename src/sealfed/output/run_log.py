"""A process's account of a run: its bytes, time and rounds, kept across restarts."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sealfed.base import wire
from sealfed.base.errors import MessageError
from sealfed.base.timing import Timer
from sealfed.config.settings import Config
from sealfed.output.checkpoints import Checkpoint
from sealfed.output.run_folder import FORMAT, RunFolder
from sealfed.protection import plaintext
from sealfed.protection.selective import in_clear
from sealfed.protocol.messenger import Transport
from sealfed.protocol.outcome import RoundOutcome

log = logging.getLogger(__name__)

_WAYS = ("up", "down")
SUM_OF_TWO = "In a sum of two sites, each can work out the other's update."
MEMBERS_CHANGE = (
    "Any site can work out much of the update of a site that leaves or joins, from the totals "
    "with it and without it. Only differential privacy bounds that."
)


@dataclass
class _Mark:
    time: float
    bytes: dict[str, int]


class RunLog:
    def __init__(self, folder: RunFolder | None = None, record: bool = False) -> None:
        self.folder, self.timer = folder, Timer()
        self.rounds: list[dict[str, Any]] = []
        self.allows_absence = False  # For a deployment that has agreed to.
        self.started = time.perf_counter()
        self._record, self._exchanges = folder.record if folder and record else None, 0
        self._bytes = {way: {"ciphertext": 0, "clear": 0, "metadata": 0} for way in _WAYS}
        self._took_part: set[str] = set()
        self._sum_sizes: set[int] = set()  # Over the whole run, with rounds that were tried again.
        self._has_warned = False
        self.about: dict[str, Any] = {}  # A deployed party's own fields of the summary.
        self._round, self._roll_calls = 0, 0
        self.start_round()

    def expect(self, sites: int) -> None:
        """Call this before anything is sent."""
        if sites == 2:
            self._warn("This study has only two sites.")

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
            kind = (
                "clear" if scheme.startswith((plaintext.SCHEME, in_clear.PREFIX)) else "ciphertext"
            )
            if way == "down":
                self._note(message)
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
        self.round_sums: list[int] = []  # How many sites were in each.

    def attend(self, outcome: RoundOutcome) -> None:
        self._took_part.update(outcome.sites)

    def end_round(self, outcome: RoundOutcome, more: Mapping[str, Any]) -> None:
        line = {
            "round": outcome.round,
            "sites": outcome.sites,
            "absent": outcome.absent,
            "rejected": outcome.rejected,
            "absences": len(outcome.absent),
            "redos": max(0, self._roll_calls - 1),
            "sums": outcome.sums,
            "sum_sizes": self.round_sums,
            "smallest_sum": min(self.round_sums, default=None),
            **{name: total - self._mark.bytes[name] for name, total in self._totals().items()},
            "seconds": time.perf_counter() - self._mark.time,
            **more,
        }
        if self.folder:
            self.folder.add_round(line)
        self.rounds.append(line)
        self.round_sums = []

    def save(self, number: int, facts: Mapping[str, Any], messages: Mapping[str, bytes]) -> None:
        if self.folder:
            own = {"bytes": self._bytes, "exchanges": self._exchanges, "seconds": self._seconds()}
            own |= {"took_part": sorted(self._took_part), "sum_sizes": sorted(self._sum_sizes)}
            self.folder.checkpoints.save(number, {**facts, **own}, messages)

    def restore(self, checkpoint: Checkpoint) -> None:
        assert self.folder is not None
        facts = checkpoint.facts
        self._bytes, self._exchanges = facts["bytes"], facts["exchanges"]
        self.started = time.perf_counter() - facts["seconds"]["total"]
        self.timer.seconds |= {k: v for k, v in facts["seconds"].items() if k != "total"}
        self.rounds[:] = self.folder.rounds_until(checkpoint.round)
        self.folder.checkpoints.drop_after(checkpoint.round)
        self.folder.cut_back(self.rounds, self._exchanges)
        # An older checkpoint has neither, so its rounds stand in. A site's name only that site.
        named = [line["sites"] for line in self.rounds]
        self._took_part = set(facts.get("took_part", (site for each in named for site in each)))
        self._sum_sizes.update(facts.get("sum_sizes", {len(each) for each in named} - {1}))

    def checkpoint_before(
        self, resumed_at: int | None, number: int, error: Exception
    ) -> Checkpoint | None:
        """The checkpoint before round `number`, if a resumed run cannot get past that one."""
        if not self.folder or resumed_at != number:
            return None
        if earlier := self.folder.checkpoints.latest(number - 1):
            log.warning(
                "%s Round %d may have spoilt the model, so it is played again.", error, number
            )
        return earlier

    def attendance(self) -> dict[str, Any]:
        """A deployed site knows of the others only how many were in its sums."""
        sizes = [size for line in self.rounds for size in line.get("sum_sizes", ())]
        return {
            "sites": max([len(self._took_part), *sizes]),
            "smallest_sum": min(self._sum_sizes, default=None),
            "absences": sum(line.get("absences", len(line["absent"])) for line in self.rounds),
            "redos": sum(line.get("redos", 0) for line in self.rounds),
        }

    def summary(
        self, config: Config, unscored: Sequence[str], attendance: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """All that a server can say of a run."""
        attendance = attendance or self.attendance()
        has_two = 2 in (attendance["smallest_sum"], attendance["sites"])
        # A site that was refused at the start is absent from every round, and in no sum.
        sets = {tuple(line["sites"]) for line in self.rounds}
        have_changed = len(sets) > 1 or any(len(s) < len(self._took_part) for s in sets)
        return {
            "format": FORMAT,
            **self.about,
            "protection": config.protection.name,
            "selective": bool(config.method.traits.clear_steps),
            **attendance,
            "changing_members": MEMBERS_CHANGE if have_changed or self.allows_absence else None,
            "warning": SUM_OF_TWO if has_two else None,
            "rounds": config.rounds,
            **self._totals(),
            **{f"bytes_{way}_split": self._bytes[way] for way in _WAYS},
            "unscored": list(unscored),
            "seconds": self._seconds(),
            **dict.fromkeys(
                ["method", "shared_values", "clear_values", "base", "global", "personal"]
            ),
        }

    def _note(self, message: wire.Message) -> None:
        if message.kind == "round" and message.field("round", int) != self._round:
            self._round, self._roll_calls = message.field("round", int), 0
        elif message.kind == "members" and not message.field("page", int):
            self._roll_calls += 1
        elif message.kind == "total":
            self._note_sum(message.field("sites", int))

    def _note_sum(self, sites: int) -> None:
        self.round_sums.append(sites)
        self._sum_sizes.add(sites)
        if sites == 2:
            self._warn("A sum had only two sites.")

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            log.warning("%s %s", cause, SUM_OF_TWO)
        self._has_warned = True

    def _totals(self) -> dict[str, int]:
        return {f"bytes_{way}": sum(self._bytes[way].values()) for way in _WAYS}

    def _seconds(self) -> dict[str, float]:
        return {"total": time.perf_counter() - self.started, **self.timer.seconds}
