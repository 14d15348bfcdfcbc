"""The server's mailbox: which sites are connected, their pending requests, and their replies.

It knows no HTTP. The coordinator calls it as a `Transport`, and HTTP handlers call the rest.
"""

import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

from sealfed.config.settings import DeployConfig
from sealfed.runtime.deploy.event_log import EventLog

CHUNK, FIRST_CHUNK = 2**21, "first chunk"
SMALL_REPLY, LARGEST_REPLY = 2**18, 2**34
SESSION_HEADER, ROSTER_HEADER = "x-sealfed-session", "x-sealfed-roster"

_POLL_SECONDS = 2.0  # How long a long poll waits.
_FEWEST_REPLIES_HELD = 2  # Whatever their size, one can arrive while another is added.


class RequestExpired(Exception):
    """The server no longer wants a reply to this request, or never sent it."""


@dataclass
class _PendingRequest:
    message: bytes
    deadline: float
    # Only its recipient is told this, so no other site can read it or answer in its name.
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    reply: bytearray | None = None
    received: int = 0
    is_read: bool = False  # The site has said so, and its next poll is for the request after.
    queued_since: float | None = None  # While its reply waits for room, its clock is stopped.

    @property
    def answered(self) -> bool:
        return self.reply is not None and self.received == len(self.reply)

    @property
    def is_new(self) -> bool:
        return not (self.is_read or self.answered)

    @property
    def overdue(self) -> bool:
        return (self.queued_since or time.monotonic()) > self.deadline


@dataclass
class _SiteState:
    session: str | None = None
    last_seen: float = -float("inf")
    late: bool = False  # Still working on a request whose deadline has passed.
    request: _PendingRequest | None = None


class Mailbox:
    def __init__(
        self, sites: Collection[str], config: DeployConfig, events: EventLog | None = None
    ) -> None:
        self._events = events or EventLog()
        self._sites, self._config = {name: _SiteState() for name in sorted(sites)}, config
        self._pending: dict[str, _PendingRequest] = {}
        self._changed, self._open = threading.Condition(), True

    def __call__(self, message: bytes, sites: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        deadline = time.monotonic() + self._config.deadline
        with self._changed:
            waiting = {n: _PendingRequest(message, deadline) for n in sites if self._is_present(n)}
            self._events.sent(message, list(waiting))
            for name, request in waiting.items():
                self._sites[name].request = self._pending[request.token] = request
            self._changed.notify_all()
        try:
            while (ready := self._next_reply(waiting)) is not None:
                self._events.received(reply := cast(bytes, waiting[ready].reply), ready)
                yield ready, reply
                del reply
                self._discard(ready, waiting)
        finally:
            for name in list(waiting):
                self._discard(name, waiting)

    def present(self) -> dict[str, str | None]:
        """Each site that can take a message, with its session, which is new when it restarts."""
        with self._changed:
            return {
                name: site.session for name, site in self._sites.items() if self._is_present(name)
            }

    def close(self) -> None:
        with self._changed:
            self._open = False
            self._changed.notify_all()

    def heartbeat(self, name: str, session: str, starting: bool) -> bool:
        """Record that a site is alive. False if a newer process has replaced this session."""
        with self._changed:
            site = self._sites[name]
            if site.session != session:
                if site.session is not None and not starting:
                    return False
                site.session, site.request = session, None
                self._changed.notify_all()
            site.last_seen = time.monotonic()
            return True

    def mark_read(self, token: str) -> None:
        if request := self._pending.get(token):
            request.is_read = True

    def poll(self, name: str) -> tuple[str, bytes] | None:
        """Wait briefly for a site's next request, and return its token and message."""
        site = self._sites[name]
        with self._changed:
            session, site.late = site.session, False
            self._long_poll(lambda: site.request is not None and site.request.is_new)
            if site.session != session or site.request is None or not site.request.is_new:
                return None
            return site.request.token, site.request.message

    def read(self, token: str, start: int) -> bytes:
        """One chunk of a request."""
        return bytes(memoryview(self._request(token).message)[start : start + CHUNK])

    def write(self, token: str, size: int, start: int, chunk: bytes) -> bool:
        """Take part of a reply, in order. False if there is no room for it yet."""
        with self._changed:
            request = self._request(token)
            if request.reply is None:
                if not 0 < size <= LARGEST_REPLY:
                    raise RequestExpired
                request.queued_since = request.queued_since or time.monotonic()
                self._long_poll(lambda: self._has_room(size) or token not in self._pending)
                if self._request(token).reply is None and not self._has_room(size):
                    return False
                if request.reply is None:
                    request.deadline += time.monotonic() - request.queued_since
                    request.reply, request.queued_since = bytearray(size), None
            if not 0 <= start <= request.received or start + len(chunk) > len(request.reply):
                raise RequestExpired
            # A chunk is sent again if its acknowledgement was lost.
            if start == request.received and chunk:
                request.reply[start : start + len(chunk)] = chunk
                request.received += len(chunk)
                if request.answered:
                    self._changed.notify_all()
            return True

    def _next_reply(self, waiting: dict[str, _PendingRequest]) -> str | None:
        with self._changed:
            while True:
                for name, request in list(waiting.items()):
                    if request.answered:
                        return name
                    site, overdue = self._sites[name], request.overdue
                    if site.request is not request or not self._is_present(name) or overdue:
                        site.late = overdue and site.request is request
                        self._discard(name, waiting)
                if not waiting:
                    return None
                self._changed.wait(0.25)

    def _discard(self, name: str, waiting: dict[str, _PendingRequest]) -> None:
        with self._changed:
            request = self._pending.pop(waiting.pop(name).token)
            if self._sites[name].request is request:
                self._sites[name].request = None
            request.reply = None
            self._changed.notify_all()

    def _is_present(self, name: str) -> bool:
        site = self._sites[name]
        return time.monotonic() - site.last_seen < self._config.silence and not site.late

    def _has_room(self, size: int) -> bool:
        held = [
            len(request.reply) for request in self._pending.values() if request.reply is not None
        ]
        budget = self._config.upload_memory * 1e6
        return len(held) < _FEWEST_REPLIES_HELD or sum(held) + size <= budget

    def _long_poll(self, ready: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: ready() or not self._open, _POLL_SECONDS)

    def _request(self, token: str) -> _PendingRequest:
        if (request := self._pending.get(token)) is None:
            raise RequestExpired
        return request
