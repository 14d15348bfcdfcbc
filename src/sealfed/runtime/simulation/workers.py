"""Simulated sites on several cores or machines. Each worker keeps its own sites for the run."""

import json
import logging
import multiprocessing
import os
import secrets
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    wait,
)
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import loky.backend
import psutil
import torch
from threadpoolctl import threadpool_limits

from sealfed.base.cluster import Cluster
from sealfed.base.errors import SealfedError
from sealfed.protocol.state import State
from sealfed.runtime.local_site import LocalSite, SiteReport
from sealfed.runtime.simulation import site_group
from sealfed.runtime.simulation.site_group import Answer, Handover, Recipe, SiteGroup
from sealfed.runtime.site_host import SiteHost

# Seconds of the sites' work, after which the rest is handed to workers. A new process must import
# torch and read the data, which a fork need not.
_WORTH_A_FORK, _WORTH_A_PROCESS = 0.3, 8
_TOO_SMALL_FOR_THREADS, _TOO_LARGE_FOR_WORKERS = 10**6, 5 * 10**8  # Parameters.


class WorkerLost(SealfedError):
    pass


class WorkerPool:
    """Delivers the server's messages to the sites, and their reports to the host."""

    def __init__(self, host: SiteHost, sites: Mapping[str, LocalSite]) -> None:
        self._host, self._sites = host, sites
        self.are_observed = False  # An observer of every site's values needs them in one process.
        self.recipe: Recipe | None = None  # Without one, only a fork can take sites over.
        self.cluster: Cluster | None = None
        self._workers, self._seconds_to_start = 1, 0.0
        self._id, self._cleanup = secrets.token_hex(8), ExitStack()
        self._homes: dict[str, Executor] = {}
        self._last_states: dict[Executor, State] = {}

    @contextmanager
    def running(self) -> Iterator[int]:
        """Each site gets one thread, however many workers there are, so results do not vary."""
        threads, workers = torch.get_num_threads(), 1 if self.cluster else self._wanted()
        if workers is None:
            yield 1
            return
        self._workers, patience = workers, _WORTH_A_FORK if _can_fork() else _WORTH_A_PROCESS
        self._seconds_to_start = 0 if self._host.study.config.train.workers else patience
        torch.set_num_threads(1)
        try:
            with threadpool_limits(1):
                yield self._workers
        finally:
            torch.set_num_threads(threads)
            self.stop()
            self._workers = 1

    def begin_round(self) -> None:
        """Sites can move to a new process only between rounds."""
        if not self._homes and (self.cluster or (self._is_due and not _can_fork())):
            with _noticing_loss():
                self._hand_over()

    def stop(self) -> None:
        self._cleanup.close()
        self._homes, self._last_states = {}, {}

    def deliver(self, message: bytes, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Replies come in the order of `names`, so the server's sums do not vary either."""
        for index, name in enumerate(names):
            if not self._homes and self._is_due and _can_fork():
                self._fork()
            if self._homes:
                with _noticing_loss():
                    yield from self._delegate(message, names[index:])
                return
            site, started = self._sites[name], time.perf_counter()
            reply = site.handle(message)
            self._seconds_to_start -= time.perf_counter() - started
            self._host.receive(name, site.report())
            yield name, reply

    @property
    def _is_due(self) -> bool:
        return self._workers > 1 and self._seconds_to_start <= 0 and not self.cluster

    def _wanted(self) -> int | None:
        """How many local workers to use. None leaves the cores to torch's own threads."""
        study, cores = self._host.study, torch.get_num_threads()
        config = study.config
        if study.trainer.device.type != "cpu":
            return None
        can_move = (_can_fork() or self.recipe) and not multiprocessing.current_process().daemon
        most = len(self._sites) if can_move and not self.are_observed else 1
        if config.train.workers:
            return min(config.train.workers, most)
        size = sum(parameter.numel() for parameter in study.trainer.model.parameters())
        keeps_all_busy = config.fraction * most >= cores and size < _TOO_LARGE_FOR_WORKERS
        if not keeps_all_busy and size > _TOO_SMALL_FOR_THREADS:
            return None
        # A user's code may count on its side effects, which another process would lose.
        if self._host.draft.from_python or config.plugins():
            return None
        return min(cores, most)

    def _delegate(self, message: bytes, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        owed: dict[Executor, list[str]] = {}
        for name in names:
            owed.setdefault(self._homes[name], []).append(name)
        busy: dict[Future[list[Answer]], Executor] = {
            worker.submit(site_group.answer, self._id, message, own): worker
            for worker, own in owed.items()
        }
        replies: dict[str, bytes] = {}
        for name in names:
            while name not in replies:
                for future in wait(busy, return_when=FIRST_COMPLETED).done:
                    worker, answers = busy.pop(future), future.result()
                    if answers[-1].site != owed[worker][-1]:
                        busy[worker.submit(site_group.answer, self._id)] = worker
                    replies |= {each.site: self._receive(each, worker) for each in answers}
            yield name, replies.pop(name)

    def _receive(self, answer: Answer, worker: Executor) -> bytes:
        for logger, level, text in json.loads(answer.log):
            logging.getLogger(logger).log(level, "%s", text)
        before, common = self._host.reports[answer.site].state, self._last_states.get(worker)
        report = SiteReport.from_bytes(answer.report, before, common or State({}))
        if report.state is not before:
            self._last_states[worker] = report.state
        self._host.receive(answer.site, report, self._workers)
        return answer.reply

    def _fork(self) -> None:
        site_group.return_free_memory()
        for names in self._shares():
            site_group.GROUPS[self._id] = SiteGroup(self._sites)
            worker = self._local_worker(multiprocessing.get_context("fork"))
            self._homes |= dict.fromkeys(names, worker)
            site_group.release(self._id)

    def _hand_over(self) -> None:
        if self.cluster:
            addresses = self.cluster.workers()[: self._host.study.config.train.workers]
            self._workers = min(len(addresses), len(self._sites))
        started = []
        for index, names in enumerate(self._shares()):
            worker: Executor
            if self.cluster:
                worker = self._cleanup.enter_context(self.cluster.executor(addresses[index]))
                self._cleanup.callback(self._release, worker)
            else:
                worker = self._local_worker(loky.backend.get_context("loky"))
            self._homes |= dict.fromkeys(names, worker)
            # The recipe may hold a user's lambda.
            handover = loky.wrap_non_picklable_objects(self._handover(names), keep_wrapper=False)
            started.append(worker.submit(site_group.take_over, self._id, handover))
        for future in started:
            future.result()

    def _handover(self, names: Sequence[str]) -> Handover:
        assert self.recipe is not None
        host, own = self._host, {name: self._host.reports[name].state for name in names}
        states = {
            name: replace(host.global_state, personal=s.personal, rounds_trained=s.rounds_trained)
            for name, s in own.items()
        }
        credentials = {name: self._sites[name].credentials() for name in names}
        rows = {name: host.draft.local_data.digest(name) for name in names}
        spent = {name: host.spending.entries[name] for name in names}
        return Handover(self.recipe, credentials, states, rows, spent, host.spending.file)

    def _local_worker(self, context: multiprocessing.context.BaseContext) -> Executor:
        """loky's own executor replaces a worker whose memory grows, which would lose its sites."""
        worker = ProcessPoolExecutor(1, context, site_group.start_local_worker)
        self._cleanup.enter_context(worker)
        self._cleanup.callback(_kill, psutil.Process(worker.submit(os.getpid).result()))
        return worker

    def _release(self, worker: Executor) -> None:
        with suppress(BrokenExecutor, TimeoutError):
            worker.submit(site_group.release, self._id).result(timeout=5)

    def _shares(self) -> list[list[str]]:
        """The sites of each worker, with about as many rows to train on."""
        study = self._host.study
        sizes = {n: 1 if study.config.train.steps else len(s.train) for n, s in study.sites.items()}
        shares: list[list[str]] = [[] for _ in range(self._workers)]
        loads = [0] * self._workers
        for name in sorted(sizes, key=lambda name: -sizes[name]):
            lightest = loads.index(min(loads))
            shares[lightest].append(name)
            loads[lightest] += sizes[name]
        return shares


@contextmanager
def _noticing_loss() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor:
        raise WorkerLost(
            "A worker process died, as one does when memory runs out. Lower train.workers."
        ) from None


def _kill(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.kill()


def _can_fork() -> bool:
    """Elsewhere system libraries do not survive a fork, and nor does autograd beside a GPU."""
    return sys.platform == "linux" and not torch.accelerator.is_available()
