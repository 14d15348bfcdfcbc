"""A run's figures, copied to TensorBoard's event files and to an MLflow database on this disk."""

import logging
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote

import filelock

from sealfed.base.errors import ConfigError, explain
from sealfed.config.loading import flat
from sealfed.config.settings import Config, LogConfig
from sealfed.output.run_folder import TRACKING

log = logging.getLogger(__name__)

_FINAL = ("base", "global", "personal", "own", "privacy", "seconds", "bytes_up", "bytes_down")
_LONGEST_NAME = 250  # MLflow's limit.


class Tracker(Protocol):
    def begin(self, config: Config) -> None:
        """Start afresh, in place of anything that this run has logged."""

    def add(self, figures: Mapping[str, float], step: int) -> None: ...

    def end(self, has_finished: bool) -> None: ...


class Tracking:
    """The trackers that `[log]` asks for. One that fails during the run is dropped.

    Raises:
        ConfigError: A tracker is not installed, or MLflow's database cannot be opened.
    """

    def __init__(self, settings: LogConfig, folder: Path | None) -> None:
        self._trackers: dict[str, Tracker] = {}
        self._logged: int | None = None  # Lines of rounds.jsonl.
        if folder and settings.tensorboard:
            _require("tensorboard")
            self._trackers["TensorBoard"] = _TensorBoard(folder.resolve())
        if folder and settings.mlflow:
            _require("mlflow")
            self._trackers["MLflow"] = _MLflow(folder.resolve(), Path(settings.mlflow).resolve())

    def update(self, config: Config, rounds: Sequence[Mapping[str, Any]]) -> None:
        """Log the last of `rounds`, or all of them if the run was resumed or went back."""
        follows = self._logged is not None and len(rounds) == self._logged + 1
        for name, tracker in list(self._trackers.items()):
            with self._dropping_on_error(name):
                if not follows:
                    tracker.begin(config)
                for line in rounds[-1:] if follows else rounds:
                    tracker.add(_figures({**line, "round": None}), line["round"])
        self._logged = len(rounds)

    def finish(
        self, config: Config, rounds: Sequence[Mapping[str, Any]], summary: Mapping[str, Any]
    ) -> None:
        if self._logged != len(rounds):
            self.update(config, rounds)
        final = _figures({key: summary.get(key) for key in _FINAL}, "final/")
        for name, tracker in list(self._trackers.items()):
            with self._dropping_on_error(name):
                tracker.add(final, config.rounds)
                tracker.end(has_finished=True)

    def abort(self) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._dropping_on_error(name):
                tracker.end(has_finished=False)

    @contextmanager
    def _dropping_on_error(self, name: str) -> Iterator[None]:
        """Other sites depend on this one, so a log is no reason to stop."""
        try:
            yield
        except Exception as error:
            del self._trackers[name]
            log.warning("The run goes on without %s. %s", name, explain(error))


class _TensorBoard:
    def __init__(self, run: Path) -> None:
        self._folder = run / TRACKING
        self._writer: Any = None

    def begin(self, config: Config) -> None:
        from tensorboard.summary import Writer

        self.end(has_finished=False)
        for file in self._folder.glob("events.out.tfevents.*"):
            file.unlink()
        self._writer = Writer(str(self._folder))

    def add(self, figures: Mapping[str, float], step: int) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def end(self, has_finished: bool) -> None:
        if writer := self._writer:
            self._writer = None
            writer.close()


class _MLflow:
    """The client is given its database, so no address in the environment is ever used."""

    def __init__(self, run: Path, store: Path) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # MLflow reads this as it is imported.
        from mlflow import MlflowClient

        self._run, self._id = run, ""
        address = _address(store)
        try:
            store.mkdir(parents=True, exist_ok=True)
            # The runs of a sweep would all try to make the tables at once.
            with filelock.FileLock(store / "mlflow.lock"):
                self._client = client = MlflowClient(address, address)
                found = client.get_experiment_by_name("sealfed")
                self._experiment = (
                    found.experiment_id
                    if found
                    else client.create_experiment("sealfed", (store / "artifacts").as_uri())
                )
        except Exception as error:
            raise ConfigError(
                f"log.mlflow: cannot use {store}. {explain(error)} Choose another folder."
            ) from error

    def begin(self, config: Config) -> None:
        from mlflow.entities import Param
        from mlflow.exceptions import MlflowException

        marker = self._run / TRACKING / "mlflow-run"
        with suppress(FileNotFoundError, MlflowException):
            self._client.delete_run(marker.read_text(encoding="utf-8"))
        tags = {"sealfed.folder": str(self._run)}
        run = self._client.create_run(self._experiment, tags=tags, run_name=self._run.name)
        self._id = run.info.run_id
        marker.parent.mkdir(exist_ok=True)
        marker.write_text(self._id, encoding="utf-8")
        settings = flat(config.model_dump(exclude_none=True, exclude={"log"}), depth=1)
        self._client.log_batch(self._id, params=[Param(k, str(v)) for k, v in settings.items()])

    def add(self, figures: Mapping[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        self._client.log_batch(self._id, [Metric(k, v, now, step) for k, v in figures.items()])

    def end(self, has_finished: bool) -> None:
        if self._id:
            self._client.set_terminated(self._id, "FINISHED" if has_finished else "FAILED")


def _address(store: Path) -> str:
    return f"sqlite:///{quote((store / 'mlflow.db').as_posix(), safe='/:')}"


def _require(extra: str) -> None:
    if not find_spec(extra):
        raise ConfigError(
            f"log.{extra} needs an extra. In sealfed's source folder, run: pip install '.[{extra}]'"
        )


def _figures(record: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Each number, under a name such as "global/accuracy" that both trackers accept."""
    found: dict[str, float] = {}
    for key, value in record.items():
        name = prefix + re.sub(r"[^\w-]", "_", str(key))
        if isinstance(value, Mapping):
            found |= _figures(value, f"{name}/")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            found[name[:_LONGEST_NAME]] = float(value)
    return found
