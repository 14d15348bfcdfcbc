"""What a site does in each stage of a run: agree on a schema, run the method, and evaluate."""

import logging
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
import torch

from sealfed.base.arrays import Floats, Tensors
from sealfed.base.errors import ConfigError
from sealfed.base.timing import Timer
from sealfed.config.method_settings import MethodSettings
from sealfed.data import scaling
from sealfed.learning.dp import statistics_budget
from sealfed.learning.dp.account import Account, Spending
from sealfed.learning.training import Sums
from sealfed.learning.weights import Weights
from sealfed.methods import outliers
from sealfed.methods.base import Learner, RoundFunction, SiteResources, step_seed
from sealfed.protection.requests import ClearRequest, MeanRequest, SumRequest, drive
from sealfed.protocol.site import Play
from sealfed.protocol.state import State, Yardstick
from sealfed.runtime.study import Study, StudyDraft

log = logging.getLogger(__name__)


@dataclass
class SiteProgram:
    name: str
    draft: StudyDraft
    timer: Timer
    secret: Callable[[str], bytes]
    spending: Spending
    own_scores: dict[str, Any] = field(default_factory=dict)
    federation_scores: dict[str, Any] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)

    def play(self, stage: str, number: int, state: State) -> Play:
        """Run the stage "open", "train" or "close". Yields requests, and returns the new state."""
        self.own_scores, self.federation_scores = {}, {}
        if stage == "open":
            local_data = self.draft.local_data
            size = local_data.size(self.name)
            budget = statistics_budget.budget(self.draft.config, self.spending, self.name, size)
            schema, scale = yield from local_data.agree(self.name, budget)
            if self.draft.warm_start:
                schema, scale = self.draft.warm_start.encoding(schema, scale)
            state = replace(state, schema=schema.to_json(), scaling=scale)
        # A site that joins late gets the schema and the shared tensors by relay.
        study = self.draft.settle(state.schema)
        start, data = study.start, study.sites[self.name]
        state = replace(
            state, shared=state.shared or start.shared, personal=state.personal or start.personal
        )
        if stage == "open" and study.config.task.scores_base:
            yield from self._score(study, {"base": state.shared | state.personal}, state, True)
        if stage == "open" and not self.draft.method.begin:
            return state

        method, size = self.draft.method, len(data.train)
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
                data=scaling.applied(state.scaling, study.pooled or data.train),
                trainer=study.trainer,
                account=Account(self.spending, self.name, steps_planned),
                secret=self.secret,
                pooled_model=study.pooled_model,
            ),
        )
        sent = None
        if steps := {"open": method.begin, "train": method.round, "close": method.finish}[stage]:
            sent = yield from _run_method(steps, site, state.yardstick)
            state = replace(state, shared=_copied(site.shared), personal=_copied(site.personal))
        if stage == "open":
            return state
        self.figures = site.figures
        kinds = models(state, study.trainer.weights)
        if stage == "close":
            yield from self._score(study, kinds, state, True)
            return state
        totals = yield from self._score(study, kinds, state, False, outliers.summands(sent))
        yardstick = outliers.next_yardstick(state.yardstick, totals)
        return replace(state, rounds_trained=state.rounds_trained + 1, yardstick=yardstick)

    def _score(
        self,
        study: Study,
        kinds: dict[str, Tensors | None],
        state: State,
        final: bool,
        more: Sequence[float] = (),
    ) -> Generator[SumRequest, Any, Floats]:
        """Evaluate, and sum the scores. Returns the totals of `more`, which share that sum.

        The server gets no score, since an exact accuracy gives away its denominator.
        """
        most = None if final else study.config.eval.rows
        if most == 0:
            self.federation_scores = dict.fromkeys(kinds)
            return np.zeros(len(more))
        test, trainer = scaling.applied(state.scaling, study.sites[self.name].test), study.trainer
        own: dict[str, Sums] = {}
        for kind, model in kinds.items():
            scored = next((own[other] for other in own if _alike(kinds[other], model)), None)
            rows = most or len(test)
            own[kind] = scored or self.timer("evaluate", trainer.score, model, test, rows, final)
        self.own_scores = {kind: trainer.report(sums) for kind, sums in own.items()}
        if any(sums["diverged"] for sums in own.values()):
            log.warning("%s has a test loss that is not finite. Check its test data.", self.name)
        parts = [np.asarray(part) for sums in own.values() for part in sums.values()]
        numbers = np.concatenate([*map(np.ravel, parts), more]).tolist()
        flat, _ = yield SumRequest(numbers, optional=not final)
        if flat is None:
            self.federation_scores = dict.fromkeys(kinds)
            return np.zeros(len(more))
        *runs, rest = np.split(np.array(flat), np.cumsum([part.size for part in parts]))
        totals = (
            r.reshape(p.shape) if p.ndim else float(r[0]) for r, p in zip(runs, parts, strict=True)
        )
        pooled = {kind: {name: next(totals) for name in sums} for kind, sums in own.items()}
        self.federation_scores = {kind: trainer.report(sums) for kind, sums in pooled.items()}
        if (
            final
            and "global" in own
            and (poor := outliers.poor_score(own["global"], pooled["global"]))
        ):
            log.warning(
                "%s: the global model has %s. Check that this site's labels are not flipped, or "
                "coded otherwise than the others'.",
                *(self.name, poor),
            )
        return rest


def _run_method(
    steps: RoundFunction, site: Learner, yardstick: Yardstick | None
) -> Generator[MeanRequest | ClearRequest | SumRequest, Any, outliers.UpdateSize | None]:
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
