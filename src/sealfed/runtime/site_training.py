"""One site's part in training one model, which is the study's or a fold's."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import torch

from sealfed import methods
from sealfed.base.arrays import Tensors
from sealfed.base.errors import ConfigError, UpdateError
from sealfed.base.timing import Timer
from sealfed.config.method_settings import MethodSettings
from sealfed.data import scaling
from sealfed.data.examples import Examples, SiteData
from sealfed.learning import selection
from sealfed.learning.dp.account import Account, Spending
from sealfed.learning.selection import Candidate
from sealfed.learning.weights import Weights
from sealfed.methods import outliers
from sealfed.methods.base import Learner, Method, RoundFunction, SiteResources, step_seed
from sealfed.protection.requests import ClearRequest, MeanRequest, Request, SumRequest, drive
from sealfed.protocol.state import State, Yardstick
from sealfed.runtime.study import Study

Models = dict[str, Tensors | None]

_BATCHES = 30  # Into which the validation rows are divided, to compare models on each.


@dataclass
class SiteTraining:
    """The states that it takes and gives carry the best models so far, if there is validation."""

    name: str
    study: Study
    method: Method
    data: SiteData
    timer: Timer
    secret: Callable[[str], bytes]
    spending: Spending
    pooled_model: dict[int, Tensors] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)  # What the method last reported.
    sent: outliers.UpdateSize | None = None  # The size of the last round's update.
    alone: Tensors | None = None  # These three are set by `finish`.
    best_round: int | None = None
    kept: str | None = None

    def begin(self, state: State) -> Generator[Request, Any, State]:
        """Run the method's step before the first round, if it has one."""
        return (yield from self._run(self.method.begin, 0, state)) if self.method.begin else state

    def round(self, number: int, state: State) -> Generator[Request, Any, State]:
        """Play a round of the method, and keep the personal model if it is the best so far."""
        after = yield from self._run(self.method.round, number, _current(state))
        personal = self._validated(self._models(after)["personal"], after, number)
        personal = selection.better(selection.best(state.personal), personal)
        shared = selection.with_first(after.shared, selection.first(state.shared))
        return replace(
            after,
            shared=selection.stored(shared, selection.best(state.shared)),
            personal=selection.stored(after.personal, personal),
            rounds_trained=state.rounds_trained + 1,
        )

    def validation_summands(self, state: State) -> list[float]:
        """This site's part in the sum that `keep_if_best` reads. Empty if none is needed."""
        found = self._validated(self._models(state)["global"], state, state.round)
        if found is None:
            return []
        is_finite = math.isfinite(found.loss)
        return [found.loss * found.rows if is_finite else 0, found.rows, not is_finite]

    def keep_if_best(self, number: int, state: State, totals: Sequence[float]) -> State:
        """Keep the global model if it has the least validation loss so far, over all sites."""
        loss, rows, diverged = totals if len(totals) else (0, 0, 0)
        if diverged or not rows:
            return state
        found = Candidate(selection.current(state.shared), float(loss / rows), round(rows), number)
        best = selection.better(selection.best(state.shared), found)
        return replace(state, shared=selection.stored(state.shared, best))

    def finish(self, number: int, state: State) -> Generator[Request, Any, State]:
        """Go back to the best round, run the method's last step, and choose this site's model."""
        best, personal = selection.best(state.shared), selection.best(state.personal)
        state = _current(state)
        if best:
            state, self.best_round = replace(state, shared=best.tensors), best.round
        if self.method.finish:
            state = yield from self._run(self.method.finish, number, state)
        self.alone = (yield from self._train_alone(state)) if trains_alone(self.study) else None
        if (validation := self.data.validation) is None:
            return state
        kinds = self._models(state) | {"alone": self.alone}
        if found := selection.better(personal, self._validated(kinds["personal"], state, number)):
            kinds["personal"] = found.tensors
        held = {kind: model for kind in ("personal", "global", "alone") if (model := kinds[kind])}
        rows = torch.arange(len(validation))
        batches = [validation.subset(part) for part in filter(len, rows.tensor_split(_BATCHES))]
        self.kept = selection.choose(
            {kind: [self._loss(held[kind], batch, state) for batch in batches] for kind in held}
        )
        return replace(state, personal=held[self.kept])

    def _train_alone(self, state: State) -> Generator[Request, Any, Tensors | None]:
        """What the method `local` would give this site. It asks for no sum."""
        local, start = methods.resolve("local"), self.study.start
        if self.method is local:
            return None
        solo = replace(self, method=local, data=replace(self.data, pooled=None))
        state = State({}, start.shared | start.personal, state.scaling)
        try:
            for number in range(1, self.study.config.rounds + 1):
                state = yield from solo.round(number, state)
        except UpdateError:  # A model that diverges alone must not keep the site from closing.
            return None
        best = selection.best(state.personal)
        return best.tensors if best else state.personal

    def _validated(self, model: Tensors | None, state: State, number: int) -> Candidate | None:
        if model is None or self.data.validation is None:
            return None
        rows = self.data.validation
        return Candidate(model, self._loss(model, rows, state), len(rows), number)

    def _loss(self, model: Tensors, examples: Examples, state: State) -> float:
        scaled = scaling.applied(state.scaling, examples)
        sums = self.timer("evaluate", self.study.trainer.score, model, scaled, len(scaled), False)
        return math.inf if sums["diverged"] else float(sums["loss"] / max(1, sums["count"]))

    def _models(self, state: State) -> Models:
        return models(state, self.study.trainer.weights)

    def _run(
        self, steps: RoundFunction, number: int, state: State
    ) -> Generator[Request, Any, State]:
        study, method, size = self.study, self.method, len(self.data.train)
        steps_planned = study.config.rounds * method.trainings * study.trainer.steps(size)
        if method.last_epochs:
            steps_planned += study.trainer.steps(size, method.last_epochs(study.config.method))
        # Copies, so that a method which works in place cannot spoil the last whole round.
        site = Learner(
            name=self.name,
            round=number,
            config=study.config,
            shared=_copied(state.shared),
            personal=_copied(state.personal),
            rounds_trained=state.rounds_trained,
            rank=study.ranks.get(self.name),
            budget=study.budgets.get(self.name),
            timer=self.timer,
            resources=SiteResources(
                data=scaling.applied(state.scaling, self.data.pooled or self.data.train),
                trainer=study.trainer,
                account=Account(self.spending, self.name, steps_planned),
                secret=self.secret,
                groups=self.data.groups,
                pooled_model=self.pooled_model,
            ),
        )
        self.sent = yield from _run_method(steps, site, state.yardstick)
        self.figures = site.figures
        shared = state.shared if alike(site.shared, state.shared) else _copied(site.shared)
        return replace(state, shared=shared, personal=_copied(site.personal))


def trains_alone(study: Study) -> bool:
    """Whether each site also trains a model on its own, to see what it gains by joining."""
    config = study.config
    if config.eval.alone is not None:
        return config.eval.alone
    return not study.trainer.weights.is_private and config.task.trains_alone(study.schema)


def models(state: State, weights: Weights) -> Models:
    """The global and the personal model, each None where the method has no such thing."""
    state = _current(state)
    has_global = weights.aliases.keys() <= state.shared.keys()
    has_personal = not weights.aliases.keys().isdisjoint(state.personal)
    return {
        "global": state.shared if has_global else None,
        "personal": state.shared | state.personal if has_personal else None,
    }


def alike(first: Tensors | None, second: Tensors | None) -> bool:
    if not (first and second) or first.keys() != second.keys():
        return False
    pairs = ((first[name], second[name]) for name in first)
    return all(a.dtype == b.dtype and a.device == b.device and torch.equal(a, b) for a, b in pairs)


def _current(state: State) -> State:
    shared, personal = selection.current(state.shared), selection.current(state.personal)
    return replace(state, shared=shared, personal=personal)


def _run_method(
    steps: RoundFunction, site: Learner, yardstick: Yardstick | None
) -> Generator[Request, Any, outliers.UpdateSize | None]:
    """Run a method's steps, each with its own random stream, and check what they would send.

    Returns how far training moved the model, if anything was sent after it.
    """
    seeds = (step_seed(site.config, site.name, site.round, step) for step in count())
    sent = None

    def answer(request: object) -> Generator[Any, Any, Any]:
        nonlocal sent
        _check_request(request, site.settings)
        if site.update_size and not isinstance(request, SumRequest):
            sent = site.update_size
            if "updates" not in site.config.data.accept_differences:
                outliers.check_update_norm(sent, yardstick)
        found, sites = yield request
        site.trainer.seed(next(seeds))
        return (found, sites) if isinstance(request, SumRequest) else found

    site.trainer.seed(next(seeds))
    if isinstance(requests := steps(site), Generator):
        yield from drive(requests, answer)
    return sent


def _check_request(request: object, settings: MethodSettings) -> None:
    if not isinstance(request, MeanRequest | ClearRequest | SumRequest):
        raise ConfigError(
            f"The method yielded a {type(request).__name__}. "
            "Write `yield share(...)` or `yield from site.average(...)`."
        )
    if isinstance(request, ClearRequest) and request.step not in settings.traits.clear_steps:
        raise ConfigError(
            f'The method would send its step "{request.step}" to the server in clear, which '
            f'method.name = "{settings.name}" does not allow. Nothing of it was sent.'
        )


def _copied(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
