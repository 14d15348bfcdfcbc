"""What a site does in each stage of a run: agree on a schema, run the method, and evaluate."""

import logging
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sealfed.base.timing import Timer
from sealfed.data import scaling
from sealfed.data.examples import Examples, SiteData
from sealfed.learning import metrics, selection
from sealfed.learning.dp import statistics_budget
from sealfed.learning.dp.account import Spending
from sealfed.learning.training import Sums
from sealfed.methods import outliers
from sealfed.protection.requests import Kind, Request, SumRequest
from sealfed.protocol.site_round import Play
from sealfed.protocol.state import State
from sealfed.runtime.site_training import Models, SiteTraining, alike, models
from sealfed.runtime.study import Study, StudyDraft

log = logging.getLogger(__name__)

SumsByModel = dict[str, Sums]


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
        if stage == "open":
            if study.config.task.scores_base:
                base = self._evaluate({"base": state.shared | state.personal}, data.test, state)
                self.own_scores, self.federation_scores = yield from self._final_scores(base)
            state = yield from self._training().begin(state)
            # Sites may build the model with other weights. As common state, the majority's count.
            first = start.shared if study.folds else {}
            return replace(state, shared=selection.with_first(state.shared, first))
        return (yield from (self._train if stage == "train" else self._close)(number, state))

    @property
    def _study(self) -> Study:
        assert self.draft.study is not None
        return self.draft.study

    def _training(self, fold: Mapping[str, SiteData] | None = None) -> SiteTraining:
        study = self._study
        return SiteTraining(
            name=self.name,
            study=study,
            method=self.draft.method,
            data=(fold or study.sites)[self.name],
            timer=self.timer,
            secret=self.secret,
            spending=self.spending,
            pooled_model={} if fold else study.pooled_model,
        )

    def _train(self, number: int, state: State) -> Play:
        """The server gets no score, since an exact accuracy gives away its denominator."""
        study = self._study
        training, rows = self._training(), study.config.eval.rows
        state = yield from training.round(number, state)
        kinds = models(state, study.trainer.weights)
        self.figures, self.federation_scores = training.figures, dict.fromkeys(kinds)
        own = {}
        if rows != 0:
            own = self._evaluate(kinds, training.data.test, state, rows, final=False)
        self.own_scores, validation = self._reports(own), training.validation_summands(state)
        if not (own or validation):
            return state
        more = {"sizes": outliers.summands(training.sent), "validation": validation}
        if (totals := (yield from _summed(own | {"more": more}, optional=True))) is None:
            return state
        rest = totals.pop("more")
        self.federation_scores |= self._reports(totals)
        state = training.keep_if_best(number, state, rest["validation"])
        return replace(state, yardstick=outliers.next_yardstick(state.yardstick, rest["sizes"]))

    def _close(self, number: int, state: State) -> Play:
        training = self._training()
        start = State(selection.first(state.shared), self._study.start.personal, state.scaling)
        state = yield from training.finish(number, state)
        self.figures = training.figures
        sums = self._evaluate_final(training, state)
        training.alone = None  # All simulated sites wait at the next sum at once.
        own, federation = yield from self._final_scores(sums)
        if folds := self._study.folds:
            sums = yield from self._cross_validate(folds, start)
            own_folds, all_folds = yield from self._final_scores(sums)
            # With no test rows anywhere, these are the only scores that there are.
            if not (federation["global"] or federation["personal"]):
                own, federation = own_folds, all_folds | {"scored_by": "cross_validation"}
            own = own | {"cross_validation": own_folds}
            federation["cross_validation"] = {"folds": len(folds)} | {
                kind: all_folds[kind] for kind in ("global", "personal")
            }
        if training.kept:
            own["kept"], federation["best_round"] = training.kept, training.best_round
        self.own_scores, self.federation_scores = own, federation
        return state

    def _cross_validate(
        self, folds: Sequence[Mapping[str, SiteData]], start: State
    ) -> Generator[Request, Any, SumsByModel]:
        """Train from the start for each fold, and add up this site's sums over the held-out rows.

        All folds are part of the closing round, so they have one set of members. Only the sums
        over all folds are shared, and none of a single fold.
        """
        rounds, found = self._study.config.rounds, []
        for index, fold in enumerate(folds, 1):
            if self.name == min(self._study.sites):
                log.info("Cross-validation: fold %d of %d.", index, len(folds))
            training = self._training(fold)
            state = yield from training.begin(start)
            for number in range(1, rounds + 1):
                state = yield from training.round(number, state)
                if validation := training.validation_summands(state):
                    totals, _ = yield SumRequest(validation)
                    state = training.keep_if_best(number, state, totals)
            state = yield from training.finish(rounds + 1, state)
            found.append(self._evaluate_final(training, state))
        return {
            kind: {name: sum(each[kind][name] for each in found) for name in sums}
            for kind, sums in found[0].items()
            if all(kind in each for each in found)
        }

    def _evaluate_final(self, training: SiteTraining, state: State) -> SumsByModel:
        kinds = models(state, self._study.trainer.weights)
        kinds |= {"alone": training.alone} if training.alone else {}
        return self._evaluate(kinds, training.data.test, state)

    def _evaluate(
        self,
        kinds: Models,
        test: Examples,
        state: State,
        rows: int | None = None,
        final: bool = True,
    ) -> SumsByModel:
        test, score = scaling.applied(state.scaling, test), self._study.trainer.score
        own: SumsByModel = {}
        for kind, model in kinds.items():
            scored = next((own[other] for other in own if alike(kinds[other], model)), None)
            own[kind] = scored or self.timer(
                "evaluate", score, model, test, rows or len(test), final
            )
        if any(sums["diverged"] for sums in own.values()):
            log.warning("%s has a test loss that is not finite. Check its test data.", self.name)
        return own

    def _final_scores(
        self, own: SumsByModel
    ) -> Generator[SumRequest, Any, tuple[dict[str, Any], dict[str, Any]]]:
        """This site's scores and the federation's. How it does alone is never shared."""
        reports = self._reports(own)
        own.pop("alone", None)
        is_withheld = yield from self._few_keep_their_own(own)
        shared = [kind for kind in own if not (is_withheld and kind == "personal")]
        pooled = yield from _summed({kind: own[kind] for kind in shared})
        assert pooled is not None
        if "global" in own and (poor := outliers.poor_score(own["global"], pooled["global"])):
            log.warning(
                "%s: the global model has %s. Check that this site's labels are not flipped, or "
                "coded otherwise than the others'.",
                *(self.name, poor),
            )
        federation = dict.fromkeys(own) | self._reports(pooled)
        curves = {kind: metrics.class_curves(sums) for kind, sums in pooled.items()}
        if curves := {kind: found for kind, found in curves.items() if found}:
            federation["curves"] = curves | {"labels": self._study.schema.labels}
        return reports, federation

    def _few_keep_their_own(self, own: SumsByModel) -> Generator[SumRequest, Any, bool]:
        """Whether the personal totals, less the global ones, would be a sum of too few sites.

        A site that keeps the global model adds the same to both, so it drops out of the difference.
        """
        config = self._study.config
        if not config.eval.validation_share or "personal" not in own:
            return False
        [sites], _ = yield SumRequest([float(own["personal"]["loss"] != own["global"]["loss"])])
        return bool(0 < round(sites) < config.min_sites)

    def _reports(self, found: SumsByModel) -> dict[str, Any]:
        return {kind: self._study.trainer.report(sums) for kind, sums in found.items()}


def _summed(
    own: Mapping[str, Sums], optional: bool = False
) -> Generator[SumRequest, Any, SumsByModel | None]:
    """The totals over all sites, in one exchange. None if an optional sum was lost."""
    parts = [np.asarray(part) for sums in own.values() for part in sums.values()]
    names = [name for sums in own.values() for name in sums]
    each = [Kind.COUNT if name in metrics.TABLES_OF_COUNTS else Kind.REAL for name in names]
    kinds = np.repeat(np.array(each, np.uint8), [part.size for part in parts])
    flat, _ = yield SumRequest(np.concatenate([*map(np.ravel, parts)]), optional, kinds)
    if flat is None:
        return None
    runs = np.split(np.array(flat), np.cumsum([part.size for part in parts[:-1]]))
    totals = (
        r.reshape(p.shape) if p.ndim else float(r[0]) for r, p in zip(runs, parts, strict=True)
    )
    return {kind: {name: next(totals) for name in sums} for kind, sums in own.items()}
