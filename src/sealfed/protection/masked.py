"""Secure aggregation: lanes under pairwise masks, inside an outer layer that hides their total."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sealfed.base.arrays import Floats
from sealfed.protection import sums
from sealfed.protection.description import Exchange, RoundContext
from sealfed.protection.encoding import lanes
from sealfed.protection.encoding.coder import Coder
from sealfed.protection.masks import Keystream, Masks, Words
from sealfed.protection.requests import MeanRequest, SumRequest
from sealfed.protection.secret import SiteKeys

CHECK_LANES = 2  # They lead each block. A lane has at least 36 bits.


class MaskedChannel(ABC):
    """A `Channel` for one round's sums. A subclass is the outer layer."""

    scheme: ClassVar[str]
    block_size: ClassVar[int]  # In lanes, with the check.

    def __init__(self, keys: SiteKeys, masks: Masks) -> None:
        self._keys, self._masks = keys, masks
        width = self.width(masks.sites)
        self.masked_width: lanes.Width | None = width
        self._spare_bits = 64 - width.bits

    @classmethod
    @abstractmethod
    def width(cls, sites: int) -> lanes.Width: ...

    @classmethod
    def block_count(cls, count: int) -> int:
        return -(-count // (cls.block_size - CHECK_LANES))

    @classmethod
    @abstractmethod
    def sent_lanes(cls, count: int) -> int:
        """How many lanes travel for `count`, with any padding."""

    @classmethod
    def total_over_upload(cls, blocks: int, sites: int) -> float:
        """The ratio of their sizes."""
        return 1.0

    @abstractmethod
    def hide(self, blocks: Iterable[Words], count: int) -> Iterable[bytes]:
        """The parts of an upload, from `count` masked blocks."""

    @abstractmethod
    def reveal(self, parts: Sequence[memoryview]) -> Iterable[Words]:
        """The blocks of a total."""

    def upload(
        self, runs: Iterable[Floats], count: int, check: str, reply_id: str, sites: int
    ) -> bytes:
        self._masks.next_sum()
        parts = self.hide(self._masked(runs, count, check), self.block_count(count))
        return sums.pack_upload(self.scheme, self._keys.id, reply_id, parts, self._masks.sites)

    def open(self, total: bytes, check: str, reply_id: str | None = None) -> Iterator[Floats]:
        message, seed = sums.open_total(total, self._keys.id, reply_id), self._check_seed(check)
        for index, block in enumerate(self.reveal(message.parts)):
            found, expected = self.centred(block), _check(seed, index) * self._masks.sites
            if not np.array_equal(found[:CHECK_LANES], self.centred(expected)):
                raise lanes.CheckError(index)
            yield found[CHECK_LANES:]

    def centred(self, words: Words) -> Floats:
        """The signed integers that the lanes hold, modulo 2^bits. It overwrites `words`."""
        signed = words.view(np.int64)
        signed <<= self._spare_bits
        signed >>= self._spare_bits
        return signed.astype(np.float64)

    def _masked(self, runs: Iterable[Floats], count: int, check: str) -> Iterator[Words]:
        reader, seed = lanes.Reader(runs), self._check_seed(check)
        masks, size = Keystream(self._masks.pairwise()), self.block_size - CHECK_LANES
        for index, start in enumerate(range(0, count, size)):
            block = np.empty(CHECK_LANES + min(size, count - start), np.uint64)
            block[:CHECK_LANES] = _check(seed, index)
            reader.fill(block[CHECK_LANES:].view(np.int64))
            masks.add_to(block)
            yield block

    def _check_seed(self, check: str) -> bytes:
        """It is secret and new for each sum, so no other total can pass for this one."""
        return self._masks.derive(self._keys.derive("check")) + check.encode()


def _check(seed: bytes, index: int) -> Words:
    digest = hashlib.shake_128(seed + index.to_bytes(8)).digest(8 * CHECK_LANES)
    return np.frombuffer(digest, "<u8")


@dataclass(frozen=True)
class MaskedSide:
    """A site's side of a protection that has masks."""

    channel: type[MaskedChannel]
    keys: SiteKeys

    def mean(self, request: MeanRequest, context: RoundContext) -> Exchange[dict[str, Any]]:
        return self._coder(context).mean(request, context)

    def total(self, request: SumRequest, context: RoundContext) -> Exchange[list[float]]:
        return self._coder(context).total(request, context)

    def _coder(self, context: RoundContext) -> Coder:
        return Coder(self.channel(self.keys, context.masks))
