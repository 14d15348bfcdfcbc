"""`ckks`: packed integers under CKKS, which the server only adds."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache, partial

import numpy as np

from sealfed.base.arrays import Spec
from sealfed.protection.ckks import adder, compact, seal
from sealfed.protection.ckks.channel import CkksChannel
from sealfed.protection.description import Adders, Protection, SiteSide
from sealfed.protection.encoding import codec, lanes
from sealfed.protection.encoding.coder import Coder
from sealfed.protection.encoding.layout import MOST_DIGITS, TOLERATED_ERROR, Layout
from sealfed.protection.pricing import REPLY_ID, Cost, Job, Price, Quote, Traffic
from sealfed.protection.secret import SiteKeys

_PEAK = 4  # A piece's largest magnitude, in standard deviations.


class Ckks(Protection):
    leaks = "no weight, example count or score"
    security_bits = 256

    def new_keys(self) -> dict[str, bytes]:
        return {adder.SCHEME: seal.generate_key()}

    def site_side(self, keys: SiteKeys) -> SiteSide:
        seal.require_room()
        return Coder(CkksChannel(keys))

    def server_side(self, key_id: str) -> Adders:
        seal.require_room()
        return {adder.SCHEME: partial(adder.CkksSum, key_id)}

    def quotes(self, job: Job) -> Iterator[Quote]:
        errors = [_error(_layout(*mean, job.sites)) for mean in job.round.means]
        yield Quote({"relative_error": max(errors, default=0.0)}, _cost)


def cost_of_totals(counts: Sequence[int], sites: int) -> Cost:
    blocks = (lanes.block_count(lanes.LIMBS * count) for count in counts)
    return sum((_cost_of_blocks(count, sites) for count in blocks), Counter())


def _cost(traffic: Traffic, sites: int) -> Cost:
    cost = cost_of_totals(traffic.totals, sites)
    for specs, precise in traffic.means:
        layout = _layout(specs, precise, sites)
        cost += cost_of_totals([1 + len(layout.pieces)], sites)
        cost += _cost_of_blocks(layout.ciphertexts, sites)
    return cost


def _cost_of_blocks(count: int, sites: int) -> Cost:
    """A total's size depends on the sites, which the measured price does not know."""
    cost = _price().of(count)
    cost["down"] = cost["up"] + count * (compact.total_bytes(count, sites) - compact.FRESH_BYTES)
    return cost


def _layout(specs: Sequence[Spec], precise: Collection[str], sites: int) -> Layout:
    """With the narrowest digits that are expected to pass."""
    bounds = [1.0 for _ in codec.spans(specs)]
    for digits in range(MOST_DIGITS, 0, -1):
        layout = Layout.from_ranges(REPLY_ID, specs, precise, bounds, sites, digits)
        if _error(layout) <= TOLERATED_ERROR:
            break
    return layout


def _error(layout: Layout) -> float:
    """As a share of the mean of independent, normal updates. Updates that agree do better."""
    return float(_PEAK * layout.sites / 12**0.5 / 2 ** (layout.bits - 1))


@cache
def _price() -> Price:
    coder = Coder(CkksChannel(SiteKeys(keys={adder.SCHEME: seal.generate_key()})))
    update = {"w": np.random.default_rng(0).normal(size=200_000)}
    layout = Layout.fit([update, update])
    return Price.measured(
        lambda: coder.encode(update, layout, 1), adder.add, lambda t: coder.decode(t, layout)
    )


PROTECTION = Ckks
