"""How many cores there are to use, and ordered work on them in other processes."""

import multiprocessing
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

import loky

T = TypeVar("T")

_IDLE_SECONDS = 600
_MOST_WORKERS = 8  # One process feeds them, and cannot keep more busy.


def count() -> int:
    """Within the limits of a container and of OMP_NUM_THREADS. A worker has one."""
    if multiprocessing.parent_process():
        return 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(int(loky.cpu_count()), int(limit) if limit.isdigit() else 2**20))


def mapped(work: Callable[[Any], T], items: Iterable[Any], workers: int) -> Iterator[T]:
    """Like `map`. The processes stay for later calls, and only a few items are ever in flight."""
    workers = min(workers, _MOST_WORKERS)
    pool = loky.get_reusable_executor(
        workers, timeout=_IDLE_SECONDS, initializer=end_with_parent, env={"OMP_NUM_THREADS": "1"}
    )
    flying: deque[Future[T]] = deque()
    for item in items:
        flying.append(pool.submit(work, item))
        if len(flying) > 2 * workers:
            yield flying.popleft().result()
    while flying:
        yield flying.popleft().result()


@cache
def end_with_parent() -> None:
    """For a worker, which would otherwise outlive a parent that was killed."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, args=[os.getppid()], daemon=True).start()
