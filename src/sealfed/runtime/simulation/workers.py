"""Simulated sites on several cores. Each worker is a fork that takes over some of the sites."""

import gc
import json
import logging
import multiprocessing
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from sealfed.base.errors import SealfedError
from sealfed.protocol.state import State
from sealfed.runtime.local_site import LocalSite, SiteReport
from sealfed.runtime.site_host import SiteHost

_WORTH_A_FORK = 0.3  # Seconds of the sites' work, after which the rest is handed to workers.
_TOO_SMALL_FOR_THREADS, _TOO_LARGE_FOR_WORKERS = 10**6, 5 * 10**8  # Parameters.


class WorkerPool:
    """Delivers the server's messages to the sites, and their reports to the host."""

    def __init__(self, host: SiteHost, sites: Mapping[str, LocalSite]) -> None:
        self._host, self._sites = host, sites
        self.are_observed = False  # An observer of every site's values needs them in one process.
        self._workers, self._seconds_to_fork = 1, _WORTH_A_FORK
        self._processes: list[Any] = []
        self._pipes: dict[str, Connection] = {}
        self._last_states: dict[Connection, State] = {}

    @contextmanager
    def running(self) -> Iterator[int]:
        """Each site gets one thread, however many workers there are, so results do not vary."""
        threads, workers = torch.get_num_threads(), self._wanted()
        if workers is None:
            yield 1
            return
        self._workers = workers
        self._seconds_to_fork = 0 if self._host.study.config.train.workers else _WORTH_A_FORK
        torch.set_num_threads(1)
        try:
            with threadpool_limits(1):
                yield self._workers
        finally:
            torch.set_num_threads(threads)
            for process in self._processes:
                process.kill()
                process.join()
            self._workers, self._processes, self._pipes, self._last_states = 1, [], {}, {}

    def deliver(self, message: bytes, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Replies come in the order of `names`, so the server's sums do not vary either."""
        for index, name in enumerate(names):
            if self._workers > 1 and self._seconds_to_fork <= 0:
                yield from self._delegate(message, names[index:])
                return
            site, started = self._sites[name], time.perf_counter()
            reply = site.handle(message)
            self._seconds_to_fork -= time.perf_counter() - started
            self._host.receive(name, site.report())
            yield name, reply

    def _wanted(self) -> int | None:
        """How many workers to use. None leaves the cores to torch's own threads."""
        study, cores = self._host.study, torch.get_num_threads()
        config = study.config
        if study.trainer.device.type != "cpu":
            return None
        most = len(self._sites) if _can_fork() and not self.are_observed else 1
        if config.train.workers:
            return min(config.train.workers, most)
        size = sum(parameter.numel() for parameter in study.trainer.model.parameters())
        keeps_all_busy = config.fraction * most >= cores and size < _TOO_LARGE_FOR_WORKERS
        if not keeps_all_busy and size > _TOO_SMALL_FOR_THREADS:
            return None
        # A user's code may count on its side effects, which a fork would lose.
        if self._host.draft.from_python or config.plugins():
            return None
        return min(cores, most)

    def _delegate(self, message: bytes, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        if not self._processes:
            self._fork()
        pending: dict[Connection, deque[str]] = {}
        for name in names:
            pending.setdefault(self._pipes[name], deque()).append(name)
        replies: dict[str, bytes] = {}
        try:
            for pipe, queue in pending.items():
                pipe.send_bytes(json.dumps(list(queue)).encode())
                pipe.send_bytes(message)
            for name in names:
                while name not in replies:
                    ready = wait([pipe for pipe in pending if pending[pipe]])
                    for pipe in filter(ready.__contains__, pending):
                        sender = pending[pipe].popleft()
                        replies[sender] = self._receive(sender, pipe)
                yield name, replies.pop(name)
        except (EOFError, ConnectionError):
            raise SealfedError(
                "A worker process died, as one does when memory runs out. Lower train.workers."
            ) from None

    def _receive(self, name: str, pipe: Connection) -> bytes:
        reply, data, records = pipe.recv_bytes(), pipe.recv_bytes(), json.loads(pipe.recv_bytes())
        for logger, level, text in records:
            logging.getLogger(logger).log(level, "%s", text)
        before = self._host.reports[name].state
        report = SiteReport.from_bytes(data, before, self._last_states.get(pipe, State({})))
        if report.state is not before:
            self._last_states[pipe] = report.state
        self._host.receive(name, report, self._workers)
        return reply

    def _fork(self) -> None:
        sizes = {name: len(site.train) for name, site in self._host.study.sites.items()}
        if self._host.study.config.train.steps:
            sizes = dict.fromkeys(sizes, 1)
        groups: list[list[str]] = [[] for _ in range(self._workers)]
        loads = [0] * self._workers
        for name in sorted(sizes, key=lambda name: -sizes[name]):
            lightest = loads.index(min(loads))
            groups[lightest].append(name)
            loads[lightest] += sizes[name]
        context = multiprocessing.get_context("fork")
        for names in groups:
            ours, theirs = context.Pipe()
            self._pipes |= dict.fromkeys(names, ours)
            process = context.Process(target=self._work, args=[theirs], daemon=True)
            process.start()
            self._processes.append(process)
            theirs.close()

    def _work(self, pipe: Connection) -> None:
        """Worker loop. Exits when the pipe closes."""
        # Collecting the parent's garbage can hang, as TenSEAL waits for threads that a fork lacks.
        gc.freeze()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for other in self._pipes.values():
            other.close()
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        logger, records = logging.getLogger("sealfed"), BufferingHandler(sys.maxsize)
        logger.handlers, logger.propagate = [records], False
        sent_digest = None
        with suppress(EOFError, ConnectionError):
            while True:
                names, message = json.loads(pipe.recv_bytes()), pipe.recv_bytes()
                for site in map(self._sites.__getitem__, names):
                    before = site.state
                    pipe.send_bytes(site.handle(message))
                    # The sites of a round end with one common state, so it is sent once.
                    changed = site.state is not before
                    is_new = changed and site.digest != sent_digest
                    sent_digest = site.digest if is_new else sent_digest
                    pipe.send_bytes(site.report().to_bytes(with_state=changed, with_common=is_new))
                    logged = [(r.name, r.levelno, r.getMessage()) for r in records.buffer]
                    pipe.send_bytes(json.dumps(logged).encode())
                    records.flush()


def _can_fork() -> bool:
    """Elsewhere system libraries do not survive a fork, and nor does autograd beside a GPU."""
    is_worker = multiprocessing.current_process().daemon
    return sys.platform == "linux" and not is_worker and not torch.accelerator.is_available()
