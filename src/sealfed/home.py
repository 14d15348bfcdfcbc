"""The sites of one process, with their checkpoints and results. A simulation has all of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from sealfed.checkpoints import Checkpoint
from sealfed.ckks.key import SecretKey
from sealfed.coordinator import Outcome
from sealfed.errors import DataError
from sealfed.folder import SPENDING
from sealfed.ledger import Ledger
from sealfed.privacy.account import Spending
from sealfed.protection.base import Protection
from sealfed.reports import of_run
from sealfed.result import Result
from sealfed.rounds import Rounds
from sealfed.site import Site
from sealfed.state import State
from sealfed.study import Draft, Study

_COMMON = "common"


@contextmanager
def repeatably() -> Iterator[None]:
    """Training that repeats bit for bit, and leaves the caller's random state alone."""
    cudnn = torch.backends.cudnn
    exact = cudnn.flags(cudnn.enabled, deterministic=True, allow_tf32=cudnn.allow_tf32)
    with torch.random.fork_rng(range(torch.cuda.device_count())), exact, torch.enable_grad():
        yield


class Home:
    def __init__(
        self,
        draft: Draft,
        key: SecretKey,
        protection: Protection,
        ledger: Ledger,
        rounds: type[Rounds] = Rounds,
    ) -> None:
        self.draft, self.ledger = draft, ledger
        names, clock = sorted(draft.holdings.names), ledger.clock
        folder = ledger.folder
        self.spending = (
            Spending(folder.path / SPENDING, folder.keeps_spending) if folder else Spending()
        )
        self.work = {name: rounds(name, draft, clock, key.derive, self.spending) for name in names}
        self.sites = {
            name: Site(name, draft.config, key, protection, work, State({}), clock)
            for name, work in self.work.items()
        }
        self._known: dict[str, Any] = {"scores": {}, "own": {}, "shared": 0, "clear": 0}
        self._rows = {name: draft.holdings.digest(name) for name in names} if folder else {}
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
        if (folder := self.ledger.folder) and not folder.names:
            folder.begin(self.study.config, self.sites, self.draft.from_python)
            self.spending.begin()

    def note(self, outcome: Outcome, **more: Any) -> None:
        """Take in a whole round. The server has no scores, but its sites all have the same."""
        work, known = self.work[outcome.majority[0]], self._known
        self.global_state = self.sites[work.name].state
        self.ledger.attend(outcome)
        known["shared"] = max(
            known["shared"], *(site.shared_values for site in self.sites.values())
        )
        known["clear"] = max(known["clear"], *(site.clear_values for site in self.sites.values()))
        if outcome.stage == "train":
            self.ledger.end_round(
                outcome, work.federation_scores | {"figures": work.figures} | more
            )
        else:
            known["scores"] |= work.federation_scores
        if outcome.stage == "close":
            known["own"] = {name: work.own_scores for name, work in self.work.items()}

    def save(self, outcome: Outcome, **facts: Any) -> None:
        """The common state is stored once, and a personal one only when it has changed."""
        if not self.ledger.folder:
            return
        states = {name: self.sites[name].state for name in outcome.sites}
        messages = {_COMMON: self.global_state.common_bytes()}
        if outcome.stage != "open":
            messages |= {f"site/{n}": s.personal_bytes() for n, s in states.items() if s.personal}
        trained = {name: site.state.rounds_trained for name, site in self.sites.items()}
        facts |= {"known": self._known, "trained": trained, "rows": self._rows}
        self.ledger.save(outcome.round, facts, messages)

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
        study, folder = self.study, self.ledger.folder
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
        result.rounds, result.site_scores = self.ledger.rounds, self._known["own"]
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
                if self.ledger.rounds:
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
            if study.exam and model:
                found = self.ledger.clock("evaluate", study.exam, model)
                scores[kind] = (scores.get(kind) or {}) | found
        config, shared = study.config, known["shared"]
        result.summary = self.ledger.summary(config, unscored, attendance) | scores
        result.summary |= {
            "method": "custom" if "method" in self.draft.from_python else config.method.name,
            "shared_values": shared,
            "clear_values": shared if config.protection.name == "none" else known["clear"],
            "bytes_plaintext": 4 * shared * sum(len(line["sites"]) for line in result.rounds),
            "data": study.account(self.draft.holdings.left_out),
            "ranks": study.ranks or None,
            "figures": result.rounds[-1]["figures"] if result.rounds else {},
            "privacy": self.spending.summary(config.privacy.delta, self.draft.method.adds_noise),
        }
        if errors := [line["l1_error"] for line in result.rounds if "l1_error" in line]:
            result.summary["l1_error"] = fmean(errors)
        if self.ledger.folder:
            self.ledger.folder.finish(result.summary)
            of_run.write(self.ledger.folder.path)
        return result
