"""Checkpoints and results, from the reports of this process's sites. A simulation has them all."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from sealfed.data import generators
from sealfed.learning.dp.account import Spending
from sealfed.output.checkpoints import Checkpoint
from sealfed.output.reports import run_report
from sealfed.output.run_folder import SPENDING
from sealfed.output.run_log import RunLog
from sealfed.output.scores import least_loss
from sealfed.output.tracking import Tracking
from sealfed.protocol.outcome import RoundOutcome
from sealfed.protocol.state import State
from sealfed.runtime import resume
from sealfed.runtime.local_site import SiteReport
from sealfed.runtime.result import Result
from sealfed.runtime.study import Study, StudyDraft

_COMMON = "common"


@contextmanager
def deterministic() -> Iterator[None]:
    """Training that repeats bit for bit, and leaves the caller's random state alone."""
    cudnn = torch.backends.cudnn
    exact = cudnn.flags(cudnn.enabled, deterministic=True, allow_tf32=cudnn.allow_tf32)
    forked = torch.random.fork_rng(range(torch.cuda.device_count()))
    with forked, generators.restored(), exact, torch.enable_grad():
        yield


def common_state(checkpoint: Checkpoint) -> State:
    return State({}).with_common(checkpoint.read(_COMMON))


class SiteHost:
    def __init__(self, draft: StudyDraft, run_log: RunLog) -> None:
        self.draft, self.run_log = draft, run_log
        names, folder = sorted(draft.local_data.names), run_log.folder
        self.spending = (
            Spending(folder.path / SPENDING, folder.keeps_spending) if folder else Spending()
        )
        self._tracking = Tracking(draft.config.log, folder.path if folder else None)
        self.reports = {name: SiteReport(State({})) for name in names}  # Each site's latest.
        # What most sites held after the last whole round. Only its common part counts.
        self.global_state = State({})
        self._known: dict[str, Any] = {"scores": {}, "own": {}, "shared": 0, "clear": 0}
        self._rows = {name: draft.local_data.digest(name) for name in names} if folder else {}

    @property
    def study(self) -> Study:
        assert self.draft.study is not None
        return self.draft.study

    @property
    def has_final_scores(self) -> bool:
        return bool(self._known["own"])

    def begin(self) -> None:
        if (folder := self.run_log.folder) and not folder.names:
            folder.begin(self.study.config, self.reports)
            self.spending.begin()

    def receive(self, name: str, report: SiteReport, workers: int = 1) -> None:
        self.reports[name], self.spending.entries[name] = report, report.spent
        for phase, seconds in report.seconds.items():
            self.run_log.timer.seconds[phase] += seconds / workers
        if report.failure and report.is_fatal:
            raise report.failure

    def end_round(self, outcome: RoundOutcome, **more: Any) -> None:
        """The server has no scores, but all the sites of a round have the same."""
        report, known = self.reports[outcome.majority[0]], self._known
        self.global_state, rounds = report.state, [each.round for each in self.reports.values()]
        self.run_log.attend(outcome)
        # The closing round holds all the rounds of every fold.
        if not (outcome.stage == "close" and self.draft.config.eval.folds):
            known["shared"] = max(known["shared"], *(each.shared_values for each in rounds))
            known["clear"] = max(known["clear"], *(each.clear_values for each in rounds))
        scores = report.round.federation_scores
        if outcome.stage == "train":
            self.run_log.end_round(outcome, scores | {"figures": report.round.figures} | more)
            self._tracking.update(self.study.config, self.run_log.rounds)
        else:
            known["scores"] |= scores
        if outcome.stage == "close":
            known["own"] = {name: each.round.own_scores for name, each in self.reports.items()}

    def save(self, outcome: RoundOutcome, **facts: Any) -> None:
        """The common state is stored once, and a personal one only when it has changed."""
        if not self.run_log.folder:
            return
        states = {name: self.reports[name].state for name in outcome.sites}
        messages = {_COMMON: self.global_state.common_bytes()}
        if outcome.stage != "open":
            messages |= {f"site/{n}": s.personal_bytes() for n, s in states.items() if s.personal}
        trained = {name: report.state.rounds_trained for name, report in self.reports.items()}
        facts |= {"known": self._known, "trained": trained, "rows": self._rows}
        self.run_log.save(outcome.round, facts | {"from_python": self.draft.from_python}, messages)

    def restore(self, checkpoint: Checkpoint) -> dict[str, State]:
        """Returns each site's state. Check the settings first, since this cuts the log back."""
        resume.require_same_rows(self._rows, checkpoint)
        self.global_state, self._known = common_state(checkpoint), checkpoint.facts["known"]
        for name in self.reports:
            state = replace(self.global_state, rounds_trained=checkpoint.facts["trained"][name])
            if f"site/{name}" in checkpoint.files:
                state = state.with_personal(checkpoint.read(f"site/{name}"))
            self.reports[name] = SiteReport(state)
        self.run_log.restore(checkpoint)
        return {name: report.state for name, report in self.reports.items()}

    def result(self, *, save: bool = True) -> Result:
        """The models as they stand, saved if there is a folder."""
        study, folder = self.study, self.run_log.folder
        # A site that was not sampled lately would otherwise be left with an older global state.
        states = {
            name: replace(
                self.global_state,
                personal=report.state.personal or study.start.personal,
                rounds_trained=report.state.rounds_trained,
            )
            for name, report in self.reports.items()
        }
        path = folder.path if folder else None
        result = Result(study.config, study.schema, path, study.trainer.weights, states)
        result.rounds, result.site_scores = self.run_log.rounds, self._known["own"]
        if save and folder and study.config.task.has_model:
            result.save(folder)
        return result

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """A run that stops early keeps the models of its last whole round, if the disk allows."""
        try:
            yield
        except BaseException:
            self._tracking.abort()
            with suppress(OSError):
                if self.run_log.rounds:
                    self.result()
            raise

    def finish(
        self, unscored: Sequence[str], attendance: Mapping[str, Any] | None = None, **more: Any
    ) -> Result:
        """`more` is added to the summary."""
        result, study, known = self.result(), self.study, self._known
        scores = dict(known["scores"])
        # Public data needs no federation, so each model is scored on it once.
        models = {"base": study.start.shared | study.start.personal, "global": result.tensors()}
        for kind, model in models.items():
            if study.public_evaluation and model:
                found = self.run_log.timer("evaluate", study.public_evaluation, model)
                scores[kind] = (scores.get(kind) or {}) | found
        config, shared = study.config, known["shared"]
        uploads = sum(len(line["sites"]) for line in result.rounds) * (1 + (config.eval.folds or 0))
        result.summary = self.run_log.summary(config, unscored, attendance) | scores
        result.summary |= {
            "method": "custom" if "method" in self.draft.from_python else config.method.name,
            "from_python": self.draft.from_python,
            "shared_values": shared,
            "clear_values": known["clear"] if config.protection.chosen.encrypts else shared,
            "bytes_plaintext": 4 * shared * uploads,
            "data": study.account(self.draft.local_data.left_out),
            "class_weights": bool(config.train.class_weights),
            "least_loss": least_loss(result.rounds) if config.fraction == 1 else None,
            "ranks": study.ranks or None,
            "figures": result.rounds[-1]["figures"] if result.rounds else {},
            "privacy": self.spending.summary(config.privacy.delta, self.draft.method.adds_noise),
            **more,
        }
        if len(known["own"]) == 1:  # A deployed site.
            [result.summary["own"]] = known["own"].values()
        result.summary |= config.task.publish(
            study.schema, self.draft.local_data, self.run_log.folder
        )
        if errors := [line["l1_error"] for line in result.rounds if "l1_error" in line]:
            result.summary["l1_error"] = fmean(errors)
        if self.run_log.folder:
            self._tracking.finish(config, result.rounds, result.summary)
            self.run_log.folder.finish(result.summary)
            run_report.write(self.run_log.folder.path)
        return result
