"""What cka-lora and she-lora share: scoring columns, and averaging with a few encrypted."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from sealfed.base import lowrank
from sealfed.base.arrays import Floats, Tensors
from sealfed.base.lowrank import Factors
from sealfed.learning.pretrained import lora_state
from sealfed.methods.base import Learner, Round
from sealfed.methods.lora import keep_own_cut, svd_seed
from sealfed.methods.selective import SelectiveSettings
from sealfed.protection.requests import ClearRequest, share
from sealfed.protection.selective import scores
from sealfed.protection.selective.order_preserving import OrderPreservingEncoder

if TYPE_CHECKING:
    from sealfed.learning.language.calibration import Activations
    from sealfed.learning.language.trainer import LoraTrainer


class ColumnSettings(SelectiveSettings):
    hidden_columns: NonNegativeInt = 19
    """For `cka-lora`, the most columns of a layer's matrix A that are encrypted."""


@dataclass(frozen=True)
class AgreedColumns:
    """One matrix's agreed columns. This site encrypts the first `own`, and all sites `common`."""

    columns: NDArray[np.intp]
    own: int
    common: int


@dataclass(frozen=True)
class BestColumns:
    """A site's best columns of one matrix."""

    best: NDArray[np.intp]
    scores: Floats
    encoder: OrderPreservingEncoder

    def encoded(self) -> list[NDArray[np.int64]]:
        return [self.encoder.columns(self.best), self.encoder.scores(self.scores)]


def observe(site: Learner, trained: Tensors) -> "Activations":
    trainer, rows = cast("LoraTrainer", site.trainer), site.settings.calibration_rows
    return site.timer("calibrate", trainer.observe, trained, site.data, rows)


def propose(
    site: Learner, trained: Tensors, activations: "Activations", counts: Mapping[str, int]
) -> dict[str, BestColumns]:
    proposals = {}
    for name, factors in lora_state.matrices(trained).items():
        score = scores.wanda(factors.a, activations.input_norms[name])
        best = np.argsort(-score, kind="stable")[: counts[name]]
        encoder = OrderPreservingEncoder(site.local.secret(f"{site.round}/{name}"), len(score))
        proposals[name] = BestColumns(best, score[best], encoder)
    return proposals


def aggregate(
    site: Learner, trained: Tensors, hidden: Mapping[str, AgreedColumns], cap: int
) -> Round:
    """Average the adapters, with the agreed columns encrypted and the others in clear.

    The paper's ratio is columns over m + n: the share of an adapter's values that is encrypted.
    """
    own = lora_state.matrices(trained)
    site.shared = yield from _mean(site, own, lora_state.head(trained), hidden)
    keep_own_cut(site)
    size = sum(len(factors.b) + factors.a.shape[1] for factors in own.values())
    counts = {name: len(each.columns) for name, each in hidden.items()}
    site.figures |= {
        "nominal_ratio": sum(min(cap, factors.a.shape[1]) for factors in own.values()) / size,
        "actual_ratio": sum(each.common for each in hidden.values()) / size,
        "hidden_columns": counts,
    }


def _mean(
    site: Learner, own: Mapping[str, Factors], head: Tensors, hidden: Mapping[str, AgreedColumns]
) -> Generator[Any, Any, Tensors]:
    """The next global adapter."""
    old, values, readable = lora_state.matrices(site.shared), {}, {}
    origin: dict[str, Any] = lora_state.head(site.shared)
    for name, factors in own.items():
        columns, mine, common = hidden[name].columns, hidden[name].own, hidden[name].common
        values[name], origin[name] = factors.columns(columns), old[name].columns(columns)
        values[name][:, mine:] = origin[name][:, common:] = 0
        a = factors.a.copy()
        a[:, columns[:mine]] = 0
        readable[name] = Factors(factors.b, np.delete(a, columns[:common], 1))
    mean = yield share(values | head, site.examples, origin=origin)

    rank = np.array(lora_state.rank(site.shared))
    clear = yield ClearRequest("svd", lowrank.as_arrays(readable) | {"rank": rank}, site.examples)

    adapter = {}
    for name, rest in lowrank.by_module(clear).items():
        whole, seed = (
            _joined(rest, mean[name], hidden[name]),
            svd_seed(site.config.seed, site.round, name),
        )
        adapter[name] = site.timer("factor", lowrank.truncated, whole, old[name].rank, seed)
    return lora_state.tensors(adapter) | {name: mean[name] for name in head}


def _joined(rest: Factors, values: NDArray[Any], hidden: AgreedColumns) -> Factors:
    """`values` in the agreed columns, plus `rest` in all but those that every site encrypts."""
    columns, width = hidden.columns, rest.a.shape[1] + hidden.common
    a = np.zeros((rest.rank + len(columns), width))
    a[: rest.rank, np.delete(np.arange(width), columns[: hidden.common])] = rest.a
    a[rest.rank + np.arange(len(columns)), columns] = 1
    return Factors(np.hstack([rest.b, values]), a)
