"""From a dry run, prices and a few timed steps to a plan."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from sealfed.base.arrays import Floats
from sealfed.base.errors import ConfigError
from sealfed.config.protections import PLAINTEXT, PROTECTIONS, described
from sealfed.config.settings import Config
from sealfed.data import scaling
from sealfed.output.run_log import SUM_OF_TWO
from sealfed.protection.pricing import Cost, Job, Traffic
from sealfed.protocol import coordinator
from sealfed.protocol.relay import BUNDLE_SIZE
from sealfed.runtime.site_host import deterministic
from sealfed.runtime.site_training import models, trains_alone
from sealfed.tools.plan.dry_run import DryRun
from sealfed.tools.plan.estimator import Estimator
from sealfed.tools.plan.link import Link, own_tcp

_MOST_IN_A_SUM = 8  # The dry run trains no more sites than it must.


def plan(
    config: Config | Mapping[str, Any] | str | Path | None = None,
    *,
    bandwidth: float = 100,
    latency: float = 0,
    loss: float = 0,
    tcp: str | None = None,
    tolerance: float = 1e-4,
) -> dict[str, Any]:
    """Estimate a run's bytes, time and error under each protection, without training.

    Args:
        config: As for `run`.
        bandwidth: Of the server's link, in Mbit/s.
        latency: From a site to the server and back, in milliseconds.
        loss: The percentage of packets that are lost.
        tcp: The parties' congestion control, "bbr" or "cubic". By default, this machine's.
        tolerance: The error in one value for which ckks-classic's primes are chosen.

    Returns:
        What `sealfed plan --json` prints.

    Raises:
        ConfigError: The settings cannot work.
        DataError: The data cannot be trained on.
    """
    if not 0 < tolerance < 1:
        raise ConfigError("The tolerance must be between 0 and 1.")
    link = Link(bandwidth, latency, loss, tcp or own_tcp())
    config = Config.of(config)
    with deterministic():
        return _Forecast(config).plan(link, tolerance)


class _Forecast:
    def __init__(self, config: Config) -> None:
        module = config.task.resolved(config).estimator
        self._estimator: Estimator = import_module(module).ESTIMATOR(config)
        self._draft = self._estimator.draft(_for_dry_run(config))
        self._dry_run = DryRun(self._draft, self._estimator.stand_in)
        started = time.perf_counter()
        self._dry_run.play()
        self._seconds_of_dry_run = time.perf_counter() - started
        self._study, self._names = self._dry_run.study, list(self._dry_run.sites)
        self._trainer = self._study.trainer.real  # type: ignore[attr-defined]
        self._config = config = config.resolved(len(self._names))
        self._samples = [
            coordinator.sampled(config, self._names, n + 1) for n in range(config.rounds)
        ]

    def plan(self, link: Link, tolerance: float) -> dict[str, Any]:
        config, study, dry_run = self._config, self._study, self._dry_run
        with dry_run.pool.running() as workers:
            work = self._seconds_of_work()
        if config.task.is_exact:  # The dry run has done all its work, in one process.
            work, workers = self._seconds_of_dry_run, 1
        protections = []
        for row, price in self._quotes(tolerance):
            total, one_round = self._cost(cache(partial(self._priced, price)))
            total += self._cost_of_keys(row["name"])
            row |= {
                **{f"bytes_{way}": total[way] for way in ("up", "down")},
                "bytes_a_round": one_round["up"] + one_round["down"],
                "seconds": (work + total["nanoseconds"] / 1e9) / workers,
                "seconds_on_the_wire": (total["up"] + total["down"]) * 8e-6 / link.bandwidth,
                "seconds_a_round": self._deployed_round(one_round, work, link),
            }
            protections.append(row)
        [configured] = (each for each in protections if each["configured"])
        return {
            "method": config.method.name,
            "model": study.config.model.name if config.task.has_model else None,
            "rounds": config.rounds,
            "sites": {name: len(site.train) for name, site in study.sites.items()},
            "min_sites": config.min_sites,
            "warning": SUM_OF_TWO if len(self._samples[0]) == 2 else None,
            "data": study.account(self._draft.local_data.left_out),
            "disclosed": self._draft.local_data.disclosed(),
            **dry_run.values,
            **{key: configured[key] for key in ("bytes_up", "bytes_down")},
            "workers": workers,
            **asdict(link),
            "tolerance": tolerance,
            "protections": protections,
            "language": self._estimator.memory(study, self._trainer),
        }

    def _deployed_round(self, cost: Cost, work: float, link: Link) -> float:
        """Each site has a machine like this one, and the others wait for the largest."""
        sizes = {name: len(site.train) for name, site in self._study.sites.items()}
        rows = sum(sizes[name] for sample in self._samples for name in sample)
        last = self._samples[-1]
        computing = work * max(map(sizes.__getitem__, last)) / rows
        return computing + cost["nanoseconds"] / 1e9 / len(last) + link.seconds(cost, len(last))

    def _quotes(
        self, tolerance: float
    ) -> Iterator[tuple[dict[str, Any], Callable[[Traffic, int], Cost]]]:
        settings, one_round = (
            self._config.protection,
            self._dry_run.traffic(self._dry_run.stage_of(self._config.rounds), self._names[0]),
        )
        start = self._study.start.shared or self._study.start.personal

        def weights() -> Floats:
            return np.concatenate([start[name].double().numpy().ravel() for name in sorted(start)])

        for name in PROTECTIONS:
            protection, is_configured = described(name)(settings), name == settings.name
            has_weights = is_configured or self._config.task.trains == "model"
            job = Job(one_round, len(self._samples[0]), weights if has_weights else None, tolerance)
            for quote in protection.quotes(job):
                facts = {"name": name, "configured": is_configured and quote.as_configured}
                yield (
                    facts | quote.details | {"security_bits": protection.security_bits},
                    quote.cost,
                )

    def _priced(
        self, price: Callable[[Traffic, int], Cost], stage: str, is_repeated: bool, site: str
    ) -> Cost:
        traffic = replace(self._dry_run.traffic(stage, site), is_repeated=is_repeated)
        sites = len(self._names if stage in ("open", "close") else self._samples[0])
        return traffic.other + price(traffic, sites)

    def _cost(self, of: Callable[[str, bool, str], Cost]) -> tuple[Cost, Cost]:
        """Of the whole run, and of its last round."""
        relay, holders = self._dry_run.relay_bytes(), set(self._names)
        stages = [
            ("open", self._names),
            *((self._dry_run.stage_of(n), sites) for n, sites in enumerate(self._samples, 1)),
            ("close", self._names),
        ]
        costs, before = [], ""
        for stage, sites in stages:
            behind, holders = len(set(sites) - holders), set(sites)
            relays = Counter(up=relay * bool(behind), down=relay * behind)
            costs.append(sum((of(stage, stage == before, site) for site in sites), relays))
            before = stage
        return sum(costs, Counter()), costs[-2]

    def _cost_of_keys(self, protection: str) -> Cost:
        """One site makes them, and the server passes them on to the rest."""
        keys = described(protection)(self._config.protection).new_keys()
        size, others = sum(map(len, keys.values())), len(self._names) - 1
        return Counter(up=size * math.ceil(others / BUNDLE_SIZE), down=size * others)

    def _seconds_of_work(self) -> float:
        """Training, scoring and the method's own arithmetic, over all sites and rounds."""
        study, config, method = self._study, self._study.config, self._draft.method
        state = self._dry_run.sites[self._dry_run.cast[0]].state
        data = [scaling.applied(state.scaling, study.sites[n].train) for n in self._dry_run.cast]
        step, row = self._estimator.pace(study, self._trainer, data)
        kinds = sum(map(bool, models(state, self._trainer.weights).values()))
        visits, seconds = Counter(site for sample in self._samples for site in sample), 0.0
        for number, sample in enumerate(self._samples, 1):
            seconds += len(sample) * self._dry_run.seconds_of_method[self._dry_run.stage_of(number)]
        for name, site in study.sites.items():
            steps = method.trainings * self._trainer.steps(len(site.train))
            rows = (
                len(site.test)
                if config.eval.rows is None
                else min(config.eval.rows, len(site.test))
            )
            seconds += visits[name] * (steps * step + kinds * rows * row)
            seconds += (kinds + config.task.scores_base) * len(site.test) * row
            if method.last_epochs:
                seconds += (
                    self._trainer.steps(len(site.train), method.last_epochs(config.method)) * step
                )
            if trains_alone(study):
                seconds += config.rounds * self._trainer.steps(len(site.train)) * step
        # All folds together train on each row one time fewer than there are folds.
        trainings = config.eval.folds or 1
        return seconds * (
            trainings + (len(study.sites) - 1 if config.eval.leave_one_site_out else 0)
        )


def _for_dry_run(config: Config) -> Config:
    """With the same sums, in clear, among a few sites and with no slow SVD."""
    changes = {
        "protection": {"name": PLAINTEXT},
        "method": {"rsvd": True},
        "eval": {"error": False, "mmlu": None},
    }
    sections = {
        name: getattr(config, name).model_copy(update=each) for name, each in changes.items()
    }
    if config.min_sites > _MOST_IN_A_SUM:
        sections["min_sites"] = _MOST_IN_A_SUM
    return config.model_copy(update=sections)
