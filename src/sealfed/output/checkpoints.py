"""Checkpoints that a crash or a full disk cannot spoil. docs/formats.md describes their files."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sealfed.base import wire
from sealfed.base.errors import DataError
from sealfed.base.files import write_atomically, writing

FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    round: int
    facts: dict[str, Any]
    files: dict[str, Path]

    def read(self, name: str) -> bytes:
        return self.files[name].read_bytes()


class Checkpoints:
    """Each is a list of files, and counts once that list is in place. The last few are kept."""

    def __init__(self, folder: Path, kept: int = 2) -> None:
        self._folder, self._kept = folder, kept

    def save(self, number: int, facts: Mapping[str, Any], changed: Mapping[str, bytes]) -> None:
        """Messages that are not in `changed` carry over from the checkpoint before."""
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        files: dict[str, str] = {}
        kept: set[str] = set()
        for earlier in sorted(each for each in self._numbers() if each < number)[1 - self._kept :]:
            files = {name: file.name for name, file in self._read(earlier).files.items()}
            kept |= {*files.values(), self._list(earlier).name}
        for name, message in changed.items():
            files[name] = f"{wire.unpack(message).id}.sfed"
            write_atomically(self._folder / files[name], message)
        content = {"format": FORMAT, "facts": facts, "files": files}
        self._sync()
        write_atomically(self._list(number), json.dumps(content).encode())
        self._sync()
        kept |= {*files.values(), self._list(number).name}
        # Lists go first, so that none is ever left without its files.
        for file in sorted(self._folder.iterdir(), key=lambda file: file.suffix != ".json"):
            if file.name not in kept:
                file.unlink()

    def latest(self, at_most: float = float("inf")) -> Checkpoint | None:
        number = max((number for number in self._numbers() if number <= at_most), default=None)
        return None if number is None else self._read(number)

    def drop_after(self, number: int) -> None:
        for later in (each for each in self._numbers() if each > number):
            self._list(later).unlink()

    def _read(self, number: int) -> Checkpoint:
        try:
            content = json.loads(self._list(number).read_bytes())
            if content["format"] == FORMAT:
                files = {name: self._folder / file for name, file in content["files"].items()}
                return Checkpoint(number, content["facts"], files)
        except (KeyError, TypeError, ValueError):
            raise DataError(f"The checkpoint {self._list(number)} is damaged.") from None
        raise DataError(f"The checkpoint {self._list(number)} needs a later sealfed.")

    def _numbers(self) -> list[int]:
        return [int(file.stem[-6:]) for file in self._folder.glob("round-??????.json")]

    def _list(self, number: int) -> Path:
        return self._folder / f"round-{number:06}.json"

    def _sync(self) -> None:
        if os.name == "posix":
            descriptor = os.open(self._folder, os.O_RDONLY)
            try:
                with writing(self._folder):
                    os.fsync(descriptor)
            finally:
                os.close(descriptor)
