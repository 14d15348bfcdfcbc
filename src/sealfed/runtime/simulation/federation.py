"""A whole federation in one process. Its sites and its server exchange real bytes."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sealfed.base.errors import ConfigError, FederationError, explain
from sealfed.config import compatibility
from sealfed.config.settings import Config
from sealfed.data.schema import Schema
from sealfed.learning.models import Builder
from sealfed.learning.supervised import Loss
from sealfed.learning.task import Setup
from sealfed.methods import MethodSource
from sealfed.output.checkpoints import Checkpoint
from sealfed.output.run_folder import RunFolder, claimed
from sealfed.output.run_log import RunLog
from sealfed.protection import adders, leader
from sealfed.protection.ckks.key import SecretKey
from sealfed.protection.error_meter import ErrorMeter
from sealfed.protection.requests import Protection
from sealfed.protocol.coordinator import Coordinator, MostAbstained, RoundOutcome
from sealfed.runtime.result import Result
from sealfed.runtime.simulation.workers import WorkerPool
from sealfed.runtime.site_host import SiteHost, deterministic
from sealfed.runtime.study import Study, StudyDraft, prepare

OnRound = Callable[[dict[str, Any]], object]


def run(
    config: Config | Mapping[str, Any] | str | Path | None = None,
    *,
    model: Builder | None = None,
    sites: Mapping[str, Any] | None = None,
    loss: Loss | None = None,
    method: MethodSource | None = None,
    out: str | Path | None = None,
    record: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    on_round: OnRound | None = None,
) -> Result:
    """Train with all sites in this process. With no config and no sites, it runs the demo.

    `model`, `sites`, `loss` and `method` take the place of the config's. Nothing is written
    unless `out` names a folder, and `resume` goes on from the last whole round there. `on_round`
    gets each line of rounds.jsonl as its round ends.
    """
    started = time.perf_counter()
    settings = Config.of(Config() if config is None and sites is not None else config)
    if (record or resume) and out is None:
        raise ConfigError("record=True and resume=True need a folder: pass out= too.")
    given = {"model": model, "sites": sites, "loss": loss, "method": method}
    place = nullcontext() if out is None else claimed(Path(out), overwrite, resume)
    with place as folder, deterministic():
        code = {}
        if folder:
            folder.require_given([part for part, value in given.items() if value is not None])
            settings = folder.continued(settings)
            code = compatibility.of_code(model=model, loss=loss, method=method)
        return Simulation(draft_of(settings, **given), folder, record, code).run(started, on_round)


def draft_of(config: Config, **given: Any) -> StudyDraft:
    """As `prepare`, with a `min_sites` that fits the number of sites, which only the data tells."""
    draft = prepare(config.resolved(sites=2), **given)
    fitted = {"min_sites": config.resolved(len(draft.local_data.names)).min_sites}

    def equip(schema: Schema) -> Setup:
        setup = draft.equip(schema)
        return replace(setup, config=setup.config.model_copy(update=fitted))

    return replace(draft, config=draft.config.model_copy(update=fitted), equip=equip)


class Simulation:
    def __init__(
        self,
        draft: StudyDraft,
        folder: RunFolder | None = None,
        record: bool = False,
        code: compatibility.Terms | None = None,
    ) -> None:
        self._code = code or {}
        config, self._key = draft.config, SecretKey.generate()
        is_classic = config.protection.name == "ckks-classic"
        pair = leader.new_classic_key(config.protection) if is_classic else None
        self._run_log = run_log = RunLog(folder, record)
        protection = self._protection(leader.for_sites(config.protection, self._key, pair))
        self._gauge = ErrorMeter(protection, run_log.leave_out) if config.eval.error else None
        self._host = SiteHost(draft, self._key, self._gauge or protection, run_log)
        self.sites, self.pool = self._host.sites, WorkerPool(self._host)
        sums = adders.for_server(config, self._key.id, pair.public() if pair else b"")
        self._server = Coordinator(
            config, list(self.sites), sums, run_log.counted(self.deliver), run_log.timer
        )
        self._opening: RoundOutcome | None = None
        self._resumed_at: int | None = None

    def deliver(self, message: bytes, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        return self.pool.deliver(message, names)

    @cached_property
    def study(self) -> Study:
        """Plays the opening round, in which the sites settle it, or takes up a checkpoint."""
        folder = self._run_log.folder
        if folder and folder.resumes and (checkpoint := folder.checkpoints.latest()):
            self._resume(checkpoint)
            self._resumed_at = checkpoint.round
        else:
            with self._reasons():
                self._opening = self._server.open()
            self._host.note(self._opening)
        return self._host.study

    def run(self, started: float, on_round: OnRound | None = None) -> Result:
        home, run_log = self._host, self._run_log
        run_log.started = started
        run_log.expect(len(self.sites))
        rounds = self.study.config.rounds
        home.begin()
        with home.keeping_models(), self._reasons():
            if self._opening:
                home.save(self._opening, terms=self._terms)
            try:
                closing = self._play(rounds, on_round)
            except MostAbstained as error:
                if not (earlier := run_log.way_back(self._resumed_at, len(run_log.rounds), error)):
                    raise
                self._resume(earlier)
                closing = self._play(rounds, on_round)
        return home.finish(closing.absent)

    def _play(self, rounds: int, on_round: OnRound | None) -> RoundOutcome:
        """The rounds that are left, and then the closing one."""
        home, run_log = self._host, self._run_log
        with self.pool.at_work():
            for number in range(len(run_log.rounds) + 1, rounds + 1):
                run_log.start_round()
                outcome = self._server.train(number)
                home.note(outcome, **self._gauge.read() if self._gauge else {})
                home.save(outcome, terms=self._terms)
                if on_round:
                    on_round(run_log.rounds[-1])
            home.note(closing := self._server.close())
        return closing

    def _protection(self, configured: Protection) -> Protection:
        return configured

    @cached_property
    def _terms(self) -> compatibility.Terms:
        study = self._host.study
        sizes = {f'the rows of "{n}"': [len(s.train), len(s.test)] for n, s in study.sites.items()}
        found = compatibility.of_run(study.config) | study.fingerprint() | sizes | self._code
        return dict(json.loads(json.dumps(found, default=str)))

    def _resume(self, checkpoint: Checkpoint) -> None:
        config, facts = self._host.draft.config, checkpoint.facts
        if facts.get("trained", {}).keys() != self.sites.keys() or "terms" not in facts:
            raise ConfigError("The folder holds a run of other sites, or one that was deployed.")
        if checkpoint.round > config.rounds:
            raise ConfigError(
                f"The run is at round {checkpoint.round}, and rounds is {config.rounds}."
            )
        self._host.restore(checkpoint)
        if odd := compatibility.changes(self._terms, facts["terms"], "in the run"):
            raise ConfigError(f"The run cannot be resumed with other settings or data: {odd}.")
        self._host.require_same_rows(checkpoint)
        self._run_log.restore(checkpoint)
        self._server.restore(next(iter(self.sites.values())).digest, self.sites)

    @contextmanager
    def _reasons(self) -> Iterator[None]:
        """A real server never learns why a site sat out. Here the reader owns the sites too."""
        try:
            yield
        except FederationError as error:
            for name, site in self.sites.items():
                if site.failure:
                    reason = f"{error}\nAt {name}: {explain(site.failure)}"
                    raise FederationError(reason) from site.failure
            raise
