"""`sealfed sweep`: do the runs that a folder lacks, and keep its results up to date."""

import json
import logging
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from sealfed.base.cluster import Cluster, connected
from sealfed.base.errors import ConfigError
from sealfed.base.files import write_atomically
from sealfed.config import loading
from sealfed.config.settings import Config
from sealfed.output import spreadsheet
from sealfed.output.run_folder import FORMAT, REPORT, read_json, write_json
from sealfed.tools.sweep import grid, report
from sealfed.tools.sweep.comparison import RECORD, setting_name
from sealfed.tools.sweep.grid import Cell, Grid
from sealfed.tools.sweep.jobs import run_cells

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
    "least_loss",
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
    cluster: str | None = None,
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
        cluster: The address of a Dask scheduler. Each of its workers then does one run at a time.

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
        with connected(cluster) as machines:
            return _complete(Path(out), title, plan, jobs, machines)
    except OSError as error:
        # A failed write does not say which file it was.
        error.filename = error.filename or str(out)
        raise


def _complete(
    folder: Path, title: str, plan: Grid, jobs: int | None, cluster: Cluster | None
) -> list[dict[str, Any]]:
    existing = [folder / name for name in (_RESULTS, REPORT) if (folder / name).exists()]
    if existing and not (folder / RECORD).exists():
        raise ConfigError(f"{existing[0]} is not part of a sweep. Choose another folder.")
    (folder / "runs").mkdir(parents=True, exist_ok=True)
    rows = {cell.name: _row(cell, folder) for cell in plan.cells}
    waiting = [cell for cell in plan.cells if rows[cell.name]["status"] == "waiting"]
    log.info("%d runs, of which %d are still to be played.", len(rows), len(waiting))
    _save(folder, title, plan, list(rows.values()))
    with closing(run_cells(waiting, partial(_place, folder), plan.given, jobs, cluster)) as endings:
        for number, (cell, error) in enumerate(endings, 1):
            cell.error = error
            rows[cell.name] = _row(cell, folder)
            _save(folder, title, plan, list(rows.values()))
            name, verdict = setting_name(cell.values), f"failed. {error}" if error else "done."
            log.info("%d/%d %s, seed %d: %s", number, len(waiting), name, cell.seed, verdict)
    report.write(folder)
    return list(rows.values())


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
