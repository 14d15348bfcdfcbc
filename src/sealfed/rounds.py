"""What a site does in each stage of a run: scale its inputs, follow the method, take scores."""

import logging
from collections.abc import Generator
from dataclasses import astuple, dataclass, field, fields, replace
from functools import partial
from itertools import count, islice
from typing import Any

from sealfed import seeds
from sealfed.clock import Clock
from sealfed.config import Config
from sealfed.data import scaling
from sealfed.data.examples import SiteData
from sealfed.errors import ConfigError
from sealfed.methods.base import Learner, Method, Round, Steps
from sealfed.protection.base import Share, Tally
from sealfed.site import Play
from sealfed.state import State, Tensors
from sealfed.training import Score, Trainer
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
    own_scores: dict[str, Any] = field(default_factory=dict)
    federation_scores: dict[str, Any] = field(default_factory=dict)

    def play(self, stage: str, number: int, state: State) -> Play:
        if stage == "open":
            if self.data.raw:
                totals = yield Tally(scaling.moments(self.data.train))
                state = replace(state, scaling=scaling.from_moments(totals))
            return state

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
        )
        self.own_scores = {}
        if steps := self.method.round if stage == "train" else self.method.finish:
            yield from self._follow(steps, site)
        state = replace(
            state,
            shared=_copied(site.shared),
            personal=_copied(site.personal),
            rounds_trained=state.rounds_trained + (stage == "train"),
        )
        yield from self._score(state)
        return state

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
            if not isinstance(request, Share):
                raise ConfigError(
                    f"The method yielded a {type(request).__name__}. "
                    "Write `yield share(...)` or `yield from site.average(...)`."
                )
            answer = yield request
            self.trainer.seed(seed(step))

    def _score(self, state: State) -> Generator[Tally, Any, None]:
        """Even the federation's scores stay here: an exact accuracy gives away its denominator."""
        test = scaling.applied(state.scaling, self.data.test)
        own = {
            kind: self.clock("evaluate", self.trainer.score, model, test) if model else Score()
            for kind, model in models(state, self.trainer.weights).items()
        }
        self.own_scores = {kind: score.report() for kind, score in own.items()}
        if any(score.diverged for score in own.values()):
            log.warning("%s has a test loss that is not finite. Check its test data.", self.name)
        totals = iter((yield Tally([part for score in own.values() for part in astuple(score)])))
        sums = {kind: Score(*islice(totals, len(fields(Score)))) for kind in own}
        self.federation_scores = {kind: total.report() for kind, total in sums.items()}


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


def _copied(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
