"""How many columns each layer encrypts, and which. The server works these out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sealfed.base.arrays import Floats

ScoredColumns = Sequence[tuple[int, int]]
"""One site's (column, score) pairs, best first. Columns are only compared, and scores ranked."""


def quotas(importances: Sequence[Floats], cap: int) -> NDArray[np.int64]:
    """The most important layer gets the cap, and the others their share of it, but at least 1."""
    mean = np.mean(importances, axis=0)
    return np.asarray(np.floor(cap * mean / mean.max() + 0.5).clip(min(1, cap), cap), np.int64)


def negotiate(proposals: Sequence[ScoredColumns], shares: Sequence[float]) -> list[int]:
    """As many columns as one site proposes, from three rankings with these shares of the places.

    The rankings are of columns that several sites propose, of the highest scores anywhere, and of
    each site's own best in turn. A short one passes its places on to the next.
    """
    # The outcome must depend neither on who came first nor on the aliases of the columns.
    proposals = sorted(proposals, key=lambda pairs: [score for _, score in pairs], reverse=True)
    pairs = sorted((pair for proposal in proposals for pair in proposal), key=lambda p: -p[1])
    votes = Counter(column for column, _ in pairs)
    chosen: list[int] = []
    rankings = (
        (column for column, count in votes.most_common() if count > 1),
        iter(votes),
        _in_turn(proposals, chosen),
    )
    ends = np.floor(np.cumsum(shares) / sum(shares) * len(proposals[0]) + 0.5).astype(int)
    for ranking, end in zip(rankings, ends, strict=True):
        for column in islice((new for new in ranking if new not in chosen), end - len(chosen)):
            chosen.append(column)
    return chosen


def union(proposals: Sequence[ScoredColumns]) -> list[int]:
    return sorted({column for proposal in proposals for column, _ in proposal})


def interleaved(proposals: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """MaskCrypt's consensus: every site's best, then every second best, cut to one proposal."""
    turns = np.stack(sorted(proposals, key=lambda places: places[:64].tolist()), 1).reshape(-1)
    firsts = np.sort(np.unique(turns, return_index=True)[1])
    return np.sort(turns[firsts[: len(proposals[0])]])


def _in_turn(proposals: Sequence[ScoredColumns], chosen: Sequence[int]) -> Iterator[int]:
    """Each site's best column that is not yet chosen, round after round."""
    for _ in proposals[0]:
        for proposal in proposals:
            yield from islice((column for column, _ in proposal if column not in chosen), 1)
