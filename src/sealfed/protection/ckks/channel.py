"""Lanes under one shared CKKS key."""

from collections.abc import Iterable, Iterator

from sealfed.base.arrays import Floats
from sealfed.protection import sums
from sealfed.protection.ckks import parallel_cipher
from sealfed.protection.ckks.adder import SCHEME
from sealfed.protection.encoding import lanes
from sealfed.protection.secret import SiteKeys


class CkksChannel:
    """With no masks, so whoever has the key can read any one upload."""

    masked_width: lanes.Width | None = None

    def __init__(self, keys: SiteKeys) -> None:
        self._cipher, self._key_id = parallel_cipher.of(keys.keys[SCHEME]), keys.id

    def upload(
        self, runs: Iterable[Floats], count: int, check: str, reply_id: str, sites: int
    ) -> bytes:
        blocks = lanes.to_blocks(runs, count, check)
        parts = self._cipher.encrypt(blocks, lanes.block_count(count), lanes.scale(sites))
        return sums.pack_upload(SCHEME, self._key_id, reply_id, parts, least=min(sites, 2))

    def open(self, total: bytes, check: str, reply_id: str | None = None) -> Iterator[Floats]:
        message = sums.open_total(total, self._key_id, reply_id)
        blocks = self._cipher.decrypt(message.parts)
        return lanes.from_blocks(blocks, message.field("sites", int), check)
