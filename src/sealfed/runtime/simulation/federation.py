"""A whole federation in one process. Its sites and its server exchange real bytes."""

import json
import logging
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from sealfed.base.cluster import connected
from sealfed.base.errors import ConfigError, FederationError, explain
from sealfed.config import compatibility
from sealfed.config.settings import Config
from sealfed.learning.models import Builder
from sealfed.learning.own_metrics import Metrics
from sealfed.learning.supervised import Loss
from sealfed.methods import MethodSource
from sealfed.output.checkpoints import Checkpoint
from sealfed.output.collusion_record import CollusionRecord
from sealfed.output.run_folder import RunFolder, claimed
from sealfed.output.run_log import RunLog
from sealfed.protection.description import SiteSide
from sealfed.protection.error_meter import ErrorMeter, Observed
from sealfed.protection.secret import SiteKeys
from sealfed.protocol.coordinator import Coordinator
from sealfed.protocol.identity import Identity, Roster
from sealfed.protocol.membership import Membership
from sealfed.protocol.outcome import MostAbstained, RoundOutcome
from sealfed.runtime import leave_one_out
from sealfed.runtime.local_site import LocalSite
from sealfed.runtime.result import Result
from sealfed.runtime.resume import require_same_arguments, require_same_terms
from sealfed.runtime.simulation import colluders
from sealfed.runtime.simulation.site_group import Recipe
from sealfed.runtime.simulation.workers import WorkerLost, WorkerPool
from sealfed.runtime.site_host import SiteHost, common_state, deterministic
from sealfed.runtime.study import Study, StudyDraft, prepare

log = logging.getLogger(__name__)

_MOST_LOSSES = 3  # Of workers in one round, which may itself be what kills them.

OnRound = Callable[[dict[str, Any]], object]


def run(
    config: Config | Mapping[str, Any] | str | Path | None = None,
    *,
    model: Builder | None = None,
    sites: Mapping[str, Any] | None = None,
    loss: Loss | None = None,
    metrics: Metrics | None = None,
    method: MethodSource | None = None,
    out: str | Path | None = None,
    record: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    on_round: OnRound | None = None,
    cluster: str | None = None,
) -> Result:
    """Simulate a federation: train with all its sites on this machine, or on a cluster.

    Args:
        config: A `Config`, a dict of settings, or the path of a TOML file. With no config and no
            `sites`, the demo runs.
        model: An `nn.Module`, or a function that builds one, in place of `model.name`.
        sites: By name, each site's (train, test), in place of `data.path`.
        loss: From outputs and targets to the batch's mean loss, in place of `train.loss`.
        metrics: From outputs and targets to {name: each example's value}, as `eval.metrics`.
        method: A method's name, its function or a `Method`, in place of `method.name`.
        out: The run's folder. Without one, nothing is written.
        record: Keep every message that the server sent or got, for `audit`. With
            `audit.colluders`, those sites' secrets and every site's updates are kept too.
        overwrite: Replace a run that `out` already holds.
        resume: Go on from the last whole round in `out`.
        on_round: Is called with each line of rounds.jsonl as its round ends.
        cluster: The address of a Dask scheduler, whose workers then hold the sites.

    Returns:
        The models, the summary and each round's figures.

    Raises:
        ConfigError: The settings, the model or the method cannot work.
        DataError: The data cannot be trained on.
        FederationError: Too few sites could finish a round.
    """
    started = time.perf_counter()
    settings = Config.of(Config() if config is None and sites is not None else config)
    if (record or resume) and out is None:
        raise ConfigError("record=True and resume=True need a folder: pass out= too.")
    if (settings.log.tensorboard or settings.log.mlflow) and out is None:
        raise ConfigError("log.tensorboard and log.mlflow need the run's folder: pass out= too.")
    if settings.audit.colluders and not record:
        raise ConfigError(
            "audit.colluders is for the audit of a recorded run. Add --record to sealfed run "
            "(from Python, record=True), or remove the setting."
        )
    own_code: dict[str, Any] = {"model": model, "loss": loss, "method": method, "metrics": metrics}
    given: dict[str, Any] = own_code | {"sites": sites}
    place = nullcontext() if out is None else claimed(Path(out), overwrite, resume)
    if cluster is not None and (settings.eval.error or settings.audit.colluders):
        raise ConfigError("eval.error and audit.colluders watch every site, so use no cluster.")
    with connected(cluster) as machines, place as folder, deterministic():
        code = {}
        if folder:
            require_same_arguments([part for part in given if given[part] is not None], folder)
            settings = folder.continued(settings)
            code = compatibility.of_code(**own_code)
        simulation = Simulation(prepare(settings, **given), folder, record, code)
        if not settings.audit.colluders:
            simulation.pool.recipe, simulation.pool.cluster = Recipe(settings, given), machines
        return simulation.run(started, on_round)


class Simulation:
    def __init__(
        self,
        draft: StudyDraft,
        folder: RunFolder | None = None,
        record: bool = False,
        code: compatibility.Terms | None = None,
    ) -> None:
        self._code = code or {}
        config, self._run_log = draft.config, RunLog(folder, record)
        self._host = host = SiteHost(draft, self._run_log)
        self._meter = ErrorMeter(self._run_log.leave_out) if config.eval.error else None
        self._recorder = None
        if folder and record and config.audit.colluders:
            colluders.require_sites(config.audit.colluders, host.reports)
            self._recorder = colluders.Recorder(CollusionRecord(folder.path), config)
        self.identities = {name: Identity(name) for name in host.reports}
        self.roster = Roster({name: each.public for name, each in self.identities.items()})
        self.sites = {name: self.new_site(name) for name in self.identities}
        self.pool = WorkerPool(host, self.sites)
        self.pool.are_observed = bool(self._meter)
        transport = self._run_log.counted(self.deliver)
        self._server = Coordinator(
            config, self.roster, transport, self._run_log.timer, may_change=True
        )
        self._run = secrets.token_hex(16)
        self._opening: RoundOutcome | None = None
        self._resumed_at: int | None = None

    def new_site(self, name: str) -> LocalSite:
        draft, identity = self._host.draft, self.identities[name]
        membership = Membership(self.roster, draft.config.min_sites, may_change=True)
        side_for = partial(self._recorded_side, name)
        return LocalSite(identity, draft, membership, side_for, self._host.spending)

    def greet(self) -> None:
        self._server.greet(list(self.sites), self._run, {})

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
                self.greet()
                self._opening = self._server.open()
            self._host.end_round(self._opening)
        return self._host.study

    def run(self, started: float, on_round: OnRound | None = None) -> Result:
        host, run_log = self._host, self._run_log
        run_log.started = started
        run_log.expect(len(self.sites))
        rounds = self.study.config.rounds
        more = {}
        if self.study.config.eval.leave_one_site_out:
            more["leave_one_site_out"] = leave_one_out.scores(
                host.draft, self.study, lambda draft: Simulation(draft).run(started)
            )
        host.begin()
        if self._recorder:
            self._recorder.record.begin()
        with host.saving_on_error(), self._reasons():
            if self._opening:
                host.save(self._opening, terms=self._terms)
            try:
                closing = self._play(rounds, on_round)
            except MostAbstained as error:
                if not (
                    earlier := run_log.checkpoint_before(
                        self._resumed_at, len(run_log.rounds), error
                    )
                ):
                    raise
                self._resume(earlier)
                closing = self._play(rounds, on_round)
        return host.finish(closing.absent, None, **more)

    def _play(self, rounds: int, on_round: OnRound | None) -> RoundOutcome:
        """The rounds that are left, and then the closing one."""
        host, run_log = self._host, self._run_log
        with self.pool.running():
            for number in range(len(run_log.rounds) + 1, rounds + 1):
                run_log.start_round()
                outcome = self._surviving_loss(partial(self._server.train, number))
                host.end_round(outcome, **self._meter.read() if self._meter else {})
                host.save(outcome, terms=self._terms)
                if on_round:
                    on_round(run_log.rounds[-1])
            host.end_round(closing := self._surviving_loss(self._server.close))
        return closing

    def _surviving_loss(self, play: Callable[[], RoundOutcome]) -> RoundOutcome:
        """If a cluster loses a worker, the round starts over on the others, with the same sites."""
        before, losses = dict(self._host.reports), 0
        while True:
            try:
                self.pool.begin_round()
                if losses:
                    self.greet()
                return play()
            except WorkerLost:
                losses += 1
                if not self.pool.cluster or losses == _MOST_LOSSES:
                    raise
                log.warning("A worker was lost, so the round starts over.")
                self.pool.stop()
                self._host.reports.update(before)

    def _site_side(self, keys: SiteKeys) -> SiteSide:
        side = self._host.draft.config.protection.chosen.site_side(keys)
        return Observed(side, self._meter) if self._meter else side

    def _recorded_side(self, name: str, keys: SiteKeys) -> SiteSide:
        side = self._site_side(keys)
        return self._recorder.watch(self.sites[name], keys, side) if self._recorder else side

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
        self._host.draft.settle(common_state(checkpoint).schema)
        require_same_terms(self._terms, facts["terms"])
        for name, state in self._host.restore(checkpoint).items():
            self.sites[name].state = state
        self._server.restore(checkpoint.round)
        self.greet()

    @contextmanager
    def _reasons(self) -> Iterator[None]:
        """A real server never learns why a site abstained. Here the reader owns the sites too."""
        try:
            yield
        except FederationError as error:
            for name, site in self._host.reports.items():
                if site.failure:
                    reason = f"{error}\nAt {name}: {explain(site.failure)}"
                    raise FederationError(reason) from site.failure
            raise
