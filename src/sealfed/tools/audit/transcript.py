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
class Seen:
    """One message."""

    file: Path
    way: str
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
            "direction": self.way,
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
    """Whatever opens as tensors. The message's own word on its scheme is not taken."""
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
        for seen in self.messages:
            if (seen.stage, seen.kind) == ("train", "upload"):
                rounds.setdefault(seen.round, {})[seen.site] = None
        return {number: list(sites) for number, sites in rounds.items()}

    def pick(self, number: int | None, site: str | None, usual: int) -> tuple[int, str]:
        rounds = {n: sites for n, sites in self.updates().items() if site in (None, *sites)}
        if not rounds and site is None and number is None:
            return 1, self.messages[0].site  # Nothing was shared, and there is still an inventory.
        if not rounds or (number is not None and number not in rounds):
            whose, when = (
                f' from "{site}"' * bool(site),
                f" in round {number}" * (number is not None),
            )
            raise ConfigError(f"The transcript has no upload{whose}{when}.")
        if number is None:
            number = min(rounds, key=lambda each: (abs(each - usual), -each))
        return number, site or rounds[number][0]

    def uploads(self, number: int, site: str, step: str | None = None) -> list[Arrays]:
        """The readable ones, of one step in clear or else of all."""
        return self._tensors("upload", number, site, step)

    def totals(self, number: int, step: str | None = None) -> list[Arrays]:
        """As a site that stayed to the round's end got them."""
        done = (
            s.site
            for s in self.messages
            if (s.kind, s.round) == ("done", number) and "digest" in s.header
        )
        return self._tensors("total", number, next(done, ""), step)

    def _tensors(self, kind: str, number: int, site: str, step: str | None) -> list[Arrays]:
        return [
            seen.tensors()
            for seen in self.messages
            if (seen.kind, seen.round, seen.site) == (kind, number, site)
            and seen.shapes
            and step in (None, str(seen.header.get("scheme")).rpartition("/")[2])
        ]


def _read(folder: Path) -> Iterator[Seen]:
    stage, number = "open", 0
    files = folder.glob("[0-9]*-*-*.sfed")
    for file in sorted(files, key=lambda file: (file.name.index("-"), file.name)):
        (_, way, site), data = file.stem.split("-", 2), file.read_bytes()
        try:
            message = wire.unpack(data)
        except MessageError as error:
            raise DataError(f"{file}: {error}") from None
        if message.kind == "round":
            stage, number = message.field("stage", str), message.field("round", int)
        shapes = {name: array.size for name, array in readable(message).items()}
        facts = stage, number, message.kind, message.header, len(data), shapes
        yield Seen(file, way, unquote(site), *facts)
