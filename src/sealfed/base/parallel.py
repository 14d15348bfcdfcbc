"""The number of usable cores, and an ordered `map` over worker processes."""

import multiprocessing
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import cache, lru_cache, partial
from itertools import cycle, islice
from multiprocessing.shared_memory import SharedMemory
from typing import Any, TypeVar

import loky
import psutil

T = TypeVar("T")
Bytes = bytes | memoryview
Span = tuple[int, int]  # A start and a length, in shared memory.

_IDLE_SECONDS = 600
_MAX_WORKERS = 8  # One process feeds them, and cannot keep more busy.
_TASK_BYTES = 2**21


def count() -> int:
    """Usable cores, within a container's limit and OMP_NUM_THREADS. Inside a worker, 1."""
    if multiprocessing.parent_process():
        return 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(int(loky.cpu_count()), int(limit) if limit.isdigit() else 2**20))


def mapped(work: Callable[[Any], T], items: Iterable[Any], workers: int) -> Iterator[T]:
    """Like `map`. The processes stay for later calls, and only a few items are ever in flight."""
    workers = min(workers, _MAX_WORKERS)
    pool = loky.get_reusable_executor(
        workers, timeout=_IDLE_SECONDS, initializer=end_with_parent, env={"OMP_NUM_THREADS": "1"}
    )
    pending: deque[Future[T]] = deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) == _in_flight(workers):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def mapped_bytes(
    work: Callable[[Iterator[bytes]], Iterable[Bytes]],
    items: Iterable[Bytes],
    largest: int,
    workers: int,
) -> Iterator[bytes]:
    """Like `work(items)`, for work so quick that pickling and a pipe would double its cost.

    Items and results pass through a ring of shared memory, each result in its item's place.

    Args:
        work: Gives one result for each item, in order. It is called on a few items at a time.
        items: Taken only as workers become free.
        largest: The most bytes in an item or a result.
        workers: How many processes to use.
    """
    items, per_task = iter(items), max(1, _TASK_BYTES // largest)
    starts = range(0, _in_flight(workers) * per_task * largest, largest)
    with closing(SharedMemory(create=True, size=starts.stop)) as ring:
        try:
            spans = map(partial(_write, ring), cycle(starts), items)
            tasks = iter(lambda: list(islice(spans, per_task)), [])
            for results in mapped(partial(_work_in_place, work, ring.name), tasks, workers):
                yield from map(partial(_read, ring), results)
        finally:
            ring.unlink()


def _in_flight(workers: int) -> int:
    return min(workers, _MAX_WORKERS) + 2


_attached = lru_cache(1)(SharedMemory)


def _work_in_place(
    work: Callable[[Iterator[bytes]], Iterable[Bytes]], name: str, spans: list[Span]
) -> list[Span]:
    ring = _attached(name)
    results = work(map(partial(_read, ring), spans))
    return [_write(ring, start, each) for (start, _), each in zip(spans, results, strict=True)]


def _write(ring: Any, start: int, data: Bytes) -> Span:
    view = memoryview(data).cast("B")
    ring.buf[start : start + len(view)] = view
    return start, len(view)


def _read(ring: Any, span: Span) -> bytes:
    start, length = span
    return bytes(ring.buf[start : start + length])


@cache
def end_with_parent() -> None:
    """Make this worker exit when its parent does, even if the parent is killed."""

    def watch(parent: int) -> None:
        # Windows never gives an orphan a new parent, so getppid() would not tell.
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    if parent := multiprocessing.parent_process():
        threading.Thread(target=watch, args=[parent.pid], daemon=True).start()
