"""The server's whole part in the tuned path. Nothing here can decrypt."""

from collections.abc import Callable, Iterable

from sealfed.base import wire
from sealfed.base.errors import MessageError
from sealfed.protection.ckks import seal
from sealfed.protection.encoding import lanes
from sealfed.protection.sums import Sum

SCHEME = "ckks"


class CkksSum(Sum):
    def __init__(self, key: str | None, topic: str | None) -> None:
        super().__init__(SCHEME, key, topic)
        self._blocks = seal.Blocks()

    def _fold(self, upload: wire.Message) -> None:
        if not upload.parts:
            raise MessageError("The upload holds no ciphertext.")
        if self.sites == lanes.MOST_SITES:
            raise MessageError(f"The sum is full: it takes {lanes.MOST_SITES:,} uploads.")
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

    A damaged, repeated or foreign upload raises a MessageError that gives its position. With
    `on_reject`, it is reported there instead and the others are still added. Uploads must match
    `key_id` and `layout_id` where these are given, and otherwise the first upload.
    """
    total = CkksSum(key_id, layout_id)
    for index, upload in enumerate(uploads):
        try:
            total.add(wire.unpack(upload))
        except MessageError as error:
            if on_reject is None:
                raise MessageError(f"uploads[{index}]: {error}") from None
            on_reject(index, error)
    return total.total()
