"""The server's whole part in the tuned path. Nothing here can decrypt."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from sealfed.base import wire
from sealfed.base.errors import MessageError
from sealfed.protection.ckks import compact, pool, seal
from sealfed.protection.ckks.parallel_blocks import ParallelBlocks
from sealfed.protection.encoding import lanes
from sealfed.protection.sums import Sum

SCHEME = "ckks"


class CkksSum(Sum):
    def __init__(self, key: str | None, reply_id: str | None, workers: int = 1) -> None:
        super().__init__(SCHEME, key, reply_id)
        self._blocks = ParallelBlocks(workers) if workers > 1 else seal.Blocks()

    def _fold(self, upload: wire.Message) -> None:
        if not upload.parts:
            raise MessageError("The upload holds no ciphertext.")
        if self.sites == lanes.MOST_SITES:
            raise MessageError(f"The sum is full: it takes {lanes.MOST_SITES:,} uploads.")
        if not all(map(compact.is_fresh, upload.parts)):
            raise MessageError("The upload holds a sum of ciphertexts, and not a site's own.")
        self._blocks.add(upload.parts)

    def _parts(self) -> Iterable[bytes]:
        return self._blocks.save()


def add(
    uploads: Iterable[bytes],
    *,
    key_id: str | None = None,
    layout_id: str | None = None,
    on_reject: Callable[[int, MessageError], object] | None = None,
) -> bytes:
    """Add uploads as they come, holding one at a time. It needs no key.

    Large uploads in a list or a tuple are added on every core.

    Args:
        uploads: From `SecretKey.encrypt`, or all from `SecretKey.encrypt_ranges`.
        key_id: The key that the uploads must be under. By default, the first upload's.
        layout_id: The layout that they must have. By default, the first upload's.
        on_reject: Is told the position of each bad upload and why, and the rest are still added.

    Returns:
        The total, for every site to decrypt.

    Raises:
        MessageError: An upload is damaged, repeated or foreign, and there is no `on_reject`.
        FederationError: Only one upload was added, so the total would be that site's update.
    """
    if isinstance(uploads, list | tuple):
        blocks = min(map(len, uploads), default=0) // compact.FRESH_BYTES
        if (workers := pool.workers(blocks)) > 1:
            with suppress(MessageError):  # Adding them one by one tells which is bad.
                return CkksSum(key_id, layout_id, workers).of(uploads)
    total = CkksSum(key_id, layout_id)
    for index, upload in enumerate(uploads):
        try:
            total.add(wire.unpack(upload))
        except MessageError as error:
            if on_reject is None:
                raise MessageError(f"uploads[{index}]: {error}") from None
            on_reject(index, error)
    return total.total()
