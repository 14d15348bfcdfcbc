"""The sites of one process, with their checkpoints and results. A simulation has all of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from sealfed.base.errors import DataError
from sealfed.learning.dp.account import Spending
from sealfed.output.checkpoints import Checkpoint
from sealfed.output.reports import run_report
from sealfed.output.run_folder import SPENDING
from sealfed.output.run_log import RunLog
from sealfed.protection.ckks.key import SecretKey
from sealfed.protection.requests import Protection
from sealfed.protocol.coordinator import RoundOutcome
from sealfed.protocol.site import Site
from sealfed.protocol.state import State
from sealfed.runtime.result import Result
from sealfed.runtime.site_program import SiteProgram
from sealfed.runtime.study import Study, StudyDraft

_COMMON = "common"


@contextmanager
def deterministic() -> Iterator[None]:
    """Training that repeats bit for bit, and leaves the caller's random state alone."""
    cudnn = torch.backends.cudnn
    exact = cudnn.flags(cudnn.enabled, deterministic=True, allow_tf32=cudnn.allow_tf32)
    with torch.random.fork_rng(range(torch.cuda.device_count())), exact, torch.enable_grad():
        yield


class SiteHost:
    def __init__(
        self,
        draft: StudyDraft,
        key: SecretKey,
        protection: Protection,
        run_log: RunLog,
        rounds: type[SiteProgram] = SiteProgram,
    ) -> None:
        self.draft, self.run_log = draft, run_log
        names, timer = sorted(draft.local_data.names), run_log.timer
        folder = run_log.folder
        self.spending = (
            Spending(folder.path / SPENDING, folder.keeps_spending) if folder else Spending()
        )
        self.work = {name: rounds(name, draft, timer, key.derive, self.spending) for name in names}
        self.sites = {
            name: Site(name, draft.config, key, protection, work, State({}), timer)
            for name, work in self.work.items()
        }
        self._known: dict[str, Any] = {"scores": {}, "own": {}, "shared": 0, "clear": 0}
        self._rows = {name: draft.local_data.digest(name) for name in names} if folder else {}
        # What most sites held after the last whole round. Only its common part counts.
        self.global_state = State({})

    @property
    def study(self) -> Study:
        assert self.draft.study is not None
        return self.draft.study

    @property
    def has_final_scores(self) -> bool:
        return bool(self._known["own"])

    def begin(self) -> None:
        if (folder := self.run_log.folder) and not folder.names:
            folder.begin(self.study.config, self.sites, self.draft.from_python)
            self.spending.begin()

    def note(self, outcome: RoundOutcome, **more: Any) -> None:
        """Take in a whole round. The server has no scores, but its sites all have the same."""
        work, known = self.work[outcome.majority[0]], self._known
        self.global_state = self.sites[work.name].state
        self.run_log.attend(outcome)
        known["shared"] = max(
            known["shared"], *(site.shared_values for site in self.sites.values())
        )
        known["clear"] = max(known["clear"], *(site.clear_values for site in self.sites.values()))
        if outcome.stage == "train":
            self.run_log.end_round(
                outcome, work.federation_scores | {"figures": work.figures} | more
            )
        else:
            known["scores"] |= work.federation_scores
        if outcome.stage == "close":
            known["own"] = {name: work.own_scores for name, work in self.work.items()}

    def save(self, outcome: RoundOutcome, **facts: Any) -> None:
        """The common state is stored once, and a personal one only when it has changed."""
        if not self.run_log.folder:
            return
        states = {name: self.sites[name].state for name in outcome.sites}
        messages = {_COMMON: self.global_state.common_bytes()}
        if outcome.stage != "open":
            messages |= {f"site/{n}": s.personal_bytes() for n, s in states.items() if s.personal}
        trained = {name: site.state.rounds_trained for name, site in self.sites.items()}
        facts |= {"known": self._known, "trained": trained, "rows": self._rows}
        self.run_log.save(outcome.round, facts, messages)

    def require_same_rows(self, checkpoint: Checkpoint) -> None:
        """With other rows, or another order, what a model was trained on could become its test."""
        stored = checkpoint.facts.get("rows", self._rows)  # An older checkpoint has no digests.
        if changed := [name for name, rows in self._rows.items() if stored.get(name) != rows]:
            raise DataError(
                f'The run cannot be resumed: the rows of site "{changed[0]}", their order or their '
                f"split are not those of round {checkpoint.round}. Put the data and its settings "
                "back as they were, or start a new run in another folder."
            )

    @staticmethod
    def common_state(checkpoint: Checkpoint) -> State:
        return State({}).with_common(checkpoint.read(_COMMON))

    def restore(self, checkpoint: Checkpoint) -> None:
        self.global_state = common = self.common_state(checkpoint)
        self.draft.settle(common.schema)
        for name, site in self.sites.items():
            site.state = replace(common, rounds_trained=checkpoint.facts["trained"][name])
            if f"site/{name}" in checkpoint.files:
                site.state = site.state.with_personal(checkpoint.read(f"site/{name}"))
        self._known = checkpoint.facts["known"]

    def result(self) -> Result:
        """The models as they stand, saved if there is a folder."""
        study, folder = self.study, self.run_log.folder
        # A site that was not drawn lately would otherwise be left with an older global state.
        states = {
            name: replace(
                self.global_state,
                personal=site.state.personal or study.start.personal,
                rounds_trained=site.state.rounds_trained,
            )
            for name, site in self.sites.items()
        }
        result = Result(
            study.config,
            study.schema,
            folder.path if folder else None,
            study.trainer.weights,
            states,
        )
        result.rounds, result.site_scores = self.run_log.rounds, self._known["own"]
        if folder:
            result.save(folder)
        return result

    @contextmanager
    def keeping_models(self) -> Iterator[None]:
        """A run that stops early keeps the models of its last whole round, if the disk allows."""
        try:
            yield
        except BaseException:
            with suppress(OSError):
                if self.run_log.rounds:
                    self.result()
            raise

    def finish(
        self, unscored: Sequence[str], attendance: Mapping[str, Any] | None = None
    ) -> Result:
        result, study, known = self.result(), self.study, self._known
        scores = dict(known["scores"])
        # Public data needs no federation, so each model is scored on it once.
        models = {"base": study.start.shared | study.start.personal, "global": result.tensors()}
        for kind, model in models.items():
            if study.public_evaluation and model:
                found = self.run_log.timer("evaluate", study.public_evaluation, model)
                scores[kind] = (scores.get(kind) or {}) | found
        config, shared = study.config, known["shared"]
        result.summary = self.run_log.summary(config, unscored, attendance) | scores
        result.summary |= {
            "method": "custom" if "method" in self.draft.from_python else config.method.name,
            "shared_values": shared,
            "clear_values": shared if config.protection.name == "none" else known["clear"],
            "bytes_plaintext": 4 * shared * sum(len(line["sites"]) for line in result.rounds),
            "data": study.account(self.draft.local_data.left_out),
            "ranks": study.ranks or None,
            "figures": result.rounds[-1]["figures"] if result.rounds else {},
            "privacy": self.spending.summary(config.privacy.delta, self.draft.method.adds_noise),
        }
        if errors := [line["l1_error"] for line in result.rounds if "l1_error" in line]:
            result.summary["l1_error"] = fmean(errors)
        if self.run_log.folder:
            self.run_log.folder.finish(result.summary)
            run_report.write(self.run_log.folder.path)
        return result
