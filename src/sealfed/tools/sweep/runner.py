"""`sealfed sweep`: do the runs that a folder lacks, and keep its results up to date."""

import json
import logging
import shutil
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import closing
from pathlib import Path
from typing import Any

import loky
import pandas as pd

from sealfed.base import parallel
from sealfed.base.errors import ConfigError, explain
from sealfed.base.files import write_atomically
from sealfed.config import loading
from sealfed.config.settings import Config
from sealfed.output import spreadsheet
from sealfed.output.run_folder import FORMAT, REPORT, read_json, write_json
from sealfed.tools.sweep import grid, report
from sealfed.tools.sweep.comparison import RECORD, setting_name
from sealfed.tools.sweep.grid import Cell, Grid

log = logging.getLogger(__name__)

_RESULTS = "results.csv"
_NOT_FIGURES = (
    "format",
    "data",
    "ranks",
    "unscored",
    "figures",
    "privacy",
    "selective",
    "from_python",
    "curves",
    "class_weights",
)


def sweep(
    config: Config | Mapping[str, Any] | str | Path,
    out: str | Path,
    *,
    model: Any = None,
    sites: Mapping[str, Any] | None = None,
    loss: Any = None,
    metrics: Any = None,
    method: Any = None,
    vary: Iterable[str] = (),
    overrides: Iterable[str] = (),
    seeds: int | None = None,
    jobs: int | None = None,
) -> list[dict[str, Any]]:
    """Simulate every combination of some settings, and compare the runs.

    Runs that `out` already holds are not repeated. A run that fails is recorded in its row, and
    the others go on.

    Args:
        config: As for `run`. Its [sweep] table may list what to vary.
        out: The sweep's folder, for results.csv, report.html and each run's own folder.
        model: As for `run`, and so are the next four. Each run's process gets a copy of them.
        sites: In place of `data.path`.
        loss: In place of `train.loss`.
        metrics: In place of `eval.metrics`.
        method: In place of `method.name`.
        vary: More keys to vary, as in "method.name=fedavg,ditto".
        overrides: Settings for every run, as in "train.lr=0.1".
        seeds: How many seeds to run each combination with, in place of sweep.seeds.
        jobs: How many runs to do at once. By default one a core, or one for a language model.

    Returns:
        The rows of results.csv, one for each run.

    Raises:
        ConfigError: No combination is valid, there are too many, or `out` holds other results.
    """
    objects = {"model": model, "sites": sites, "loss": loss, "metrics": metrics, "method": method}
    given = {name: value for name, value in objects.items() if value is not None}
    plan = grid.expand(config, vary, overrides, seeds, given)
    title = Path(config).stem if isinstance(config, str | Path) else Path(out).name
    try:
        return _complete(Path(out), title, plan, jobs)
    except OSError as error:
        # A failed write does not say which file it was.
        error.filename = error.filename or str(out)
        raise


def _complete(folder: Path, title: str, plan: Grid, jobs: int | None) -> list[dict[str, Any]]:
    existing = [folder / name for name in (_RESULTS, REPORT) if (folder / name).exists()]
    if existing and not (folder / RECORD).exists():
        raise ConfigError(f"{existing[0]} is not part of a sweep. Choose another folder.")
    (folder / "runs").mkdir(parents=True, exist_ok=True)
    rows = {cell.name: _row(cell, folder) for cell in plan.cells}
    waiting = [cell for cell in plan.cells if rows[cell.name]["status"] == "waiting"]
    log.info("%d runs, of which %d are still to be played.", len(rows), len(waiting))
    _save(folder, title, plan, list(rows.values()))
    with closing(_run_cells(waiting, folder, jobs, plan.given)) as endings:
        for number, (cell, error) in enumerate(endings, 1):
            cell.error = error
            rows[cell.name] = _row(cell, folder)
            _save(folder, title, plan, list(rows.values()))
            name, verdict = setting_name(cell.values), f"failed. {error}" if error else "done."
            log.info("%d/%d %s, seed %d: %s", number, len(waiting), name, cell.seed, verdict)
    report.write(folder)
    return list(rows.values())


def _run_cells(
    cells: list[Cell], folder: Path, jobs: int | None, given: dict[str, Any]
) -> Generator[tuple[Cell, str], None, None]:
    """Each job is a process of its own, so one that runs out of memory fails one run alone."""
    configs = [cell.config for cell in cells if cell.config]
    # A language model fills the memory, and keeps every core busy by itself.
    is_heavy = any(config.task.is_large for config in configs)
    jobs = min(jobs or (1 if is_heavy else parallel.count()), len(cells))
    threads = str(max(1, parallel.count() // max(1, jobs)) if is_heavy else 1)
    limits = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], threads)
    queue, idle = cells[::-1], list[Any]()
    busy: dict[Future[str], tuple[Cell, Any]] = {}
    try:
        while queue or busy:
            while queue and len(busy) < jobs:
                job = idle.pop() if idle else loky.ProcessPoolExecutor(1, env=limits)
                cell = queue.pop()
                place = _place(folder, cell).resolve()
                busy[job.submit(_run_cell, cell.config, place, given)] = cell, job
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                cell, job = busy.pop(future)
                if isinstance(future.exception(), BrokenExecutor):
                    yield cell, "Its process died, as one does when memory runs out."
                else:
                    idle.append(job)
                    error = future.exception()  # As when an object cannot be sent to the process.
                    yield cell, explain(error) if isinstance(error, Exception) else future.result()
    finally:
        for job in (*idle, *(job for _, job in busy.values())):
            job.shutdown(kill_workers=True)


def _run_cell(config: Config, place: Path, given: dict[str, Any]) -> str:
    """Runs in a worker process. Returns why the run failed, or an empty string."""
    from sealfed.runtime.simulation import federation

    parallel.end_with_parent()
    logging.getLogger("sealfed").setLevel(logging.ERROR)
    try:
        # The first optimiser in a process costs seconds of imports, which are no part of a run.
        import torch._dynamo  # noqa: F401

        federation.run(config, out=place, resume=True, **given)
    except Exception as error:
        return explain(error)
    shutil.rmtree(place / "checkpoint")
    return ""


def _place(folder: Path, cell: Cell) -> Path:
    return folder / "runs" / cell.name


def _row(cell: Cell, folder: Path) -> dict[str, Any]:
    place, error = _place(folder, cell), cell.error
    row = {"case": ", ".join(dict.fromkeys(cell.cases)), **cell.values, "seed": cell.seed}
    row |= {"status": "failed" if error else "waiting", "error": error}
    row["folder"] = place.relative_to(folder).as_posix()
    if error or not (place / "summary.json").exists():
        return row
    summary = read_json(place / "summary.json")
    figures = loading.flat(
        {k: v for k, v in summary.items() if k not in _NOT_FIGURES and v is not None}
    )
    figures |= {k: v for k, v in summary["figures"].items() if isinstance(v, int | float)}
    if summary["privacy"]:
        figures["epsilon"] = summary["privacy"]["epsilon"]
    return (
        row | {key: value for key, value in figures.items() if key not in row} | {"status": "done"}
    )


def _save(folder: Path, title: str, plan: Grid, rows: list[dict[str, Any]]) -> None:
    record = {"format": FORMAT, "title": title, "keys": plan.keys, "axes": plan.axes}
    write_json(folder / RECORD, record | {"tolerance": plan.tolerance, "rows": rows})
    cells = [
        {key: json.dumps(v) if isinstance(v, list | dict | bool) else v for key, v in row.items()}
        for row in rows
    ]
    table = pd.DataFrame(cells, dtype=object).fillna("")
    if not table["case"].any():
        del table["case"]
    write_atomically(folder / _RESULTS, spreadsheet.to_csv(table).encode())
