"""What a simulation keeps for `audit.colluders`: their secrets, and every site's true updates.

Each fact is a file that is written once, so worker processes and resumed runs need no lock.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import safetensors.numpy

from sealfed.base import wire
from sealfed.base.errors import DataError, MessageError
from sealfed.base.files import writing
from sealfed.output.run_folder import COLLUSION
from sealfed.protection import plaintext
from sealfed.protection.encoding.layout import Layout
from sealfed.protection.secret import SiteKeys
from sealfed.protection.selective.in_clear import Arrays

KNOWN, TRUTH = "known", "truth"

_SUM_FIELDS = ("mean", "index", "holds_values", "first_lane", "kinds")


@dataclass(frozen=True, repr=False)
class Secrets:
    """What one colluder holds in memory."""

    site: str
    run: str  # A resumed simulation has a new id, and new keys.
    agreement_key: bytes
    keys: SiteKeys


@dataclass(frozen=True)
class SumFacts:
    """What any holder of the sites' keys can know of one sum."""

    mean: str  # The topic of its mean's first sum. An exact sum counts as a mean of its own.
    index: int  # Among the masked sums of its roll call.
    holds_values: bool  # Otherwise it adds ranges or weights.
    layout: Layout | None = None  # If its uploads hold values as lanes,
    first_lane: int = 0  # and where these start.
    origin: Arrays = field(default_factory=dict)  # If they hold values in place of changes.
    kinds: list[int] | None = None  # If it is an exact sum, the `Kind` of each number.


@dataclass(frozen=True)
class SiteUpdate:
    changes: Arrays
    weight: float
    precise: list[str]


class CollusionRecord:
    """`known` is what the colluders have. `truth` only scores what they make of it."""

    def __init__(self, run_folder: Path) -> None:
        self._path = run_folder / COLLUSION
        self._waiting: list[tuple[Path, bytes]] | None = []

    def begin(self) -> None:
        """Until now nothing was written, since the folder may have held another run."""
        waiting, self._waiting = self._waiting or [], None
        for file, data in waiting:
            self._write(file, data)

    def add_secrets(self, secrets: Secrets) -> None:
        keys = secrets.keys
        header = {"site": secrets.site, "run": secrets.run, "names": [*keys.keys]}
        parts = [secrets.agreement_key, keys.secret, *keys.keys.values()]
        self._add(KNOWN, "secrets", [secrets.site, secrets.run, keys.id], header, parts)

    @cached_property
    def secrets(self) -> list[Secrets]:
        found = []
        for file in sorted(self._path.glob(f"{KNOWN}/secrets-*.sfed")):
            message = _read(file)
            header, (agreement_key, secret, *keys) = message.header, map(bytes, message.parts)
            site_keys = SiteKeys(secret, dict(zip(header["names"], keys, strict=True)))
            found.append(Secrets(header["site"], header["run"], agreement_key, site_keys))
        return found

    def add_sum(self, topic: str, facts: SumFacts) -> None:
        if self._file(KNOWN, "sum", [topic]).exists():
            return
        header = {name: getattr(facts, name) for name in _SUM_FIELDS}
        layout = facts.layout.to_bytes() if facts.layout else b""
        self._add(KNOWN, "sum", [topic], header, [layout, _saved(facts.origin)])

    def sum(self, topic: str) -> SumFacts | None:
        """None for a sum that is no part of an update, such as that of the scores."""
        if not (file := self._file(KNOWN, "sum", [topic])).exists():
            return None
        message = _read(file)
        saved, origin = map(bytes, message.parts)
        layout = Layout.from_bytes(saved) if saved else None
        return SumFacts(**message.header, layout=layout, origin=safetensors.numpy.load(origin))

    def add_update(self, part: str, mean: str, site: str, update: SiteUpdate) -> None:
        header = {"site": site, "weight": update.weight, "precise": update.precise}
        self._add(part, "update", [mean, site], header, [_saved(update.changes)])

    def update(self, part: str, mean: str, site: str) -> SiteUpdate:
        message = _read(self._file(part, "update", [mean, site]))
        return SiteUpdate(
            plaintext.read(message), message.header["weight"], message.header["precise"]
        )

    def _file(self, part: str, kind: str, key: list[str]) -> Path:
        digest = hashlib.sha256(repr(key).encode()).hexdigest()
        return self._path / part / f"{kind}-{digest[:32]}.sfed"

    def _add(
        self,
        part: str,
        kind: str,
        key: list[str],
        header: Mapping[str, Any],
        parts: Iterable[bytes],
    ) -> None:
        self._write(self._file(part, kind, key), wire.pack(kind, header, parts))

    def _write(self, file: Path, data: bytes) -> None:
        if self._waiting is not None:
            self._waiting.append((file, data))
            return
        # A kill may cut the draft short. Workers that write the same fact each have their own.
        draft = file.with_suffix(f".{os.getpid()}.part")
        with writing(file):
            for folder in (self._path, file.parent):
                folder.mkdir(mode=0o700, exist_ok=True)
            with open(draft, "wb", opener=partial(os.open, mode=0o600)) as out:
                out.write(data)
            draft.replace(file)


def _saved(tensors: Arrays) -> bytes:
    return safetensors.numpy.save(dict(tensors))


def _read(file: Path) -> wire.Message:
    try:
        return wire.unpack(file.read_bytes())
    except (FileNotFoundError, MessageError):
        raise DataError(
            f"{file} is missing or damaged. Record the run again or, to audit the server alone, "
            f"delete {file.parent.parent}."
        ) from None
