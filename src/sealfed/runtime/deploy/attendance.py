"""Which sites are connected and have accepted the run, and how the server waits for others."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Protocol

from sealfed.runtime.deploy.event_log import EventLog

log = logging.getLogger(__name__)

_PAUSE = 0.05  # Seconds.


class Sessions(Protocol):
    """A `Transport` that knows which sites can be reached."""

    def __call__(self, message: bytes, sites: Sequence[str]) -> Iterable[tuple[str, bytes]]: ...

    def present(self) -> Mapping[str, str | None]:
        """Each such site's session, which is new when it restarts."""


class Attendance:
    def __init__(
        self, mailbox: Sessions, greet: Callable[[list[str]], set[str]], events: EventLog
    ) -> None:
        self._mailbox, self._greet, self._events = mailbox, greet, events
        self._greeted: dict[str, str | None] = {}
        self._admitted: set[str] = set()

    def present(self) -> list[str]:
        return [
            name
            for name, session in self._mailbox.present().items()
            if name in self._admitted and self._greeted.get(name) == session
        ]

    def refresh(self, *, again: bool = False) -> None:
        """Greet each site that is new or has restarted or, with `again`, every site."""
        sessions = self._mailbox.present()
        new = [name for name in sessions if self._greeted.get(name) != sessions[name]]
        asked = sorted({*new, *self.present()}) if again else new
        if again:  # One that is out of reach now is greeted when it is back.
            self._greeted = {n: s for n, s in self._greeted.items() if n in sessions}
        admitted = self._greet(asked) if asked else set()
        for name in new:
            if name in admitted:
                log.info("%s has joined.", name)
            else:
                log.warning("%s did not join. Its own log says why.", name)
        # A greeting that went unanswered, as when the link failed, is sent again.
        unreachable = set(asked) - admitted - self._mailbox.present().keys()
        self._greeted = {
            n: s for n, s in {**self._greeted, **sessions}.items() if n not in unreachable
        }
        self._admitted = self._admitted.difference(asked) | admitted

    def wait(
        self,
        expected: Callable[[], Collection[str]],
        is_enough: Callable[[list[str]], bool],
        patience: float,
        limit: float | None,
    ) -> bool:
        """Wait up to `limit` seconds for enough sites, and then up to `patience` for the rest.

        Returns whether there are enough.
        """
        began, enough_since, has_said = time.monotonic(), None, False
        while True:
            self.refresh()
            present, now = self.present(), time.monotonic()
            if not (missing := sorted(set(expected()).difference(present))):
                return True
            enough_since = enough_since or now if is_enough(present) else None
            if enough_since and now - enough_since >= patience:
                return True
            if not enough_since and limit is not None and now - began > limit:
                return False
            self._events.waiting(missing)
            if not has_said:
                log.info("Waiting for %s.", ", ".join(missing))
                has_said = True
            time.sleep(_PAUSE)
