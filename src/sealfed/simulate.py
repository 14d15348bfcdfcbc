"""A whole federation in one process. Its sites and its server exchange real bytes."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from sealfed.ckks.key import SecretKey
from sealfed.clock import Clock
from sealfed.config import Config
from sealfed.coordinator import Coordinator, Outcome
from sealfed.errors import ConfigError, FederationError, explain
from sealfed.folder import FORMAT, RunFolder
from sealfed.methods import MethodSource
from sealfed.models import Builder
from sealfed.protection.leader import provide
from sealfed.result import Result
from sealfed.rounds import Rounds
from sealfed.selective import steps
from sealfed.site import Site
from sealfed.state import State
from sealfed.study import Draft, Study, prepare
from sealfed.supervised import Loss
from sealfed.traffic import Traffic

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
    on_round: OnRound | None = None,
) -> Result:
    """Train with all sites in this process. With no config and no sites, it runs the demo.

    `model`, `sites`, `loss` and `method` take the place of the config's. Nothing is written
    unless `out` names a folder. `on_round` gets each line of rounds.jsonl as its round ends.
    """
    started = time.perf_counter()
    if config is None and sites is not None:
        config = Config()
    if not isinstance(config, Config):
        config = Config(**config) if isinstance(config, Mapping) else Config.load(config)
    if record and out is None:
        raise ConfigError("record=True needs a folder for the transcript: pass out= too.")
    folder = None if out is None else RunFolder(Path(out), overwrite)

    cudnn = torch.backends.cudnn
    repeatable = cudnn.flags(cudnn.enabled, deterministic=True, allow_tf32=cudnn.allow_tf32)
    with torch.random.fork_rng(range(torch.cuda.device_count())), repeatable, torch.enable_grad():
        draft = prepare(config, model, sites, loss, method)
        return Simulation(draft, folder, record).run(started, on_round)


class Simulation:
    def __init__(self, draft: Draft, folder: RunFolder | None = None, record: bool = False) -> None:
        config, key, self._clock = draft.config, SecretKey.generate(), Clock()
        protection, adders = provide(config.protection, key)
        adders = {**adders, **steps.for_method(config)}
        self._draft, self._folder = draft, folder
        names = sorted(draft.holdings.names)
        self._work = {name: Rounds(name, draft, self._clock, key.derive) for name in names}
        self.sites = {
            name: Site(name, config, key, protection, work, State({}), self._clock)
            for name, work in self._work.items()
        }
        self._traffic = Traffic(self.deliver, folder.record if folder and record else None)
        self._server = Coordinator(config, names, adders, self._traffic, self._clock)
        self._base: dict[str, Any] = {}

    def deliver(self, message: bytes, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """A site answers only when the server is ready for it, so one upload exists at a time."""
        for name in names:
            site = self.sites[name]
            reply = site.handle(message)
            if site.failure and site.opening:
                raise site.failure
            yield name, reply

    @cached_property
    def study(self) -> Study:
        """Plays the opening round, in which the sites settle it."""
        with self._reasons():
            self._base = self._scores(self._server.open())
        assert self._draft.study is not None
        return self._draft.study

    def run(self, started: float, on_round: OnRound | None = None) -> Result:
        study, folder = self.study, self._folder
        path = folder.path if folder else None
        result = Result(study.config, study.schema, path, study.trainer.weights, {})
        if folder:
            folder.begin(study, self._draft.from_python)
        try:
            with self._reasons():
                for number in range(1, study.config.rounds + 1):
                    result.rounds.append(self._train(number))
                    if folder:
                        folder.add_round(result.rounds[-1])
                    if on_round:
                        on_round(result.rounds[-1])
                closing = self._server.close()
            result.site_scores = {name: work.own_scores for name, work in self._work.items()}
        finally:
            # A run that stops early keeps the models of its last whole round.
            result.states = {name: site.state for name, site in self.sites.items()}
            if folder and result.rounds:
                folder.save_models(result)

        scores = self._base | self._scores(closing)
        self._examine(result, scores)
        result.summary = self._summary(result, closing, time.perf_counter() - started) | scores
        if folder:
            folder.finish(result.summary)
        return result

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

    def _train(self, number: int) -> dict[str, Any]:
        started = time.perf_counter()
        up, down = self._traffic.total("up"), self._traffic.total("down")
        outcome = self._server.train(number)
        return {
            "round": number,
            "sites": outcome.sites,
            "absent": outcome.absent,
            "rejected": outcome.rejected,
            "sums": outcome.sums,
            "bytes_up": self._traffic.total("up") - up,
            "bytes_down": self._traffic.total("down") - down,
            "seconds": time.perf_counter() - started,
            **self._scores(outcome),
            "figures": self._work[outcome.sites[0]].figures,
        }

    def _examine(self, result: Result, scores: dict[str, Any]) -> None:
        """Public data needs no federation, so each model is scored on it once."""
        exam, start = self.study.exam, self.study.start
        for kind, model in {
            "base": start.shared | start.personal,
            "global": result.tensors(),
        }.items():
            if exam and model:
                scores[kind] = (scores[kind] or {}) | self._clock("evaluate", exam, model)

    def _summary(self, result: Result, closing: Outcome, seconds: float) -> dict[str, Any]:
        config = result.config
        shared = max(site.shared_values for site in self.sites.values())
        clear = max(site.clear_values for site in self.sites.values())
        return {
            "format": FORMAT,
            "method": "custom" if "method" in self._draft.from_python else config.method.name,
            "protection": config.protection.name,
            "sites": len(self.sites),
            "rounds": config.rounds,
            "shared_values": shared,
            "clear_values": shared if config.protection.name == "none" else clear,
            "bytes_up": self._traffic.total("up"),
            "bytes_down": self._traffic.total("down"),
            "bytes_up_split": self._traffic.bytes["up"],
            "bytes_down_split": self._traffic.bytes["down"],
            "bytes_plaintext": 4 * shared * sum(len(line["sites"]) for line in result.rounds),
            "absences": sum(len(line["absent"]) for line in result.rounds),
            "unscored": closing.absent,
            "seconds": {"total": seconds, **self._clock.seconds},
            "data": self.study.account(self._draft.holdings.left_out),
            "ranks": self.study.ranks or None,
            "figures": result.rounds[-1]["figures"],
            "base": None,
        }

    def _scores(self, outcome: Outcome) -> dict[str, Any]:
        """The server has none, but every site that saw the round through has the same."""
        return dict(self._work[outcome.sites[0]].federation_scores)
