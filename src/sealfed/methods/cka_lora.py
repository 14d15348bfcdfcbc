"""CKA-LoRA (Han et al. 2026): a few columns of each A are encrypted, and all else goes in clear.

The server's steps are in `selective.steps`.
"""

from collections.abc import Generator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sealfed import lowrank
from sealfed.language import calibration, parts
from sealfed.lowrank import Factors
from sealfed.methods.base import Learner, Method, Round
from sealfed.methods.lora import keep_own_cut, seed_for
from sealfed.protection.base import Reveal, share
from sealfed.selective import scores
from sealfed.selective.disguise import Disguise
from sealfed.state import Tensors

Columns = dict[str, NDArray[np.intp]]


def cka_lora(site: Learner) -> Round:
    keep_own_cut(site)
    trained = site.train(site.personal)
    own, rows = parts.matrices(trained), site.settings.calibration_rows
    seen = site.clock("calibrate", calibration.observe, site.trainer, trained, site.data, rows)
    quotas = yield from _quotas(site, seen)
    wanda = {name: scores.wanda(own[name].a, seen.input_norms[name]) for name in own}
    hidden = yield from _negotiate(site, wanda, quotas)
    adapter = None
    while adapter is None:
        adapter = yield from _aggregate(site, own, parts.head(trained), hidden)
    site.shared = adapter
    keep_own_cut(site)
    site.figures = _ratios(own, hidden, site.settings.hidden_columns)


def _quotas(site: Learner, seen: calibration.Seen) -> Generator[Reveal, Any, dict[str, int]]:
    """How many columns each matrix hides. Those of one block share its quota."""
    if not site.settings.quotas:
        return dict.fromkeys(seen.block_of, site.settings.hidden_columns)
    similarity = site.clock("calibrate", scores.cka, seen.outputs)
    importance = scores.importance(similarity, site.settings.beta)
    agreed = yield Reveal("quotas", {"importance": importance})
    return {name: int(agreed["quotas"][block]) for name, block in seen.block_of.items()}


def _negotiate(
    site: Learner, wanda: Mapping[str, NDArray[Any]], quotas: Mapping[str, int]
) -> Generator[Reveal, Any, Columns]:
    proposals, disguises = {}, {}
    for name, score in wanda.items():
        disguise = disguises[name] = Disguise(site.secret(f"{site.round}/{name}"), len(score))
        best = np.argsort(-score, kind="stable")[: quotas[name]]
        proposals[name] = np.stack([disguise.columns(best), disguise.scores(score[best])])
    agreed = yield Reveal("negotiation", proposals)
    return {name: np.sort(disguises[name].true_columns(agreed[name])) for name in wanda}


def _aggregate(
    site: Learner, own: Mapping[str, Factors], head: Tensors, hidden: Columns
) -> Generator[Any, Any, Tensors | None]:
    """The next global adapter, or None if a site left and the two parts have other weights."""
    old = parts.matrices(site.shared)
    values = {name: own[name].columns(hidden[name]) for name in own}
    origin = {name: old[name].columns(hidden[name]) for name in own} | parts.head(site.shared)
    mean = yield share(values | head, site.examples, origin=origin)
    present = site.present

    readable = {name: Factors(f.b, np.delete(f.a, hidden[name], 1)) for name, f in own.items()}
    rank = np.array(parts.rank(site.shared))
    clear = yield Reveal("svd", lowrank.as_arrays(readable) | {"rank": rank}, site.examples)
    if site.present != present:
        return None

    adapter = {}
    for name, rest in lowrank.by_module(clear).items():
        whole, seed = _joined(rest, mean[name], hidden[name]), seed_for(site, name)
        adapter[name] = site.clock("factor", lowrank.truncated, whole, old[name].rank, seed)
    return parts.tensors(adapter) | {name: mean[name] for name in head}


def _joined(rest: Factors, values: NDArray[Any], columns: NDArray[np.intp]) -> Factors:
    """The matrix with `values` in `columns` and `rest` in all the others."""
    width = rest.a.shape[1] + len(columns)
    a = np.zeros((rest.rank + len(columns), width))
    a[: rest.rank, np.delete(np.arange(width), columns)] = rest.a
    a[rest.rank + np.arange(len(columns)), columns] = 1
    return Factors(np.hstack([rest.b, values]), a)


def _ratios(own: Mapping[str, Factors], hidden: Columns, cap: int) -> dict[str, Any]:
    """The paper's ratio is columns over m + n: the share of an adapter's values that is hidden."""
    size = sum(len(factors.b) + factors.a.shape[1] for factors in own.values())
    counts = {name: len(columns) for name, columns in hidden.items()}
    return {
        "nominal_ratio": sum(min(cap, factors.a.shape[1]) for factors in own.values()) / size,
        "actual_ratio": sum(counts.values()) / size,
        "hidden_columns": counts,
    }


METHOD = Method(cka_lora, finish=keep_own_cut)
