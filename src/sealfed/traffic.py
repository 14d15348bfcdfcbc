"""Counts, and can record, every message that the server sends or receives."""

from collections.abc import Callable, Iterator, Sequence

from sealfed import wire
from sealfed.coordinator import Transport
from sealfed.errors import MessageError
from sealfed.protection import clear, plain

Recorder = Callable[[int, str, str, bytes], None]
"""Takes the number of the exchange, "up" or "down", the site and the message."""


class Traffic:
    """A Transport that wraps another."""

    def __init__(self, transport: Transport, record: Recorder | None = None) -> None:
        self._transport, self._record = transport, record
        self._exchanges = 0
        self.bytes = {way: {"ciphertext": 0, "clear": 0, "metadata": 0} for way in ("up", "down")}

    def __call__(self, message: bytes, sites: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        self._exchanges += 1
        self._count("down", sites, message)
        for site, reply in self._transport(message, sites):
            self._count("up", [site], reply)
            yield site, reply

    def total(self, way: str) -> int:
        return sum(self.bytes[way].values())

    def _count(self, way: str, sites: Sequence[str], data: bytes) -> None:
        try:
            message = wire.unpack(data)
            payload = sum(map(len, message.parts))
            scheme = str(message.header.get("scheme"))
            kind = "clear" if scheme.startswith((plain.SCHEME, clear.PREFIX)) else "ciphertext"
        except MessageError:
            payload, kind = 0, "metadata"
        self.bytes[way][kind] += payload * len(sites)
        self.bytes[way]["metadata"] += (len(data) - payload) * len(sites)
        if self._record:
            for site in sites:
                self._record(self._exchanges, way, site, data)
