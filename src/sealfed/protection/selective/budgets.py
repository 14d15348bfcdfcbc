"""SHE-LoRA's negotiation: one list of columns, of which each site encrypts what it can afford."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

BudgetProposal = NDArray[Any]
"""Three rows, best first: columns, encoded scores, and each one's share of the site's score."""

_STEPS = 20  # A budget with more new places than this tries their splits on a grid.


def agree(proposals: Sequence[BudgetProposal]) -> list[int]:
    """The list is filled budget by budget. A site's budget is the length of its proposal."""
    # The outcome must depend neither on who came first nor on the aliases of the columns.
    offers = sorted((proposal.T.tolist() for proposal in proposals), key=_scores, reverse=True)
    by_score = sorted((entry for offer in offers for entry in offer), key=lambda entry: -entry[1])
    votes = Counter(column for column, _, _ in by_score)
    common, sensitive = [column for column, _ in votes.most_common()], list(votes)
    chosen: list[int] = []
    for budget in sorted({len(offer) for offer in offers}):
        own = [offer for offer in offers if len(offer) == budget]
        rankings = _by_lowest_score(own), common, sensitive
        options = (_filled(chosen, rankings, split) for split in _splits(budget - len(chosen)))
        chosen = max(options, key=lambda option: merit(option, own))
    return chosen


def merit(columns: Sequence[int], offers: Sequence[Sequence[Sequence[int]]]) -> float:
    """The worst site's coverage, less the worst site's share of score that is left in clear."""
    hidden, coverage, risk = set(columns), [], []
    for offer in offers:
        left = [share for column, _, share in offer if column not in hidden]
        coverage.append(1 - len(left) / max(1, len(offer)))
        risk.append(sum(left) / max(1, sum(share for _, _, share in offer)))
    return min(coverage) - max(risk)


def _scores(offer: Sequence[Sequence[int]]) -> list[int]:
    return [score for _, score, _ in offer]


def _by_lowest_score(offers: Sequence[Sequence[Sequence[int]]]) -> list[int]:
    scores = defaultdict(list)
    for column, score, _ in (entry for offer in offers for entry in offer):
        scores[column].append(score)
    return sorted(scores, key=lambda column: -min(scores[column]))


def _splits(places: int) -> Iterator[tuple[int, int, int]]:
    marks = np.unique(np.linspace(0, places, _STEPS + 1).round().astype(int)).tolist()
    for first in reversed(marks):
        for second in (mark for mark in marks if mark >= first):
            yield first, second - first, places - second


def _filled(start: list[int], rankings: Sequence[list[int]], split: Sequence[int]) -> list[int]:
    chosen = dict.fromkeys(start)
    for ranking, places in zip(rankings, split, strict=True):
        chosen |= dict.fromkeys(islice((new for new in ranking if new not in chosen), places))
    return list(chosen)
