"""From a rehearsal, prices and a few timed steps to a plan."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from sealfed.base.errors import ConfigError
from sealfed.config.settings import Config
from sealfed.data import scaling
from sealfed.output.run_log import SUM_OF_TWO
from sealfed.protection.ckks.classic_key import Parameters
from sealfed.protocol import coordinator
from sealfed.runtime.site_host import deterministic
from sealfed.runtime.site_program import models
from sealfed.tools.plan import prices
from sealfed.tools.plan.dry_run import DryRun, Script
from sealfed.tools.plan.estimator import Estimator
from sealfed.tools.plan.prices import Cost

_MOST_IN_A_SUM = 8  # The rehearsal trains no more sites than it must.
_SECURITY = {"ckks": 256, "ckks-classic": 128, "none": 0}


def plan(
    config: Config | Mapping[str, Any] | str | Path | None = None,
    *,
    bandwidth: float = 100,
    tolerance: float = 1e-4,
) -> dict[str, Any]:
    """`bandwidth` is the server's, in Mbit/s. `tolerance` is ckks-classic's error for a value."""
    if not (bandwidth > 0 and 0 < tolerance < 1):
        raise ConfigError("The bandwidth must be above 0, and the tolerance between 0 and 1.")
    config = Config.of(config)
    with deterministic():
        return _Forecast(config).plan(bandwidth, tolerance)


class _Forecast:
    def __init__(self, config: Config) -> None:
        self._estimator: Estimator = import_module(config.task.estimator).ESTIMATOR(config)
        self._draft = self._estimator.draft(_for_rehearsal(config))
        self._rehearsal = DryRun(self._draft, self._estimator.stand_in)
        self._rehearsal.play()
        self._study, self._names = self._rehearsal.study, list(self._rehearsal.sites)
        self._trainer = self._study.trainer.real  # type: ignore[attr-defined]
        self._config = config = config.resolved(len(self._names))
        self._draws = [coordinator.drawn(config, self._names, n + 1) for n in range(config.rounds)]

    def plan(self, bandwidth: float, tolerance: float) -> dict[str, Any]:
        config, study, rehearsal = self._config, self._study, self._rehearsal
        with rehearsal.pool.at_work() as workers:
            work = self._seconds_of_work()
        protections = []
        for described, price in self._protections(tolerance):
            total, one_round = self._cost(cache(partial(self._priced, price)))
            protections.append(
                described
                | {
                    "security_bits": _SECURITY[described["name"]],
                    **{f"bytes_{way}": total[way] for way in ("up", "down")},
                    "bytes_a_round": one_round["up"] + one_round["down"],
                    "seconds": (work + total["nanoseconds"] / 1e9) / workers,
                    "seconds_on_the_wire": (total["up"] + total["down"]) * 8e-6 / bandwidth,
                }
            )
        [configured] = (each for each in protections if each["configured"])
        played = [rehearsal.sites[name] for name in rehearsal.cast]
        return {
            "method": config.method.name,
            "model": study.config.model.name,
            "rounds": config.rounds,
            "sites": {name: len(site.train) for name, site in study.sites.items()},
            "min_sites": config.min_sites,
            "warning": SUM_OF_TWO if len(self._draws[0]) == 2 else None,
            "data": study.account(self._draft.local_data.left_out),
            "disclosed": self._draft.local_data.disclosed(),
            "shared_values": max(site.shared_values for site in played),
            "clear_values": max(site.clear_values for site in played),
            **{key: configured[key] for key in ("bytes_up", "bytes_down")},
            "workers": workers,
            "bandwidth": bandwidth,
            "tolerance": tolerance,
            "protections": protections,
            "language": self._estimator.memory(study, self._trainer),
        }

    def _protections(
        self, tolerance: float
    ) -> Iterator[tuple[dict[str, Any], Callable[[Script, int], Cost]]]:
        chosen, sites = self._config.protection, len(self._draws[0])
        means = self._rehearsal.script("train", self._names[0]).means
        errors = [prices.tuned_error(prices.layout(*mean, sites)) for mean in means]
        described = {"name": "ckks", "relative_error": max(errors, default=0.0)}
        yield described | {"configured": chosen.name == "ckks"}, prices.tuned

        if self._config.task.trains == "model" or chosen.name == "ckks-classic":
            start = self._study.start.shared or self._study.start.personal
            weights = np.concatenate(
                [start[name].double().numpy().ravel() for name in sorted(start)]
            )
            own = Parameters(chosen.outer, chosen.inner)
            best = prices.smallest_primes(weights, sites, tolerance)
            for primes in dict.fromkeys(filter(None, [own, best])):
                keep_gain = primes == own and chosen.as_published
                described = {
                    "name": "ckks-classic",
                    "primes": primes.bits,
                    "l1_error": prices.classic_error(primes, weights, sites, keep_gain),
                    "configured": chosen.name == "ckks-classic" and primes == own,
                    "recommended": primes == best,
                }
                yield described, partial(_classical, primes)

        described = {"name": "none", "configured": chosen.name == "none"}
        yield described, lambda script, sites: prices.in_clear(script)

    def _priced(self, price: Callable[[Script, int], Cost], stage: str, site: str) -> Cost:
        script = self._rehearsal.script(stage, site)
        sites = len(self._draws[0] if stage == "train" else self._names)
        return script.other + price(script, sites)

    def _cost(self, of: Callable[[str, str], Cost]) -> tuple[Cost, Cost]:
        """Of the whole run, and of its last round."""
        relay, holders = self._rehearsal.relay_bytes(), set(self._names)
        stages = [
            ("open", self._names),
            *(("train", d) for d in self._draws),
            ("close", self._names),
        ]
        costs = []
        for stage, sites in stages:
            behind, holders = len(set(sites) - holders), set(sites)
            relays = Counter(up=relay * bool(behind), down=relay * behind)
            costs.append(sum((of(stage, site) for site in sites), relays))
        return sum(costs, Counter()), costs[-2]

    def _seconds_of_work(self) -> float:
        """Training, scoring and the method's own arithmetic, over all sites and rounds."""
        study, config, method = self._study, self._study.config, self._draft.method
        state = self._rehearsal.sites[self._rehearsal.cast[0]].state
        data = [scaling.applied(state.scaling, study.sites[n].train) for n in self._rehearsal.cast]
        step, row = self._estimator.pace(study, self._trainer, data)
        kinds = sum(map(bool, models(state, self._trainer.weights).values()))
        visits, seconds = Counter(site for draw in self._draws for site in draw), 0.0
        for name, site in study.sites.items():
            steps = method.trainings * self._trainer.steps(len(site.train))
            rows = (
                len(site.test)
                if config.eval.rows is None
                else min(config.eval.rows, len(site.test))
            )
            seconds += visits[name] * (
                steps * step + kinds * rows * row + self._rehearsal.seconds_of_method
            )
            seconds += (kinds + config.task.scores_base) * len(site.test) * row
            if method.last_epochs:
                seconds += (
                    self._trainer.steps(len(site.train), method.last_epochs(config.method)) * step
                )
        return seconds


def _classical(primes: Parameters, script: Script, sites: int) -> Cost:
    return prices.classical(script, primes)


def _for_rehearsal(config: Config) -> Config:
    """With the same sums, in clear, among a few sites and with no slow SVD."""
    changes = {
        "protection": {"name": "none"},
        "method": {"rsvd": True},
        "eval": {"error": False, "mmlu": None},
    }
    sections = {
        name: getattr(config, name).model_copy(update=each) for name, each in changes.items()
    }
    if config.min_sites > _MOST_IN_A_SUM:
        sections["min_sites"] = _MOST_IN_A_SUM
    return config.model_copy(update=sections)
