"""The server's requests, and what each site last said of its keys and its state."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from sealfed.base import wire
from sealfed.base.errors import MessageError
from sealfed.protocol.outcome import RoundOutcome

log = logging.getLogger(__name__)

Transport = Callable[[bytes, Sequence[str]], Iterable[tuple[str, bytes]]]
"""Sends one message to some sites, and gives their replies one at a time. Some may never come."""


@dataclass(frozen=True)
class SiteStatus:
    key: str | None  # The id of the sites' keys that it holds.
    round: int  # After which its state is. Before the opening, -1.
    digest: str | None  # Of that state, under those keys.


class Messenger:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.statuses: dict[str, SiteStatus] = {}
        self.retired_keys: set[str] = set()

    def ask(
        self, message: bytes, sites: Sequence[str], outcome: RoundOutcome, topic: str | None = None
    ) -> Iterator[tuple[str, wire.Message]]:
        """The first whole reply of each site that answers this very message and takes part.

        A reply may also name `topic`, which this message shares with those sent to other sites.
        """
        reply_id, waiting = wire.id_of(message), set(sites)
        for site, data in self._transport(message, sites) if sites else ():
            try:
                if site not in waiting:
                    raise MessageError("The reply was sent twice, or unasked.")
                reply = wire.unpack(data)
                if reply.field("topic", str) not in (reply_id, topic):
                    raise MessageError("The reply belongs to another round or step.")
                if "holds" in reply.header:
                    self._note(site, reply)
            except MessageError as error:
                reject(site, error, outcome)
                continue
            waiting.remove(site)
            if reply.kind == "out":
                outcome.abstained.add(site)
            elif reply.kind != "behind":
                yield site, reply

    def _note(self, site: str, reply: wire.Message) -> None:
        has_keys = reply.header.get("key") is not None
        key, digest = (reply.field(name, str) if has_keys else None for name in ("key", "digest"))
        self.statuses[site] = SiteStatus(key, reply.field("holds", int), digest)
        self.retired_keys.update(map(str, reply.field("retired", list)))


def reject(site: str, error: MessageError, outcome: RoundOutcome) -> None:
    outcome.rejected[site] = str(error)
    log.warning("%s: a message from %s was rejected. %s", outcome.name, site, error)
