"""The real protocol for one round, in clear and with a stand-in for training, to see its sums.

So a plan needs no formula for any method, and fits a user's own as well.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import torch

from sealfed.base import arrays, wire
from sealfed.base.arrays import Tensors
from sealfed.data.examples import Examples
from sealfed.data.schema import Schema
from sealfed.learning.pretrained.sparse_state import SPARSE
from sealfed.learning.task import Setup
from sealfed.learning.training import Sums, Trainer, TrainingOptions
from sealfed.protection import plaintext
from sealfed.protection.description import Exchange, RoundContext, SiteSide
from sealfed.protection.pricing import Traffic
from sealfed.protection.requests import Kind, MeanRequest, SumRequest
from sealfed.protection.secret import SiteKeys
from sealfed.runtime.simulation.federation import Simulation
from sealfed.runtime.study import StudyDraft

_ENOUGH_SITES = 8  # With one of each rank, these stand for all the others.


class StandIn:
    """A trainer that makes small random changes, and scores nothing."""

    def __init__(self, real: Trainer) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def train(self, start: Tensors, examples: Examples, course: TrainingOptions) -> Tensors:
        changes = self.gradient(start, examples, 0)
        names = [*self.real.weights.aliases, *(name for name in start if name.endswith(SPARSE))]
        return {name: start[name] + changes.get(name, 0) for name in names}

    def gradient(self, state: Tensors, examples: Examples, rows: int) -> Tensors:
        return {name: 1e-3 * torch.randn_like(state[name]) for name in self.real.weights.parameters}

    def score(self, state: Tensors | None, examples: Examples, rows: int, final: bool) -> Sums:
        return self.real.score(None, examples, 0, final)


class DryRun(Simulation):
    def __init__(self, draft: StudyDraft, stand_in: type[StandIn]) -> None:
        def equip(schema: Schema) -> Setup:
            setup = draft.equip(schema)
            return replace(setup, trainer=cast(Trainer, stand_in(setup.trainer)))

        self._traffic: dict[str, dict[str, Traffic]] = defaultdict(lambda: defaultdict(Traffic))
        self._stage, self._current = "open", Traffic()
        super().__init__(replace(draft, equip=equip))

    def play(self) -> None:
        study, names = self.study, list(self.sites)
        self._kinds = {name: (study.ranks.get(name), study.budgets.get(name)) for name in names}
        self._examples = {kind: name for name, kind in self._kinds.items()}
        # A few sites' rows might fit no exact model.
        enough = names if study.config.task.is_exact else names[:_ENOUGH_SITES]
        self.cast = sorted({*self._examples.values(), *enough})
        turns = study.config.method.traits.turning_points
        later = turns(study.config.method) if turns else []
        self._rounds = sorted({1, *(number for number in later if number <= study.config.rounds)})
        self.seconds_of_method: dict[str, float] = {}  # For one site, by stage.
        with self._reasons():
            for number in self._rounds:
                self._stage, timer = self.stage_of(number), self._run_log.timer
                before = dict(timer.seconds)
                self._server.play("train", number, self.cast)
                own = sum(timer.seconds[phase] - before[phase] for phase in ("factor", "calibrate"))
                self.seconds_of_method[self._stage] = own / len(self.cast)
            self._stage, self.values = "close", self._values()
            self._server.play("close", study.config.rounds + 1, self.cast)
        if not study.folds:  # Their rounds are all part of the closing one.
            self.values = self._values()

    def _values(self) -> dict[str, int]:
        """The most that a site has shared in a round so far, and the most in clear."""
        played = [self.sites[name] for name in self.cast]
        return {
            "shared_values": max(site.shared_values for site in played),
            "clear_values": max(site.clear_values for site in played),
        }

    def stage_of(self, number: int) -> str:
        """The name of the played round that stands for this one."""
        return f"round {max(played for played in self._rounds if played <= number)}"

    def traffic(self, stage: str, site: str) -> Traffic:
        played = self._traffic[stage]
        return played[site if site in played else self._examples[self._kinds[site]]]

    def relay_bytes(self) -> int:
        site = self.sites[self.cast[0]]
        return len(site.state.seal(SiteKeys(), ""))

    def deliver(self, message: bytes, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        for name in names:
            self._current = self._traffic[self._stage][name]
            [(_, reply)] = super().deliver(message, [name])
            for way, data in (("down", message), ("up", reply)):
                is_sum = wire.unpack(data).header.get("scheme") == plaintext.SCHEME
                cost = self._current.plaintext if is_sum else self._current.other
                cost.update({way: len(data), "exchanges": way == "down"})
            yield name, reply

    def mean(self, request: MeanRequest, context: RoundContext) -> Exchange[dict[str, Any]]:
        self._current.means.append((arrays.describe(request.values), tuple(request.precise)))
        return plaintext.PlainSide().mean(request, context)

    def total(self, request: SumRequest, context: RoundContext) -> Exchange[list[float]]:
        self._current.totals.append([int((request.kinds == kind).sum()) for kind in Kind])
        return plaintext.PlainSide().total(request, context)

    def _site_side(self, keys: SiteKeys) -> SiteSide:
        return self
