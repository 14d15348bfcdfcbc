"""The number of usable cores, and an ordered `map` over worker processes."""

import multiprocessing
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import loky
import psutil

T = TypeVar("T")

_IDLE_SECONDS = 600
_MAX_WORKERS = 8  # One process feeds them, and cannot keep more busy.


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
        if len(pending) > 2 * workers:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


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
