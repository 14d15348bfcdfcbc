"""Masked sums, one exchange at a time, against the float64 mean."""

import os
from itertools import combinations

import numpy as np
import pytest
from helpers import PACKED, exact_mean, relative_error

from sealfed import Config, UpdateError, share
from sealfed.base import wire
from sealfed.protection import masks
from sealfed.protection.ckks import masked_channel
from sealfed.protection.description import RoundContext
from sealfed.protection.encoding import lanes
from sealfed.protection.requests import COUNT_BITS, Kind, SumRequest
from sealfed.protection.secret import SiteKeys

pytestmark = pytest.mark.parametrize("name", ["ckks", "secagg"])


class Ring:
    """Sites that have their pair keys, and a server."""

    def __init__(self, name, sites):
        self.protection, self.sites = Config(protection={"name": name}).protection.chosen, sites
        self.keys = SiteKeys(keys=self.protection.new_keys())
        self.side = self.protection.site_side(self.keys)
        self.pairs = {pair: os.urandom(32) for pair in combinations(range(sites), 2)}
        self.contexts = [None] * sites

    def round(self, requests):
        call, self.uploads, self.totals = os.urandom(32), [], []
        self.contexts = [self.context(call, *each) for each in enumerate(self.contexts)]
        ask = self.side.total if isinstance(requests[0], SumRequest) else self.side.mean
        exchanges = list(map(ask, requests, self.contexts))
        uploads = list(map(next, exchanges))
        while True:
            header = wire.unpack(uploads[0]).header
            adder = self.protection.server_side(self.keys.id)[header["scheme"]]
            total = adder(header["topic"]).of(uploads)
            self.uploads.append(uploads)
            self.totals.append(total)
            uploads, results = [], []
            for exchange, context in zip(exchanges, self.contexts, strict=True):
                context.reply_id = wire.unpack(total).id
                try:
                    uploads.append(exchange.send(total))
                except StopIteration as end:
                    results.append(end.value)
            if results:
                return results

    def context(self, call, place, last):
        signed = [
            (1 if place < other else -1, self.pairs[min(place, other), max(place, other)])
            for other in masks.neighbours(place, self.sites)
        ]
        own = masks.Masks(call, self.sites, place == 0, lambda: signed)
        return RoundContext(
            "0", own, dict(last.digits) if last else {}, last.ranges if last else {}
        )

    def opened(self, message):
        """What someone who has the sites' common keys makes of a message."""
        channel = self.side.channel(self.keys, self.contexts[0].masks)
        blocks = channel.reveal(wire.unpack(message).parts)
        return np.concatenate([channel.centred(block) for block in blocks])


@pytest.mark.parametrize("sites", [2, 3, 33, 36])
def test_masks_cancel_in_a_mean_and_in_a_sum(name, sites):
    random, ring = np.random.default_rng(sites), Ring(name, sites)
    values, weights = random.standard_normal((sites, 9000)), random.integers(1, 99, sites)
    [first, *others] = ring.round(
        [share({"w": v}, w) for v, w in zip(values, weights, strict=True)]
    )
    assert relative_error(first["w"], exact_mean(values, weights)) < 0.01
    assert all(np.array_equal(first["w"], other["w"]) for other in others)

    most = (2**COUNT_BITS - 1) // sites
    rows = [[-(2**47) - index, 1e30 * index, most, 2.0**-100, index] for index in range(sites)]
    kinds = [Kind.INTEGER, Kind.REAL, Kind.COUNT, Kind.REAL, Kind.INTEGER]
    [found, *_] = ring.round([SumRequest(row, kind=kinds) for row in rows])
    assert found[2] == most * sites
    assert found == pytest.approx(np.sum(rows, axis=0), rel=1e-15)
    assert found[0] == sum(row[0] for row in rows)


@pytest.mark.parametrize(
    ("number", "kind"),
    [(0.5, Kind.INTEGER), (0.5, Kind.COUNT), (-1, Kind.COUNT), (2**COUNT_BITS, Kind.COUNT)],
)
def test_a_number_must_be_of_its_kind(name, number, kind):
    with pytest.raises(UpdateError, match="A sum of integers"):
        Ring(name, 2).round([SumRequest([number], kind=kind)] * 2)


def test_the_sites_keys_open_no_single_upload(name):
    """Zeros are the easiest lanes to tell: weights, ranges, loads and sketches included."""
    ring = Ring(name, 3)
    ring.round([share({"w": np.zeros(PACKED)})] * 3)
    bits = ring.side.channel.width(3).bits
    for upload in ring.uploads[-1]:
        found = ring.opened(upload)[:16_000] / 2.0 ** (bits - 1)
        counts, _ = np.histogram(found, 8, (-1, 1))
        assert np.abs(counts - 2000).max() < 250
        assert np.abs(found).min() > 2.0**-32


def test_a_total_shows_the_server_nothing(name):
    ring = Ring(name, 3)
    ring.round([SumRequest([0.0] * 500)] * 3)
    data = np.frombuffer(b"".join(wire.unpack(ring.totals[0]).parts), np.uint8)
    assert np.count_nonzero(data == 0) < len(data) / 100


@pytest.mark.parametrize(
    ("scales", "sums"),
    [
        ([1, 1.5, 0.7], [2, 1, 1]),
        ([1, 100, 100, 100], [2, 2, 2, 1]),  # After a wrong guess, the ranges must settle first.
        ([1, 1e-4], [2, 2]),
        ([0, 1], [2, 2]),
    ],
)
def test_last_rounds_ranges_serve_only_while_they_fit(name, scales, sums):
    random, ring, counts = np.random.default_rng(0), Ring(name, 3), []
    for scale in scales:
        values = scale * random.standard_normal((3, PACKED))
        [mean, *_] = ring.round([share({"w": value, "still": np.ones(5)}) for value in values])
        assert np.linalg.norm(mean["w"] - values.mean(0)) <= 0.003 * np.linalg.norm(values.mean(0))
        counts.append(len(ring.totals))
    assert counts == sums


def test_a_site_that_overruns_the_ranges_does_not_leave_the_others_sum_bare(name):
    ring, values = Ring(name, 3), np.random.default_rng(0).standard_normal(PACKED)
    ring.round([share({"w": values})] * 3)
    ring.round([share({"w": scale * values}) for scale in (0, 0, 100)])
    ring.contexts[0].masks.sum_index = 0
    bits = ring.side.channel.width(3).bits
    assert np.abs(ring.opened(ring.totals[0])[100:16_000]).mean() > 2.0 ** (bits - 3)


def test_lanes_have_room_for_the_most_sites(name):
    channel = Ring(name, 2).side.channel
    for sites in masked_channel.LANE_BITS:
        width = channel.width(sites)
        assert 2 * width.bits >= 64
        assert width.bits > COUNT_BITS
        assert sites * 2**width.limb_bits <= 2 ** (width.bits - 1)
        largest = np.array([2.0**53 - 1, 1 - 2.0**53])
        summed = lanes.Reader([sites * width.to_whole(largest)])
        assert width.read_whole(summed, 2) == pytest.approx(sites * largest, rel=1e-15)
