"""What every running sum on the server checks, whatever its uploads hold."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from sealfed.base import wire
from sealfed.base.errors import FederationError, MessageError

_MISMATCHES = {
    "scheme": "The upload was made with another protection.",
    "key": "The upload was made under another key.",
    "topic": "The upload belongs to another round or layout.",
}


class Sum(ABC):
    """Folds uploads in one at a time. An upload that is refused leaves the sum as it was.

    A key or topic of None is taken from the first upload.
    """

    def __init__(self, scheme: str, key: str | None, reply_id: str | None) -> None:
        self.sites = 0
        self._header: dict[str, Any] = {"scheme": scheme, "key": key, "topic": reply_id}
        self._least = 1
        self._seen: set[str] = set()

    def add(self, upload: wire.Message) -> None:
        if upload.kind != "upload":
            raise MessageError(f'Expected an upload, but got a "{upload.kind}" message.')
        header = {name: upload.field(name, str) for name in _MISMATCHES}
        for name, mismatch in _MISMATCHES.items():
            if self._header[name] not in (None, header[name]):
                raise MessageError(mismatch)
        # No two encryptions are alike, but two sites' plaintexts can be.
        if header["key"] and upload.id in self._seen:
            raise MessageError("The upload was sent twice.")
        least = upload.field("least", int)
        self._fold(upload)
        self._seen.add(upload.id)
        self._header, self._least = header, max(self._least, least)
        self.sites += 1

    def total(self) -> bytes:
        if self.sites < self._least:
            raise FederationError(
                f"A sum needs at least {self._least} upload(s), and this one has {self.sites}. "
                "One site's update is never released as a mean."
            )
        return wire.pack("total", self._header | {"sites": self.sites}, self._parts())

    def of(self, uploads: Iterable[bytes]) -> bytes:
        """Add them all, and give the total."""
        for upload in uploads:
            self.add(wire.unpack(upload))
        return self.total()

    @abstractmethod
    def _fold(self, upload: wire.Message) -> None:
        """Add the upload's parts, or raise MessageError and change nothing."""

    @abstractmethod
    def _parts(self) -> Iterable[bytes]:
        """The parts of the total."""


def pack_upload(
    scheme: str, key: str, reply_id: str, parts: Iterable[bytes], least: int = 2, **more: float
) -> bytes:
    """Build an upload, which asks to be released only in a sum of at least `least`."""
    header = {"scheme": scheme, "key": key, "topic": reply_id, "least": least}
    return wire.pack("upload", header | more, parts)


def open_total(total: bytes, key: str, reply_id: str | None = None) -> wire.Message:
    message = wire.unpack(total, "total")
    if message.field("key", str) != key:
        raise MessageError("The total was made under another key.")
    if reply_id not in (None, message.field("topic", str)):
        raise MessageError("The total belongs to another round or layout.")
    return message
