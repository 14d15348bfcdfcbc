"""Simulated sites on several cores. Each worker is a fork that takes over some of the sites.

The sites that stay behind in this process mirror them, for checkpoints and results.
"""

import json
import logging
import multiprocessing
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from sealfed.base.errors import SealfedError, WriteError, explain
from sealfed.config.registry import plugin_parts
from sealfed.learning.dp.account import PrivacyEvent
from sealfed.protocol.state import State
from sealfed.runtime.site_host import SiteHost

_WORTH_A_FORK = 0.3  # Seconds of the sites' work, after which the rest is handed to workers.
_TOO_SMALL_FOR_THREADS, _TOO_LARGE_FOR_WORKERS = 10**6, 5 * 10**8  # Parameters.
_OF_SITE = ("shared_values", "clear_values")
_OF_WORK = ("own_scores", "federation_scores", "figures")


class WorkerPool:
    def __init__(self, home: SiteHost) -> None:
        self._host, self._workers, self._patience = home, 1, _WORTH_A_FORK
        self._processes: list[Any] = []
        self._lines: dict[str, Connection] = {}
        self._commons: dict[Connection, State] = {}

    @contextmanager
    def at_work(self) -> Iterator[int]:
        """Each site gets one thread, however many workers there are, so results do not vary."""
        threads, workers = torch.get_num_threads(), self._wanted()
        if workers is None:
            yield 1
            return
        self._workers = workers
        self._patience = 0 if self._host.study.config.train.workers else _WORTH_A_FORK
        torch.set_num_threads(1)
        try:
            with threadpool_limits(1):
                yield self._workers
        finally:
            torch.set_num_threads(threads)
            for process in self._processes:
                process.kill()
                process.join()
            self._workers, self._processes, self._lines, self._commons = 1, [], {}, {}

    def deliver(self, message: bytes, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Replies come in the order of `names`, so the server's sums do not vary either."""
        for index, name in enumerate(names):
            if self._workers > 1 and self._patience <= 0:
                yield from self._delegate(message, names[index:])
                return
            site, started = self._host.sites[name], time.perf_counter()
            reply = site.handle(message)
            self._patience -= time.perf_counter() - started
            if site.failure and (site.opening or isinstance(site.failure, WriteError)):
                raise site.failure
            yield name, reply

    def _wanted(self) -> int | None:
        """How many workers to use. None leaves the cores to torch's own threads."""
        study, cores = self._host.study, torch.get_num_threads()
        config, sites = study.config, len(study.sites)
        if study.trainer.device.type != "cpu":
            return None
        # Measuring the error takes every site's values in one process.
        most = sites if _can_fork() and not config.eval.error else 1
        if config.train.workers:
            return min(config.train.workers, most)
        size = sum(parameter.numel() for parameter in study.trainer.model.parameters())
        keeps_all_busy = config.fraction * most >= cores and size < _TOO_LARGE_FOR_WORKERS
        if not keeps_all_busy and size > _TOO_SMALL_FOR_THREADS:
            return None
        # A user's code may count on its side effects, which a fork would lose.
        names = config.model.name or "", config.method.name
        if self._host.draft.from_python or any(map(plugin_parts, names)):
            return None
        return min(cores, most)

    def _delegate(self, message: bytes, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        if not self._processes:
            self._fork()
        owed: dict[Connection, deque[str]] = {}
        for name in names:
            owed.setdefault(self._lines[name], deque()).append(name)
        replies: dict[str, bytes] = {}
        try:
            for line, queue in owed.items():
                line.send_bytes(json.dumps(list(queue)).encode())
                line.send_bytes(message)
            for name in names:
                while name not in replies:
                    ready = wait([line for line in owed if owed[line]])
                    for line in filter(ready.__contains__, owed):
                        sender = owed[line].popleft()
                        replies[sender] = line.recv_bytes()
                        self._mirror(sender, line)
                yield name, replies.pop(name)
        except (EOFError, ConnectionError):
            raise SealfedError(
                "A worker process died, as one does when memory runs out. Lower train.workers."
            ) from None

    def _fork(self) -> None:
        sizes = {name: len(site.train) for name, site in self._host.study.sites.items()}
        if self._host.study.config.train.steps:
            sizes = dict.fromkeys(sizes, 1)
        shares: list[list[str]] = [[] for _ in range(self._workers)]
        loads = [0] * self._workers
        for name in sorted(sizes, key=lambda name: -sizes[name]):
            lightest = loads.index(min(loads))
            shares[lightest].append(name)
            loads[lightest] += sizes[name]
        context = multiprocessing.get_context("fork")
        for names in shares:
            ours, theirs = context.Pipe()
            self._lines |= dict.fromkeys(names, ours)
            process = context.Process(target=self._serve, args=[theirs], daemon=True)
            process.start()
            self._processes.append(process)
            theirs.close()

    def _serve(self, line: Connection) -> None:
        """A worker's whole life. It ends when its parent does, by finding the line closed."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for other in self._lines.values():
            other.close()
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        logger, notes = logging.getLogger("sealfed"), BufferingHandler(sys.maxsize)
        logger.handlers, logger.propagate = [notes], False
        home, sent = self._host, None
        with suppress(EOFError, ConnectionError):
            while True:
                names, message = json.loads(line.recv_bytes()), line.recv_bytes()
                for name in names:
                    site, before = home.sites[name], home.sites[name].state
                    home.run_log.timer.seconds = dict.fromkeys(home.run_log.timer.seconds, 0.0)
                    line.send_bytes(site.handle(message))
                    changed = site.state is not before
                    is_new = changed and site.digest != sent
                    line.send_bytes(self._report(name, changed, is_new, notes.buffer))
                    notes.flush()
                    if is_new:
                        sent = site.digest
                        line.send_bytes(site.state.common_bytes())
                    if changed:
                        line.send_bytes(site.state.personal_bytes())

    def _report(
        self, name: str, changed: bool, is_new: bool, notes: list[logging.LogRecord]
    ) -> bytes:
        home, site = self._host, self._host.sites[name]
        report: dict[str, Any] = {
            "changed": changed,
            "is_new": is_new,
            "rounds_trained": site.state.rounds_trained,
            "failure": site.failure and explain(site.failure),
            "cannot_write": isinstance(site.failure, WriteError),
            "seconds": home.run_log.timer.seconds,
            "spent": home.spending.entries[name],
            "notes": [(note.name, note.levelno, note.getMessage()) for note in notes],
            "site": {key: getattr(site, key) for key in _OF_SITE},
            "work": {key: getattr(home.work[name], key) for key in _OF_WORK if changed},
        }
        return json.dumps(report).encode()

    def _mirror(self, name: str, line: Connection) -> None:
        home, site, report = self._host, self._host.sites[name], json.loads(line.recv_bytes())
        if report["cannot_write"]:
            raise WriteError(report["failure"])
        if report["is_new"]:
            self._commons[line] = State({}).with_common(line.recv_bytes())
        if report["changed"]:
            state = replace(self._commons[line], rounds_trained=report["rounds_trained"])
            site.state = state.with_personal(line.recv_bytes())
        site.failure = SealfedError(report["failure"]) if report["failure"] else None
        vars(site).update(report["site"])
        vars(home.work[name]).update(report["work"])
        home.spending.entries[name] = [PrivacyEvent(*use) for use in report["spent"]]
        for phase, seconds in report["seconds"].items():
            home.run_log.timer.seconds[phase] += seconds / self._workers
        for logger, level, text in report["notes"]:
            logging.getLogger(logger).log(level, "%s", text)


def _can_fork() -> bool:
    """Elsewhere system libraries do not survive a fork, and nor does autograd beside a GPU."""
    is_worker = multiprocessing.current_process().daemon
    return sys.platform == "linux" and not is_worker and not torch.accelerator.is_available()
