"""A sweep's runs, each in a process of its own, on this machine or on a cluster."""

import logging
import shutil
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import loky

from sealfed.base import parallel
from sealfed.base.cluster import Cluster
from sealfed.base.errors import explain
from sealfed.config.settings import Config
from sealfed.output.tracking import Tracking
from sealfed.tools.sweep.grid import Cell

_MOST_LOSSES = 3  # Of a cluster's workers during one run, which may itself be what kills them.


def run_cells(
    cells: Sequence[Cell],
    place_of: Callable[[Cell], Path],
    given: dict[str, Any],
    jobs: int | None,
    cluster: Cluster | None,
) -> Generator[tuple[Cell, str], None, None]:
    """Gives each cell as it ends, with why it failed. Running out of memory fails one run alone."""
    # A language model fills the memory, and keeps every core busy by itself.
    is_heavy = any(cell.config.task.is_large for cell in cells if cell.config)
    jobs = min(jobs or (len(cells) if cluster else 1 if is_heavy else parallel.count()), len(cells))
    threads = max(1, parallel.count() // max(1, jobs)) if is_heavy else 1
    queue, losses = list(reversed(cells)), Counter[str]()
    workers: dict[str, Executor] = {}
    busy: dict[Future[str], tuple[Cell, str]] = {}
    with ExitStack() as cleanup, warnings.catch_warnings():
        # Between runs, loky replaces a worker that has grown, as one does by loading a model.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs", UserWarning)

        def start(name: str) -> Executor:
            if cluster:
                return cleanup.enter_context(cluster.executor(name))
            limits = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"]
            worker = loky.ProcessPoolExecutor(
                1, initializer=parallel.end_with_parent, env=dict.fromkeys(limits, str(threads))
            )
            cleanup.callback(worker.shutdown, kill_workers=True)
            return worker  # type: ignore[no-any-return]

        while queue or busy:
            names = cluster.workers() if cluster else map(str, range(jobs))
            idle = sorted(set(names) - {name for _, name in busy.values()})
            for name in idle[: min(len(queue), jobs - len(busy))]:
                workers[name], cell = workers.get(name) or start(name), queue.pop()
                place = place_of(cell).resolve()
                assert cell.config is not None
                busy[workers[name].submit(_run, cell.config, place, given)] = cell, name
            # A cluster can gain workers meanwhile.
            for future in wait(busy, 5, FIRST_COMPLETED).done:
                (cell, name), error = busy.pop(future), future.exception()
                if not isinstance(error, BrokenExecutor):
                    yield cell, explain(error) if isinstance(error, Exception) else future.result()
                    continue
                del workers[name]
                losses[cell.name] += 1
                if cluster and losses[cell.name] < _MOST_LOSSES:
                    queue.append(cell)  # It goes on from its checkpoint.
                else:
                    yield cell, "Its process died, as one does when memory runs out."


def _run(config: Config, place: Path, given: dict[str, Any]) -> str:
    """In a worker. Returns why the run failed, or an empty string."""
    from sealfed.runtime.simulation import federation

    logging.getLogger("sealfed").setLevel(logging.ERROR)
    try:
        # MLflow takes seconds to start, which are no part of a run's time.
        Tracking(config.log, place)
        federation.run(config, out=place, resume=True, **given)
    except Exception as error:
        return explain(error)
    finally:
        logging.getLogger("sealfed").setLevel(logging.NOTSET)
    shutil.rmtree(place / "checkpoint")
    return ""
