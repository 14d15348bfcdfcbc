"""What a site does in each stage of a run: scale its inputs, follow the method, take scores."""

import logging
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import torch

from sealfed import seeds
from sealfed.clock import Clock
from sealfed.config import Config
from sealfed.data import scaling
from sealfed.data.examples import SiteData
from sealfed.errors import ConfigError
from sealfed.methods.base import Learner, Method, Round, Steps
from sealfed.protection.base import Reveal, Share, Tally
from sealfed.site import Play
from sealfed.state import State, Tensors
from sealfed.training import Sums, Trainer
from sealfed.weights import Weights

log = logging.getLogger(__name__)


@dataclass
class Rounds:
    name: str
    config: Config
    method: Method
    data: SiteData
    trainer: Trainer
    clock: Clock
    secret: Callable[[str], bytes]
    rank: int | None = None
    own_scores: dict[str, Any] = field(default_factory=dict)
    federation_scores: dict[str, Any] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)

    def play(self, stage: str, number: int, state: State) -> Play:
        self.own_scores, self.federation_scores = {}, {}
        if stage == "open" and self.data.raw:
            totals, _ = yield Tally(scaling.moments(self.data.train))
            state = replace(state, scaling=scaling.from_moments(totals))
        if stage == "open" and self.config.model.pretrained:
            yield from self._score({"base": state.shared | state.personal}, state, final=True)

        # Copies, so that a method which works in place cannot spoil the last whole round.
        site = Learner(
            self.name,
            number,
            state.rounds_trained,
            self.config,
            _copied(state.shared),
            _copied(state.personal),
            scaling.applied(state.scaling, self.data.train),
            self.trainer,
            self.clock,
            self.secret,
            self.rank,
        )
        method = self.method
        if steps := {"open": method.begin, "train": method.round, "close": method.finish}[stage]:
            yield from self._follow(steps, site)
            state = replace(state, shared=_copied(site.shared), personal=_copied(site.personal))
        self.figures = site.figures
        if stage != "open":
            yield from self._score(models(state, self.trainer.weights), state, stage == "close")
        return replace(state, rounds_trained=state.rounds_trained + (stage == "train"))

    def _follow(self, steps: Steps, site: Learner) -> Round:
        """Seeding each step keeps a site's luck apart from other sites, retries and restarts."""
        seed = partial(seeds.derive, self.config.seed, self.name, site.round)
        self.trainer.seed(seed(0))
        requests, answer = steps(site), None
        if not isinstance(requests, Generator):
            return
        for step in count(1):
            try:
                request = requests.send(answer)
            except StopIteration:
                return
            if not isinstance(request, Share | Reveal):
                raise ConfigError(
                    f"The method yielded a {type(request).__name__}. "
                    "Write `yield share(...)` or `yield from site.average(...)`."
                )
            answer, site.present = yield request
            self.trainer.seed(seed(step))

    def _score(
        self, kinds: dict[str, Tensors | None], state: State, final: bool
    ) -> Generator[Tally, Any, None]:
        """Even the federation's scores stay here: an exact accuracy gives away its denominator."""
        most = None if final else self.config.eval.rows
        if most == 0:
            self.federation_scores = dict.fromkeys(kinds)
            return
        test, trainer = scaling.applied(state.scaling, self.data.test), self.trainer
        own: dict[str, Sums] = {}
        for kind, model in kinds.items():
            scored = next((own[other] for other in own if _alike(kinds[other], model)), None)
            rows = most or len(test)
            own[kind] = scored or self.clock("evaluate", trainer.score, model, test, rows, final)
        self.own_scores = {kind: trainer.report(sums) for kind, sums in own.items()}
        if any(sums["diverged"] for sums in own.values()):
            log.warning("%s has a test loss that is not finite. Check its test data.", self.name)
        numbers, _ = yield Tally([number for sums in own.values() for number in sums.values()])
        totals = iter(numbers)
        self.federation_scores = {
            kind: trainer.report({name: next(totals) for name in sums})
            for kind, sums in own.items()
        }


def first_state(method: Method, config: Config, weights: Weights) -> State:
    private = method.private(config.method, weights) if method.private else ()
    initial = weights.read()
    return State(
        shared={name: tensor for name, tensor in initial.items() if name not in private},
        personal={name: tensor for name, tensor in initial.items() if name in private},
    )


def models(state: State, weights: Weights) -> dict[str, Tensors | None]:
    """The global and the personal model, each None where the method has no such thing."""
    has_global = weights.aliases.keys() <= state.shared.keys()
    has_personal = not weights.aliases.keys().isdisjoint(state.personal)
    return {
        "global": state.shared if has_global else None,
        "personal": state.shared | state.personal if has_personal else None,
    }


def _alike(first: Tensors | None, second: Tensors | None) -> bool:
    if not (first and second) or first.keys() != second.keys():
        return False
    return all(torch.equal(first[name], second[name]) for name in first)


def _copied(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
