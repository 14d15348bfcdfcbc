"""The simulated sites that one worker holds, and how they get there without a fork."""

import ctypes
import gc
import json
import logging
import platform
import signal
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

import torch
from threadpoolctl import threadpool_limits

from sealfed.base import parallel
from sealfed.base.errors import DataError
from sealfed.config.settings import Config
from sealfed.learning.dp.account import PrivacyEvent, Spending
from sealfed.protocol.state import State
from sealfed.runtime.local_site import Credentials, LocalSite
from sealfed.runtime.site_host import deterministic
from sealfed.runtime.study import prepare

_MOST_BYTES = 2**23  # Of answers in one batch, so that memory does not grow with the sites.


class Answer(NamedTuple):
    site: str
    reply: bytes
    report: bytes
    log: str  # A JSON list of logger, level and text.


@dataclass(frozen=True)
class Recipe:
    """The arguments from which any process can read a study's data and build its model."""

    config: Config
    given: Mapping[str, Any]


@dataclass(frozen=True)
class Handover:
    """Some sites as they stand between two rounds."""

    recipe: Recipe
    credentials: dict[str, Credentials]
    states: dict[str, State]
    rows: dict[str, str]  # A digest of each one's.
    spent: dict[str, list[PrivacyEvent]]
    spending_file: Path | None


@dataclass
class SiteGroup:
    sites: Mapping[str, LocalSite]
    _message: bytes = b""
    _waiting: deque[str] = field(default_factory=deque)
    _sent_digest: str | None = None

    def answer(self, message: bytes | None, names: Sequence[str]) -> list[Answer]:
        """The first few sites' answers or, with no message, the next few."""
        if message is not None:
            self._message, self._waiting = message, deque(names)
        answers, size = [], 0
        while self._waiting and size < _MOST_BYTES:
            answers.append(self._answer(self.sites[self._waiting.popleft()]))
            size += len(answers[-1].reply) + len(answers[-1].report)
        if closed := [self.sites[a.site] for a in answers if self.sites[a.site].has_closed]:
            for site in closed:  # Its final model moves to the parent, and is not kept twice.
                site.state = State({})
            return_free_memory()
        return answers

    def _answer(self, site: LocalSite) -> Answer:
        before = site.state
        with _captured_log() as records:
            reply = site.handle(self._message)
        # The sites of a round end with one common state, so it is sent once.
        changed = site.state is not before
        is_new = changed and site.digest != self._sent_digest
        self._sent_digest = site.digest if is_new else self._sent_digest
        report = site.report().to_bytes(with_state=changed, with_common=is_new)
        logged = [(record.name, record.levelno, record.getMessage()) for record in records]
        return Answer(site.name, reply, report, json.dumps(logged))


GROUPS: dict[str, SiteGroup] = {}
"""In a worker, by the id of their pool. A fork inherits its own."""


def start_local_worker() -> None:
    # Collecting the parent's garbage can hang, as TenSEAL waits for threads that a fork lacks.
    gc.freeze()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    parallel.end_with_parent()


def return_free_memory() -> None:
    """glibc otherwise keeps what a process has freed, and each fork would copy it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def take_over(pool: str, handover: Handover) -> None:
    threadpool_limits(1)
    with deterministic(), _captured_log():
        draft = prepare(handover.recipe.config, **handover.recipe.given)
        for name, digest in handover.rows.items():
            if name not in draft.local_data.names or draft.local_data.digest(name) != digest:
                raise DataError(
                    f'A worker finds other rows for site "{name}" than this machine does. Put the '
                    "data on a disk that all of them share, at the same path."
                )
        draft.settle(next(iter(handover.states.values())).schema)
    spending = Spending(handover.spending_file, resumed=True)
    if not handover.spending_file:
        spending.entries.update(handover.spent)
    sites = {
        name: LocalSite.moved(credentials, handover.states[name], draft, spending)
        for name, credentials in handover.credentials.items()
    }
    GROUPS[pool] = SiteGroup(sites)


def answer(pool: str, message: bytes | None = None, names: Sequence[str] = ()) -> list[Answer]:
    torch.set_num_threads(1)
    with deterministic():
        return GROUPS[pool].answer(message, names)


def release(pool: str) -> None:
    GROUPS.pop(pool, None)


@contextmanager
def _captured_log() -> Iterator[list[logging.LogRecord]]:
    logger, handler = logging.getLogger("sealfed"), BufferingHandler(sys.maxsize)
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    try:
        yield handler.buffer
    finally:
        logger.handlers, logger.propagate = before
