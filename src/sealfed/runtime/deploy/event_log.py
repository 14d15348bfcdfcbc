"""A party's dated record of every event and message, and the state that `sealfed status` reads."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sealfed import __version__
from sealfed.base import wire
from sealfed.base.errors import MessageError, explain
from sealfed.base.files import writing
from sealfed.output import terminal
from sealfed.output.run_folder import write_json
from sealfed.output.status import LOG, STATUS
from sealfed.runtime.deploy.identities import SERVER

_LONGEST_KIND = 40


class EventLog:
    """Without a folder, it keeps nothing."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._status: dict[str, Any] = {}

    @contextmanager
    def recording(self, name: str, fingerprint: str, rounds: int) -> Iterator[None]:
        """Record a process from start to end, with all that this thread logs meanwhile."""
        role, logger = "server" if name == SERVER else "site", logging.getLogger("sealfed")
        logger.setLevel(logger.level or logging.INFO)
        logger.addHandler(handler := _ThreadHandler(self))
        try:
            logger.info("sealfed %s starts as %s. Fingerprint: %s", __version__, name, fingerprint)
            facts = {"role": role, "name": name, "release": __version__, "started": _now()}
            self._set(**facts, fingerprint=fingerprint, rounds=rounds, state="waiting")
            yield
        except BaseException as error:
            cause = explain(error) if isinstance(error, Exception) else "It was told to stop."
            with suppress(OSError):
                self.write(f"Stopped: {cause}")
                self._set(state="stopped", error=cause)
            raise
        else:
            self.write("Finished.")
            self._set(state="finished", waiting_for=[])
        finally:
            logger.removeHandler(handler)

    def waiting(self, parties: Sequence[str]) -> None:
        self._set(state="waiting", waiting_for=list(parties))

    def running(self) -> None:
        self._set(state="running", waiting_for=[])

    def sent(self, data: bytes, peers: Sequence[str]) -> None:
        """Call this first, so that nothing leaves without a record."""
        if self._folder and peers:
            described = _described(data)
            self.write(*(f"sent {described} to {peer}" for peer in peers))

    def received(self, data: bytes, peer: str) -> None:
        if self._folder:
            self.write(f"received {_described(data)} from {peer}")

    def write(self, *events: str) -> None:
        """Each event takes one line, so that no text from another party can forge an entry."""
        if self._folder:
            lines = [" ".join([_now(), *terminal.visible(each).splitlines()]) for each in events]
            with writing(path := self._folder / LOG), path.open("a", encoding="utf-8") as file:
                print(*lines, sep="\n", file=file)

    def _set(self, **changes: Any) -> None:
        if self._folder and self._status != self._status | changes:
            self._status |= changes
            write_json(self._folder / STATUS, self._status)


class _ThreadHandler(logging.Handler):
    """Several parties may run in one process, each in its own thread."""

    def __init__(self, events: EventLog) -> None:
        super().__init__()
        self._events, self._thread = events, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            self._events.write(record.getMessage())


def _described(data: bytes) -> str:
    try:
        message = wire.unpack(data)
    except MessageError:
        return f"a malformed message, {len(data)} bytes,"
    scheme = message.header.get("scheme")
    kind = f"{message.kind}/{scheme}" if scheme else message.kind
    return f"{kind[:_LONGEST_KIND]!r}, {len(data)} bytes,"


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
