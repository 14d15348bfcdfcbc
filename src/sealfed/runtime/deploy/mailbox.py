"""The server's post room: who is there, what waits for each site, and the replies as they arrive.

It knows no HTTP. The coordinator calls it as a `Transport`, and request threads call the rest.
"""

import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from sealfed.config.settings import DeployConfig

CHUNK = 2**21
LARGEST_REPLY = 2**34
SESSION_HEADER = "x-sealfed-session"

_HOLD = 2.0  # Seconds for which a request waits for news.
# Large replies are let in two at a time, so memory does not grow with the sites.
_AT_ONCE, _FREE_BYTES = 2, 2**25


class Gone(Exception):
    """The message is no longer wanted, or never was."""


@dataclass
class _PendingRequest:
    message: bytes
    # Only its addressee is told this, so no other site can read it or answer in its name.
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    reply: bytearray | None = None
    received: int = 0

    @property
    def answered(self) -> bool:
        return self.reply is not None and self.received == len(self.reply)


@dataclass
class _Connection:
    session: str | None = None
    heard: float = -float("inf")
    late: bool = False  # Still at work on a message whose deadline has passed.
    letter: _PendingRequest | None = None


class Mailbox:
    def __init__(self, sites: Collection[str], config: DeployConfig) -> None:
        self._seats, self._config = {name: _Connection() for name in sorted(sites)}, config
        self._letters: dict[str, _PendingRequest] = {}
        self._news, self._open = threading.Condition(), True

    def __call__(self, message: bytes, sites: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        with self._news:
            waiting = {name: _PendingRequest(message) for name in sites if self._is_here(name)}
            for name, letter in waiting.items():
                self._seats[name].letter = self._letters[letter.token] = letter
            self._news.notify_all()
        deadline = time.monotonic() + self._config.deadline
        try:
            while (ready := self._next_reply(waiting, deadline)) is not None:
                yield ready, waiting[ready].reply  # type: ignore[misc]
                self._withdraw(ready, waiting)
        finally:
            for name in list(waiting):
                self._withdraw(name, waiting)

    def present(self) -> dict[str, str | None]:
        """Each site that can take a message, with its session, which is new when it restarts."""
        with self._news:
            return {name: seat.session for name, seat in self._seats.items() if self._is_here(name)}

    def close(self) -> None:
        with self._news:
            self._open = False
            self._news.notify_all()

    def hear(self, name: str, session: str, starting: bool) -> bool:
        """Note a request. False if a newer process has taken this site's seat."""
        with self._news:
            seat = self._seats[name]
            if seat.session != session:
                if seat.session is not None and not starting:
                    return False
                seat.session, seat.letter = session, None
                self._news.notify_all()
            seat.heard = time.monotonic()
            return True

    def collect(self, name: str) -> tuple[str, int] | None:
        """The token and the length of the message that waits for a site."""
        seat = self._seats[name]
        with self._news:
            session, seat.late = seat.session, False
            self._hold(lambda: seat.letter is not None and not seat.letter.answered)
            if seat.session != session or seat.letter is None or seat.letter.answered:
                return None
            return seat.letter.token, len(seat.letter.message)

    def read(self, token: str, start: int) -> bytes:
        return bytes(memoryview(self._letter(token).message)[start : start + CHUNK])

    def write(self, token: str, size: int, start: int, chunk: bytes) -> bool:
        """Take part of a reply, in order. False if there is no room for it yet."""
        with self._news:
            letter = self._letter(token)
            if letter.reply is None:
                if not 0 < size <= LARGEST_REPLY:
                    raise Gone
                self._hold(lambda: self._has_room(size) or token not in self._letters)
                if self._letter(token).reply is None and not self._has_room(size):
                    return False
                letter.reply = letter.reply or bytearray(size)
            if not 0 <= start <= letter.received or start + len(chunk) > len(letter.reply):
                raise Gone
            # A chunk comes again if its receipt was lost.
            if start == letter.received and chunk:
                letter.reply[start : start + len(chunk)] = chunk
                letter.received += len(chunk)
                if letter.answered:
                    self._news.notify_all()
            return True

    def _next_reply(self, waiting: dict[str, _PendingRequest], deadline: float) -> str | None:
        with self._news:
            while True:
                for name, letter in list(waiting.items()):
                    if letter.answered:
                        return name
                    seat, overdue = self._seats[name], time.monotonic() > deadline
                    if seat.letter is not letter or not self._is_here(name) or overdue:
                        seat.late = overdue and seat.letter is letter
                        self._withdraw(name, waiting)
                if not waiting:
                    return None
                self._news.wait(0.25)

    def _withdraw(self, name: str, waiting: dict[str, _PendingRequest]) -> None:
        with self._news:
            letter = self._letters.pop(waiting.pop(name).token)
            if self._seats[name].letter is letter:
                self._seats[name].letter = None
            letter.reply = None
            self._news.notify_all()

    def _is_here(self, name: str) -> bool:
        seat = self._seats[name]
        return time.monotonic() - seat.heard < self._config.silence and not seat.late

    def _has_room(self, size: int) -> bool:
        held = [len(letter.reply) for letter in self._letters.values() if letter.reply is not None]
        return len(held) < _AT_ONCE or sum(held) + size <= _FREE_BYTES

    def _hold(self, ready: Callable[[], bool]) -> None:
        self._news.wait_for(lambda: ready() or not self._open, _HOLD)

    def _letter(self, token: str) -> _PendingRequest:
        if (letter := self._letters.get(token)) is None:
            raise Gone
        return letter
