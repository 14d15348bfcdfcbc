"""From one site's uploads to mixtures of the inputs that each adapted layer saw.

A step of SGD adds to each row of A a weighted sum of the layer's inputs. What the server has is
those sums, in some columns, plus a part that lies in a space which it knows.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
import torch
from numpy.typing import NDArray

from sealfed.base import lowrank
from sealfed.base.arrays import Floats, Tensors
from sealfed.base.lowrank import A, B, Factors, Matrix, wide
from sealfed.config.settings import Config
from sealfed.learning.pretrained import lora_state
from sealfed.methods import server_optimizers
from sealfed.methods.base import Learner
from sealfed.methods.lora import svd_seed
from sealfed.protection.requests import MeanRequest, drive
from sealfed.tools.audit.transcript import Transcript

Mask = NDArray[np.bool_]

_REFINEMENTS = 3


@dataclass(frozen=True)
class Leak:
    """Rows that are mixtures of the inputs and of `besides`, in the `known` columns."""

    rows: Floats
    besides: Floats
    known: Mask


@dataclass(frozen=True)
class ServerView:
    leaks: dict[str, Leak]  # By layer. A layer of which nothing was readable has none.
    adapter: Tensors  # The server's best idea of what the site started the round from.
    fits: bool = True  # Whether the uploads can have come from the start that was assumed.


@dataclass(frozen=True)
class AttackTarget:
    config: Config
    transcript: Transcript
    round: int
    site: str
    rank: int
    layers: Sequence[str]  # Only those that the attacks read.


def view(target: AttackTarget, start: Tensors) -> ServerView:
    """What the server knows, judged by what is readable and not by the config's protection."""
    readers: dict[str, Callable[[AttackTarget, Tensors], ServerView]] = {
        "svd": _columns,
        "mean": _values,
        "none": _sums,
    }
    for step, reader in readers.items():
        if target.transcript.uploads(target.round, target.site, step):
            return reader(target, start)
    return ServerView({}, start)


def kept_columns(short: Floats, long: Floats, vague: Mask) -> NDArray[np.intp]:
    """Which columns of `long` those of `short` are, given that some were dropped and none moved.

    This is an alignment by dynamic programming, over how many have been dropped so far.
    """
    count, dropped = short.shape[1], long.shape[1] - short.shape[1]
    costs = np.stack(
        [np.square(short - long[:, k : k + count]).sum(0) for k in range(dropped + 1)], 1
    )
    blind = vague[np.arange(count)[:, None] + np.arange(dropped + 1)] | ~_filled(short)[:, None]
    # What cannot be compared costs more than a match, and less than a mismatch.
    costs[blind] = 0.7 * np.median(costs.min(1)) + 0.3 * np.median(costs.max(1))
    for column in range(1, count):
        costs[column] += np.minimum.accumulate(costs[column - 1])
    shifts = np.zeros(count, np.intp)
    for column in reversed(range(count)):
        dropped = shifts[column] = costs[column, : dropped + 1].argmin()
    return np.arange(count) + shifts


def _columns(target: AttackTarget, start: Tensors) -> ServerView:
    """cka-lora and she-lora drop columns. Each round's are found by comparing with the last's."""
    transcript, first = target.transcript, lora_state.matrices(start)
    known = {name: _Global(first[name], first[name].a, first[name].rank) for name in target.layers}
    leaks, fits = {}, True
    for number, sites in transcript.updates().items():
        if number > target.round:
            break
        uploads = (transcript.uploads(number, site, "svd")[-1:] for site in [target.site, *sites])
        sent = [lowrank.by_module(upload) for each in uploads for upload in each]
        mean = lowrank.by_module(transcript.totals(number, "svd")[-1])
        for name, old in known.items():
            own, width = wide(sent[0][name].a[: old.rank]), old.adapter.a.shape[1]
            places = old.places(own)
            if number == 1:
                fits &= bool(
                    np.vdot(own, old.adapter.a[: len(own), places]) > np.vdot(own, own) / 3
                )
            if number == target.round:
                rows = _spread(own, places, width)
                leaks[name] = Leak(rows, wide(old.span), _filled(rows) & _filled(old.span))
                continue
            # Where even one site hid a column, the server's mean is not the whole of it.
            by_all = np.array([each[name].a.any(0) for each in sent]).all(0)
            rest = Factors(mean[name].b, _spread(mean[name].a * by_all, places, width))
            seed = svd_seed(target.config.seed, number, name)
            strengths = np.linalg.norm(rest.b, axis=0)
            moving = int((strengths > 1e-5 * strengths.max()).sum())
            known[name] = _Global(lowrank.truncated(rest, first[name].rank, seed), rest.a, moving)
    adapter = start | lora_state.tensors({name: old.adapter for name, old in known.items()})
    return ServerView(leaks, lora_state.cut(adapter, target.rank), fits)


@dataclass(frozen=True)
class _Global:
    """What the server knows of one matrix of the global adapter."""

    adapter: Factors  # Roughly, since its hidden columns are 0 here.
    span: Matrix  # Exactly: where it is not 0, the first rows of A are mixtures of its rows.
    rank: int  # The number of those. In the rest B is 0, so training does not move them.

    def places(self, sent: Floats) -> NDArray[np.intp]:
        vague, span = ~_filled(self.span), wide(self.span)
        places = kept_columns(sent, wide(self.adapter.a[: len(sent)]), vague)
        for _ in range(_REFINEMENTS):
            sure = ~vague[places] & _filled(sent)
            mixing = np.linalg.lstsq(span[:, places[sure]].T, sent[:, sure].T)[0].T
            places = kept_columns(sent, mixing @ span, vague)
        return places


def _values(target: AttackTarget, start: Tensors) -> ServerView:
    """maskcrypt hides single values, and tells the server which. Their columns are left out."""
    transcript, names = target.transcript, sorted(start)
    exposed = np.concatenate([start[name].numpy().ravel() for name in names])
    stale = np.zeros(len(exposed), bool)

    def shaped(flat: NDArray[Any]) -> dict[str, NDArray[Any]]:
        runs = np.split(flat, np.cumsum([start[name].numel() for name in names])[:-1])
        return {name: run.reshape(start[name].shape) for name, run in zip(names, runs, strict=True)}

    for number in range(1, target.round + 1):
        places = transcript.totals(number, "mask")[-1]["places"]
        mean = transcript.totals(number, "mean")[-1]["values"]
        if len(places) + len(mean) != len(exposed):
            return ServerView({}, start, fits=False)
        masked = np.isin(np.arange(len(exposed)), places)
        if number < target.round:
            exposed[~masked], stale = mean, masked
    sent = exposed.copy()
    sent[~masked] = transcript.uploads(target.round, target.site, "mean")[-1]["values"]
    old, new, unknown = shaped(exposed), shaped(sent), shaped(masked | stale)
    leaks = {}
    for name in target.layers:
        before, after, gaps = (each[name + A][: target.rank] for each in (old, new, unknown))
        leaks[name] = Leak(wide(after), wide(before), ~_filled(gaps))
    return ServerView(
        leaks, lora_state.cut({n: torch.tensor(a) for n, a in old.items()}, target.rank)
    )


def _sums(target: AttackTarget, start: Tensors) -> ServerView:
    """With no protection every sum is readable, so the server can follow the global adapter."""
    uploads = target.transcript.uploads(target.round, target.site, "none")
    if any(
        uploads[0][name].shape != start[name].shape
        for name in lora_state.head(start)
        if name in uploads[0]
    ):
        return ServerView({}, start, fits=False)
    if target.config.method.traits.trains == "adapter":
        for number in range(1, target.round):
            start = _replayed(target, number, start)
    leaks = {}
    for name in target.layers:
        a = wide(start[name + A].numpy())
        known = np.ones(a.shape[1], bool)
        if name + A in uploads[0]:
            leaks[name] = Leak(wide(uploads[0][name + A]), a, known)
        elif name + B in uploads[0]:
            # With A frozen, B's change mixes the inputs as A sees them.
            rows, seen = uploads[0][name + B][:, : target.rank], a[: target.rank]
            leaks[name] = Leak(rows @ seen, scipy.linalg.null_space(seen).T, known)
        elif len(uploads) > 1 and name in uploads[1]:
            leaks[name] = Leak(wide(uploads[1][name].T), a, known)
    return ServerView(leaks, lora_state.cut(start, target.rank))


class _Observer(Learner):
    """The server in a site's place. It trains nothing, and follows a round by its totals."""

    examples, buffers = 1, ()

    def train(self, start: Tensors, **options: Any) -> Tensors:
        return start

    def server_step(self, mean: Tensors) -> Tensors:
        """An adapter has no buffers, so the step needs no model to tell them apart."""
        return server_optimizers.step(self.settings, self.round, self.shared, mean, mean)


def _replayed(target: AttackTarget, number: int, shared: Tensors) -> Tensors:
    """The global adapter after this round."""
    config = target.config
    observer = _Observer(name="", round=number, config=config, shared=shared, rank=target.rank)
    totals = iter(target.transcript.totals(number, "none"))

    def answer(request: object) -> dict[str, Any]:
        if not isinstance(request, MeanRequest):
            raise LookupError("Only means are replayed.")
        return request.from_changes(_like(request.values, next(totals, {})))

    # The totals do not match the requests if the run's method came from Python.
    with suppress(LookupError):
        if requests := config.method.traits.round(observer):
            list(drive(requests, answer))
    return observer.shared


def _like(own: Mapping[str, Any], total: Mapping[str, Any]) -> dict[str, Any]:
    return {n: torch.tensor(total[n]) if torch.is_tensor(own[n]) else total[n] for n in own}


def _spread(columns: NDArray[Any], places: NDArray[np.intp], width: int) -> Floats:
    whole = np.zeros((len(columns), width))
    whole[:, places] = columns
    return whole


def _filled(matrix: NDArray[Any]) -> Mask:
    """The columns that are not all 0."""
    return np.asarray(matrix.any(0))
