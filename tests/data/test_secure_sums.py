"""Sums that are packed, or that share exchanges, against NumPy's."""

import numpy as np
import pytest

from sealfed.data.agreement import secure_sums
from sealfed.protection.requests import COUNT_BITS, Kind


def played(sites):
    """Each site's result, and the requests of the first."""
    answer, seen = None, []
    while True:
        requests, results = [], []
        for site in sites:
            try:
                requests.append(site.send(answer))
            except StopIteration as end:
                results.append(end.value)
        if results:
            return results, seen
        seen.append(requests[0])
        total = np.sum([each.numbers for each in requests], 0)
        assert (total[requests[0].kinds == Kind.COUNT] < 2**COUNT_BITS).all()
        answer = total.tolist(), len(sites)


@pytest.mark.parametrize("most", [3, 4, 127, 128, 2**17 - 1, 2**17, 2**COUNT_BITS - 1])
def test_packed_counts_reach_their_bound_without_a_carry(most):
    random = np.random.default_rng(most)
    totals = random.choice([0, 1, most - 1, most], (7, 5))
    first = random.integers(0, totals + 1)
    results, _ = played([secure_sums.counts(own, most) for own in (first, totals - first)])
    assert np.array_equal(results[0], totals)


def test_sums_in_step_take_the_exchanges_of_the_longer_alone():
    def doubled(value, times):
        for _ in range(times):
            value = yield from secure_sums.total(value)
        return value

    def site():
        counted = secure_sums.counts([1, 2, 3], 9)
        return secure_sums.together(counted, doubled([0.25, -1.5], 3), None)

    [(counts, reals), _], seen = played([site(), site()])
    assert (counts.tolist(), reals.tolist()) == ([2, 4, 6], [2, -12])
    assert [each.kinds.tolist() for each in seen] == [[Kind.COUNT, 0, 0], [0, 0], [0, 0]]
