"""`secagg`: pairwise masks, and a pad from the sites' secret that hides the total from the server.

It is additive secret sharing with the shares grown from seeds, as in the CKA-LoRA paper's MPCFL.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from sealfed.base import wire
from sealfed.base.errors import MessageError
from sealfed.protection import masked_pricing
from sealfed.protection.description import Adders, Protection, SiteSide
from sealfed.protection.encoding import lanes
from sealfed.protection.masked import MaskedChannel, MaskedSide
from sealfed.protection.masks import LONGEST_BLOCK, Keystream, Words
from sealfed.protection.pricing import Job, Quote
from sealfed.protection.secret import SiteKeys
from sealfed.protection.sums import Sum

SCHEME = "secagg"

_LANE_BYTES = 6
_FREE_LANES = 2048  # A small update gets wider digits if they take no more than this.


class SecAgg(Protection):
    leaks = "no weight, example count or score"
    security_bits = 128  # X25519's. The masks and the pad are AES-256.
    has_masks = True

    def site_side(self, keys: SiteKeys) -> SiteSide:
        return MaskedSide(PaddedChannel, keys)

    def server_side(self, key_id: str) -> Adders:
        return {SCHEME: partial(LaneSum, key_id)}

    def quotes(self, job: Job) -> Iterator[Quote]:
        yield masked_pricing.quote(self, PaddedChannel, job)


class PaddedChannel(MaskedChannel):
    """The first member adds the pad, and every member takes it off the total."""

    scheme, block_size = SCHEME, LONGEST_BLOCK

    @classmethod
    def width(cls, sites: int) -> lanes.Width:
        return lanes.Width.modular(8 * _LANE_BYTES, sites, _FREE_LANES)

    @classmethod
    def sent_lanes(cls, count: int) -> int:
        return count

    def hide(self, blocks: Iterable[Words], count: int) -> Iterator[bytes]:
        pad = Keystream([(1, self._pad_key())] if self._masks.is_first else [])
        for block in blocks:
            pad.add_to(block)
            yield _packed(block, block >> np.uint64(32))

    def reveal(self, parts: Sequence[memoryview]) -> Iterator[Words]:
        pad = Keystream([(-1, self._pad_key())])
        for part in parts:
            low, high = _planes(part)
            block = np.left_shift(high, 32, dtype=np.uint64)
            block |= low
            pad.add_to(block)
            yield block

    def _pad_key(self) -> bytes:
        return self._masks.derive(self._keys.derive("pad"))


class LaneSum(Sum):
    """Adds lanes modulo 2^48. The low halves keep their carries until the total is made."""

    def __init__(self, key_id: str, reply_id: str) -> None:
        super().__init__(SCHEME, key_id, reply_id)
        self._sums: list[tuple[Words, NDArray[np.uint16]]] = []

    def _fold(self, upload: wire.Message) -> None:
        terms = list(map(_planes, upload.parts))
        if not terms:
            raise MessageError("The upload holds no lanes.")
        if not self._sums:
            self._sums = [(low.astype(np.uint64), high.copy()) for low, high in terms]
            return
        if [len(low) for low, _ in terms] != [len(low) for low, _ in self._sums]:
            raise MessageError("The upload has another number of lanes than the others.")
        for (low_sum, high_sum), (low, high) in zip(self._sums, terms, strict=True):
            low_sum += low
            high_sum += high

    def _parts(self) -> Iterable[bytes]:
        return (_packed(low, (low >> 32) + high) for low, high in self._sums)


def _packed(low: Words, high: Words) -> bytes:
    """A block travels as the low 32 bits of each lane, and then the high 16 of each."""
    return b"".join([low.astype("<u4").data, high.astype("<u2").data])


def _planes(part: memoryview) -> tuple[NDArray[np.uint32], NDArray[np.uint16]]:
    count, rest = divmod(len(part), _LANE_BYTES)
    if rest or not 0 < count <= LONGEST_BLOCK:
        raise MessageError(f"A block of {len(part):,} bytes is not one of {SCHEME}.")
    return np.frombuffer(part, "<u4", count), np.frombuffer(part, "<u2", count, 4 * count)


PROTECTION = SecAgg
