"""A recorded run as its server saw it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from sealfed.base import wire
from sealfed.base.errors import ConfigError, DataError, MessageError
from sealfed.protection import plaintext
from sealfed.protection.selective.in_clear import Arrays

_BOOKKEEPING = ("scheme", "key", "topic", "least")


@dataclass(frozen=True)
class RecordedMessage:
    file: Path
    direction: str
    site: str
    round: int
    kind: str
    header: dict[str, Any]
    size: int
    shapes: dict[str, int]  # How many values each readable tensor has.

    def opened(self) -> wire.Message:
        return wire.unpack(self.file.read_bytes())

    def tensors(self) -> Arrays:
        return readable(self.opened()) if self.shapes else {}

    def described(self) -> dict[str, Any]:
        return {
            "file": self.file.name,
            "direction": self.direction,
            "site": self.site,
            "round": self.round,
            "kind": self.kind,
            "scheme": self.header.get("scheme"),
            "bytes": self.size,
            "fields": {k: v for k, v in self.header.items() if k not in _BOOKKEEPING},
            "readable_tensors": len(self.shapes),
            "readable_values": sum(self.shapes.values()),
        }


def readable(message: wire.Message) -> Arrays:
    """Whatever parses as tensors, regardless of the scheme that the message's header claims."""
    with suppress(MessageError):
        return plaintext.read(message)
    return {}


@dataclass
class Attempt:
    """One try at a round. A round that loses a member is played again."""

    run: str
    stage: str
    round: int
    messages: list[RecordedMessage] = field(default_factory=list)

    @property
    def roll_call(self) -> dict[str, RecordedMessage]:
        """Each member's page of it. Release 0.1 had none."""
        return {each.site: each for each in self.messages if each.kind == "members"}

    @property
    def uploaders(self) -> list[str]:
        return list({each.site: None for each in self.messages if each.kind == "upload"})

    @property
    def members(self) -> list[str]:
        return sorted(self.roll_call) or self.uploaders

    def sums(self) -> dict[str, tuple[dict[str, RecordedMessage], RecordedMessage | None]]:
        """By topic and in order, each site's upload, and the total if one was sent."""
        uploads: dict[str, dict[str, RecordedMessage]] = {}
        totals = {}
        for each in self.messages:
            if each.kind == "upload":
                uploads.setdefault(str(each.header.get("topic")), {})[each.site] = each
            elif each.kind == "total":
                totals[str(each.header.get("topic"))] = each
        return {topic: (by_site, totals.get(topic)) for topic, by_site in uploads.items()}


class Transcript:
    def __init__(self, folder: Path) -> None:
        self._attempts = _read(folder / "transcript")
        self.messages = [each for attempt in self._attempts for each in attempt.messages]
        if not self.messages:
            raise DataError(f"{folder} has no transcript. Make the run with --record.")
        self._shown: tuple[Sequence[Arrays], Mapping[int, Sequence[Arrays]]] | None = None

    def showing(self, uploads: Sequence[Arrays], totals: Mapping[int, Sequence[Arrays]]) -> Self:
        """As if the attacked site's uploads, and these rounds' totals, had had no protection."""
        shown = copy(self)
        shown._shown = uploads, totals
        return shown

    def attempts(self, number: int | None = None, stage: str = "train") -> list[Attempt]:
        """Those with an upload, at one round or at all of a stage. A round's last one stands."""
        return [
            each
            for each in self._attempts
            if each.stage == stage and number in (None, each.round) and each.uploaders
        ]

    def updates(self) -> dict[int, list[str]]:
        """For each round of training, the sites that uploaded in the attempt that stands."""
        return {each.round: each.uploaders for each in self.attempts()}

    def pick(
        self, number: int | None, site: str | None, usual: int, colluders: Collection[str] = ()
    ) -> tuple[int, str]:
        """The round and site to attack. Unless given, the round is the nearest to `usual`."""
        if site in colluders:
            raise ConfigError(f'"{site}" is one of audit.colluders. Choose another site to attack.')
        rounds: dict[int, list[str]] = {}
        for attempt in reversed(self.attempts()):
            for name in attempt.uploaders:
                if site in (None, name) and name not in colluders:
                    rounds.setdefault(attempt.round, []).append(name)
        if not rounds and site is None and number is None:
            # Nothing was trained, and there is still an inventory.
            return 1, min({each.site for each in self.messages}, key=lambda s: (s in colluders, s))
        if not rounds or (number is not None and number not in rounds):
            whose = " but the colluders'" if colluders else ""
            whose = f' from "{site}"' if site else whose
            when = "" if number is None else f" in round {number}"
            raise ConfigError(f"The transcript has no upload{whose}{when}.")
        if number is None:
            number = min(rounds, key=lambda each: (abs(each - usual), -each))
        return number, rounds[number][0]

    def uploads(self, number: int, site: str, step: str | None = None) -> list[Arrays]:
        """A site's readable uploads in its last attempt at a round, or only those of one step."""
        if self._shown:
            return list(self._shown[0]) if step in (None, plaintext.SCHEME) else []
        own = [each for each in self.attempts(number) if site in each.uploaders]
        sums = own[-1].sums().values() if own else ()
        return _tensors((uploads.get(site) for uploads, _ in sums), step)

    def totals(self, number: int, step: str | None = None) -> list[Arrays]:
        """The readable totals of the attempt that stands."""
        if self._shown:
            return list(self._shown[1].get(number, ())) if step in (None, plaintext.SCHEME) else []
        sums = [each for last in self.attempts(number)[-1:] for each in last.sums().values()]
        return _tensors((total for _, total in sums), step)


def _tensors(messages: Iterable[RecordedMessage | None], step: str | None) -> list[Arrays]:
    return [
        each.tensors()
        for each in messages
        if each and each.shapes
        if step in (None, str(each.header.get("scheme")).rpartition("/")[2])
    ]


def _read(folder: Path) -> list[Attempt]:
    attempts, run = [Attempt("", "open", 0)], ""
    files = folder.glob("[0-9]*-*-*.sfed")
    for file in sorted(files, key=lambda file: (file.name.index("-"), file.name)):
        (_, direction, site), data = file.stem.split("-", 2), file.read_bytes()
        try:
            message = wire.unpack(data)
            if direction == "down" and message.kind == "hello":
                run = str(message.header.get("run"))
            if direction == "down" and message.kind == "round":
                stage, number = message.field("stage", str), message.field("round", int)
                attempts.append(Attempt(run, stage, number))
        except MessageError as error:
            raise DataError(f"{file}: {error}") from None
        shapes = {name: array.size for name, array in readable(message).items()}
        facts = attempts[-1].round, message.kind, message.header, len(data), shapes
        attempts[-1].messages.append(RecordedMessage(file, direction, unquote(site), *facts))
    return attempts
