"""The real protocol for one round, in clear and with a stand-in for training, to see its sums.

So a plan needs no formula for any method, and fits a user's own as well.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch

from sealfed.base import arrays, wire
from sealfed.base.arrays import Tensors
from sealfed.data.examples import Examples
from sealfed.data.schema import Schema
from sealfed.learning.task import Setup
from sealfed.learning.training import Sums, Trainer, TrainingOptions
from sealfed.protection import plaintext
from sealfed.protection.requests import Exchange, MeanRequest, Protection, RoundContext
from sealfed.runtime.simulation.federation import Simulation
from sealfed.runtime.study import StudyDraft

_ENOUGH_SITES = 8  # With one of each rank, these stand for all the others.


@dataclass
class Script:
    """What one site sends and gets in one stage."""

    means: list[tuple[tuple[arrays.Spec, ...], tuple[str, ...]]] = field(default_factory=list)
    tallies: list[int] = field(default_factory=list)  # How many numbers each has.
    plain: Counter[str] = field(default_factory=Counter)  # The bytes of all those, unprotected,
    other: Counter[str] = field(default_factory=Counter)  # and the bytes that no protection alters.


class StandIn:
    """A trainer that makes small random changes, and scores nothing."""

    def __init__(self, real: Trainer) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def train(self, start: Tensors, examples: Examples, course: TrainingOptions) -> Tensors:
        changes = self.gradient(start, examples, 0)
        return {name: start[name] + changes.get(name, 0) for name in self.real.weights.aliases}

    def gradient(self, state: Tensors, examples: Examples, rows: int) -> Tensors:
        return {name: 1e-3 * torch.randn_like(state[name]) for name in self.real.weights.parameters}

    def score(self, state: Tensors | None, examples: Examples, rows: int, final: bool) -> Sums:
        return self.real.score(None, examples, 0, final)


class DryRun(Simulation):
    def __init__(self, draft: StudyDraft, stand_in: type[StandIn]) -> None:
        def equip(schema: Schema) -> Setup:
            setup = draft.equip(schema)
            return replace(setup, trainer=cast(Trainer, stand_in(setup.trainer)))

        self._scripts: dict[str, dict[str, Script]] = defaultdict(lambda: defaultdict(Script))
        self._stage, self._script = "open", Script()
        super().__init__(replace(draft, equip=equip))

    def play(self) -> None:
        study, names = self.study, list(self.sites)
        self._kinds = {name: (study.ranks.get(name), study.budgets.get(name)) for name in names}
        self._examples = {kind: name for name, kind in self._kinds.items()}
        self.cast = sorted({*self._examples.values(), *names[:_ENOUGH_SITES]})
        with self._reasons():
            self._stage, timer = "train", self._run_log.timer
            before = dict(timer.seconds)
            self._server.play("train", 1, self.cast)
            own = sum(timer.seconds[phase] - before[phase] for phase in ("factor", "calibrate"))
            self.seconds_of_method = own / len(self.cast)  # For one site in one round.
            self._stage = "close"
            self._server.play("close", study.config.rounds + 1, self.cast)

    def script(self, stage: str, site: str) -> Script:
        played = self._scripts[stage]
        return played[site if site in played else self._examples[self._kinds[site]]]

    def relay_bytes(self) -> int:
        return len(self.sites[self.cast[0]].state.seal(self._key, ""))

    def deliver(self, message: bytes, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        for name in names:
            self._script = self._scripts[self._stage][name]
            [(_, reply)] = super().deliver(message, [name])
            for way, data in (("down", message), ("up", reply)):
                is_sum = wire.unpack(data).header.get("scheme") == plaintext.SCHEME
                (self._script.plain if is_sum else self._script.other)[way] += len(data)
            yield name, reply

    def mean(self, share: MeanRequest, line: RoundContext) -> Exchange[dict[str, Any]]:
        self._script.means.append((arrays.describe(share.values), tuple(share.precise)))
        return plaintext.Plain().mean(share, line)

    def tally(self, numbers: Sequence[float], line: RoundContext) -> Exchange[list[float]]:
        self._script.tallies.append(len(numbers))
        return plaintext.Plain().tally(numbers, line)

    def _protection(self, configured: Protection) -> Protection:
        return self
