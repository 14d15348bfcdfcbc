"""A recorded run as its server saw it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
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
    stage: str
    round: int
    kind: str
    header: dict[str, Any]
    size: int
    shapes: dict[str, int]  # How many values each readable tensor has.

    def tensors(self) -> Arrays:
        return readable(wire.unpack(self.file.read_bytes())) if self.shapes else {}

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


class Transcript:
    def __init__(self, folder: Path) -> None:
        self.messages = list(_read(folder / "transcript"))
        if not self.messages:
            raise DataError(f"{folder} has no transcript. Make the run with --record.")

    def updates(self) -> dict[int, list[str]]:
        """For each round of training, the sites that uploaded anything."""
        rounds: dict[int, dict[str, None]] = {}
        for recorded in self.messages:
            if (recorded.stage, recorded.kind) == ("train", "upload"):
                rounds.setdefault(recorded.round, {})[recorded.site] = None
        return {number: list(sites) for number, sites in rounds.items()}

    def pick(self, number: int | None, site: str | None, usual: int) -> tuple[int, str]:
        """The round and site to attack. Unless given, the round is the nearest to `usual`."""
        rounds = {n: sites for n, sites in self.updates().items() if site in (None, *sites)}
        if not rounds and site is None and number is None:
            return 1, self.messages[0].site  # Nothing was shared, and there is still an inventory.
        if not rounds or (number is not None and number not in rounds):
            whose = f' from "{site}"' if site else ""
            when = "" if number is None else f" in round {number}"
            raise ConfigError(f"The transcript has no upload{whose}{when}.")
        if number is None:
            number = min(rounds, key=lambda each: (abs(each - usual), -each))
        return number, site or rounds[number][0]

    def uploads(self, number: int, site: str, step: str | None = None) -> list[Arrays]:
        """A site's readable uploads in a round, or only those of one step."""
        return self._tensors("upload", number, site, step)

    def totals(self, number: int, step: str | None = None) -> list[Arrays]:
        """A round's readable totals, as sent to a site that finished the round."""
        done = (
            s.site
            for s in self.messages
            if (s.kind, s.round) == ("done", number) and "digest" in s.header
        )
        return self._tensors("total", number, next(done, ""), step)

    def _tensors(self, kind: str, number: int, site: str, step: str | None) -> list[Arrays]:
        return [
            recorded.tensors()
            for recorded in self.messages
            if (recorded.kind, recorded.round, recorded.site) == (kind, number, site)
            and recorded.shapes
            and step in (None, str(recorded.header.get("scheme")).rpartition("/")[2])
        ]


def _read(folder: Path) -> Iterator[RecordedMessage]:
    stage, number = "open", 0
    files = folder.glob("[0-9]*-*-*.sfed")
    for file in sorted(files, key=lambda file: (file.name.index("-"), file.name)):
        (_, direction, site), data = file.stem.split("-", 2), file.read_bytes()
        try:
            message = wire.unpack(data)
        except MessageError as error:
            raise DataError(f"{file}: {error}") from None
        if message.kind == "round":
            stage, number = message.field("stage", str), message.field("round", int)
        shapes = {name: array.size for name, array in readable(message).items()}
        facts = stage, number, message.kind, message.header, len(data), shapes
        yield RecordedMessage(file, direction, unquote(site), *facts)
