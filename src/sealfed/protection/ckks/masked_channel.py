"""Masked lanes under CKKS. docs/ckks.md derives the widths."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from sealfed.base.arrays import Floats
from sealfed.protection.ckks import compact, parallel_cipher
from sealfed.protection.ckks.adder import SCHEME
from sealfed.protection.ckks.seal import DEGREE
from sealfed.protection.encoding import lanes
from sealfed.protection.masked import MaskedChannel
from sealfed.protection.masks import Masks, Words
from sealfed.protection.secret import SiteKeys

# Masked lanes are uniform, so their integer total grows as the root of the number of sites.
LANE_BITS = {40: 45, 200: 42, 1000: 40, lanes.MOST_SITES: 36}
SCALE_BITS = {40: 15, 200: 17, 1000: 18, lanes.MOST_SITES: 20}


class MaskedCkksChannel(MaskedChannel):
    scheme, block_size = SCHEME, DEGREE

    def __init__(self, keys: SiteKeys, masks: Masks) -> None:
        super().__init__(keys, masks)
        self._cipher = parallel_cipher.of(keys.keys[SCHEME])

    @classmethod
    def width(cls, sites: int) -> lanes.Width:
        return lanes.Width.modular(lanes.for_sites(LANE_BITS, sites), sites, lanes.PER_BLOCK)

    @classmethod
    def sent_lanes(cls, count: int) -> int:
        return DEGREE * cls.block_count(count)

    @classmethod
    def total_over_upload(cls, blocks: int, sites: int) -> float:
        return compact.total_bytes(blocks, sites) / compact.FRESH_BYTES

    def hide(self, blocks: Iterable[Words], count: int) -> Iterator[bytes]:
        scale = 2.0 ** lanes.for_sites(SCALE_BITS, self._masks.sites)
        return self._cipher.encrypt(map(self._slots, blocks), count, scale)

    def reveal(self, parts: Sequence[memoryview]) -> Iterator[Words]:
        """Rounding removes the noise, from which a key can be recovered."""
        for noisy in self._cipher.decrypt(parts):
            with np.errstate(invalid="ignore"):  # An altered total then fails its check.
                block = np.rint(noisy).astype(np.int64)
            yield block.view(np.uint64)

    def _slots(self, block: Words) -> Floats:
        return lanes.padded(self.centred(block), DEGREE)
