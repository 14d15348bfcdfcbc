"""DAGER (Petrov et al., arXiv 2405.15586), as published and adapted to encrypted columns.

With fewer distinct inputs than mixtures, an input was in the batch exactly if it is in their span.
The first block's inputs give the tokens, and the second block's their order.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from sealfed.tools.audit.leaks import ServerView
from sealfed.tools.audit.probe import Probe
from sealfed.tools.audit.spans import Span

_THRESHOLD = 0.05  # The paper's, for LoRA.
_LOOSE_THRESHOLD = 0.5  # For the order, where the adapter may be known only roughly.
_MOST_WORK = 150_000  # Tokens through the first block, in the search for the order.
_MOST_POSITIONS = 128


@dataclass(frozen=True)
class Guess:
    tokens: set[int] = field(default_factory=set)
    sequences: list[list[int]] = field(default_factory=list)


def attack(probe: Probe, view: ServerView, batch: int, adapted: bool) -> Guess:
    first, second = (
        [view.leaks[n] for n in names if n in view.leaks] for names in (probe.first, probe.second)
    )
    if not first or not (span := Span(first, drop=adapted)).rank:
        return Guess()
    by_position = list(_tokens(probe, span, adapted))
    tokens = {int(token) for found in by_position for token in found}
    if not tokens or not second:
        return Guess(tokens)
    return Guess(tokens, _order(probe, Span(second, drop=adapted), by_position, batch, adapted))


def _tokens(probe: Probe, span: Span, adapted: bool) -> Iterator[torch.Tensor]:
    """The candidates for each position. With rotary positions they are the same for all."""
    positions, everything = min(probe.length, _MOST_POSITIONS), torch.arange(probe.vocabulary)
    for position in range(positions if probe.has_positions else 1):
        runs = everything.split(4096)
        distances, order = torch.cat(
            [span.distances(probe.embedded(run, position)) for run in runs]
        ).sort()
        nearest = distances[: span.most + 1]
        count = min(span.most, int((nearest < _THRESHOLD).sum()))
        if adapted and not probe.has_positions and len(nearest) > 1:
            count = max(count, _before_the_gap(nearest))
        if not count:
            return
        yield from [order[:count]] * (1 if probe.has_positions else positions)


def _before_the_gap(ascending: torch.Tensor) -> int:
    steps = ascending[1:] / ascending[:-1].clamp(min=_THRESHOLD)
    return int(steps.argmax()) + 1 if steps.max() > 2 else 0


def _order(
    probe: Probe, span: Span, by_position: list[torch.Tensor], batch: int, adapted: bool
) -> list[list[int]]:
    """Prefixes grow a token at a time, the closest first, until they are as many as the rank."""
    waiting: list[tuple[float, tuple[int, ...]]] = [(0.0, ())]
    ends: set[tuple[int, ...]] = {()}
    taken = work = 0
    while waiting and taken <= span.rank and work < _MOST_WORK:
        _, prefix = heapq.heappop(waiting)
        if prefix[:-1] not in ends and len(ends) == batch:
            continue
        ends, taken = ends - {prefix[:-1]} | {prefix}, taken + 1
        if len(prefix) == len(by_position):
            continue
        longer = [(*prefix, token) for token in by_position[len(prefix)].tolist()]
        # With rotary positions a first token said twice gives the same input as said once.
        if not (longer := [each for each in longer if each[:1] != each[1:]]):
            continue
        inputs, work = probe.in_context(torch.tensor(longer)), work + len(longer) * len(longer[0])
        distances = span.distances(inputs)
        keys = span.surprises(inputs) if adapted else distances
        for key, distance, each in zip(keys.tolist(), distances.tolist(), longer, strict=True):
            if distance < (_LOOSE_THRESHOLD if adapted else _THRESHOLD):
                heapq.heappush(waiting, (key, each))
    return sorted(map(list, ends - {()}))
