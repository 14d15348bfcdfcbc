"""`ckks-classic`: the paper's protocol. Whole weights are encrypted, and example counts are not."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from sealfed.base import arrays, wire
from sealfed.base.arrays import Floats
from sealfed.base.errors import ConfigError
from sealfed.protection import plaintext
from sealfed.protection.ckks import adder, default, seal
from sealfed.protection.ckks.channel import CkksChannel
from sealfed.protection.ckks.classic_key import SCHEME, SLOTS, ClassicKey, ClassicSum, Parameters
from sealfed.protection.ckks.masked_channel import MaskedCkksChannel
from sealfed.protection.description import Adders, Exchange, RoundContext, SiteSide
from sealfed.protection.encoding import lanes
from sealfed.protection.encoding.coder import Coder
from sealfed.protection.pricing import REPLY_ID, Cost, Job, Price, Quote, Traffic
from sealfed.protection.requests import MeanRequest, SumRequest
from sealfed.protection.secret import SiteKeys

_COST_OF_WEIGHTS = Counter(up=230, down=215, exchanges=1)  # Their sum, which is in clear.
_TRIED_SITES = 16
_ROOM_TO_GROW = 4  # Over the first weights, in the outer prime.


class CkksClassic(default.Ckks):
    """The paper hides no scores, and its primes could not hold them, so they go as packed lanes."""

    leaks = "each site's example count, but no weight or score"
    security_bits, has_masks = 128, False
    own_settings = ("outer", "inner", "as_published")

    @property
    def parameters(self) -> Parameters:
        return Parameters(self.settings.outer, self.settings.inner)

    def check(self, *, sums_adapters: bool) -> None:
        _ = self.parameters
        if sums_adapters:
            raise ValueError(
                "ckks-classic has noise of a fixed size, which can swamp the small sums of "
                'an adapter. Use protection.name = "ckks".'
            )

    def new_keys(self) -> dict[str, bytes]:
        return super().new_keys() | {SCHEME: ClassicKey.generate(self.parameters).to_bytes()}

    def site_side(self, keys: SiteKeys) -> SiteSide:
        self.check_system()
        key = _loaded(keys.keys[SCHEME])
        return _SiteSide(
            key, keys.id, Coder(CkksChannel(keys)), may_wrap=self.settings.as_published
        )

    def server_side(self, key_id: str) -> Adders:
        weigh = partial(
            ClassicSum, self.parameters, key_id=key_id, keep_gain=self.settings.as_published
        )
        return {**super().server_side(key_id), plaintext.SCHEME: plaintext.PlainSum, SCHEME: weigh}

    def quotes(self, job: Job) -> Iterator[Quote]:
        if job.weights is None:
            return
        weights, own = job.weights(), self.parameters
        best = smallest_primes(weights, job.sites, job.tolerance)
        for primes in dict.fromkeys(filter(None, [own, best])):
            keep_gain = primes == own and self.settings.as_published
            details = {
                "primes": primes.bits,
                "l1_error": measured_error(primes, weights, job.sites, keep_gain),
                "recommended": primes == best,
            }
            yield Quote(details, partial(_cost, primes), as_configured=primes == own)


class _SiteSide:
    def __init__(
        self, key: ClassicKey, key_id: str, small_sums: SiteSide, *, may_wrap: bool
    ) -> None:
        self._key, self._small_sums = key, small_sums
        self._encrypt = partial(key.encrypt, key_id=key_id, may_wrap=may_wrap)

    def mean(self, request: MeanRequest, context: RoundContext) -> Exchange[dict[str, Any]]:
        specs = arrays.describe(request.values)
        order = sorted(specs, key=lambda spec: spec.name)
        flat = {spec.name: arrays.to_numpy(request.values[spec.name]).reshape(-1) for spec in order}
        for name, array in flat.items():
            arrays.peak(name, array)
        values = np.concatenate([np.empty(0), *flat.values()])
        [weight] = yield from plaintext.PlainSide().total(SumRequest([request.weight]), context)
        arrays.require_weight(weight)
        fraction = request.weight / weight
        total = yield context.timer("encrypt", self._encrypt, values, fraction, context.reply_id)
        ends = np.cumsum([spec.size for spec in order])
        runs = np.split(context.timer("decrypt", self._key.decrypt, total), ends[:-1])
        mean = dict(zip(flat, runs, strict=False))
        return {spec.name: spec.restore(mean[spec.name]) for spec in specs}

    def total(self, request: SumRequest, context: RoundContext) -> Exchange[list[float]]:
        return self._small_sums.total(request, context)


_loaded = lru_cache(1)(ClassicKey.from_bytes)  # Simulated sites would each load the same one.


def measured_error(
    parameters: Parameters, weights: Floats, sites: int, keep_gain: bool = False
) -> float:
    """The mean absolute error of one block. Each site's noise adds to it independently."""
    tried, block = min(sites, _TRIED_SITES), np.resize(weights[:: 1 + len(weights) // SLOTS], SLOTS)
    key, total = ClassicKey.generate(parameters), ClassicSum(parameters, None, keep_gain=keep_gain)
    for _ in range(tried):
        total.add(wire.unpack(key.encrypt(block, 1 / tried, REPLY_ID, may_wrap=True)))
    return float(np.abs(key.decrypt(total.total()) - block).mean() * (sites / tried) ** 0.5)


def smallest_primes(weights: Floats, sites: int, tolerance: float) -> Parameters | None:
    """The inner prime sets the error, and the outer one's lead over it the largest weights."""
    starts = range(0, len(weights), SLOTS)
    magnitude = max(np.abs(weights[start : start + SLOTS]).mean() for start in starts)
    lead = 2 + max(0, math.floor(math.log2(max(_ROOM_TO_GROW * magnitude, 0.5)) + 0.1))
    # The error halves with each bit, so one trial shows where to start.
    trial = measured_error(Parameters(60, 30), weights, sites)
    for inner in range(max(17, 30 + math.floor(math.log2(trial / tolerance))), 61 - lead):
        try:
            parameters = Parameters(inner + lead, inner)
        except ConfigError:
            continue
        if measured_error(parameters, weights, sites) <= tolerance:
            return parameters
    return None


def _cost(parameters: Parameters, traffic: Traffic, sites: int) -> Cost:
    width, price = lanes.Width.unmasked(sites), _price_of_lanes()
    cost = Counter[str]()
    for numbers in traffic.totals:
        blocks = lanes.block_count(width.lanes_for(*numbers))
        cost += price.of(blocks, MaskedCkksChannel.total_over_upload(blocks, sites))
    for specs, _ in traffic.means:
        vectors = math.ceil(sum(spec.size for spec in specs) / SLOTS)
        cost += _price(parameters).of(vectors) + _COST_OF_WEIGHTS
    return cost


@cache
def _price_of_lanes() -> Price:
    coder = Coder(CkksChannel(SiteKeys(keys={adder.SCHEME: seal.generate_key()})))
    one = SumRequest([1.0])
    return Price.measured(
        lambda: coder.encode_numbers(one, REPLY_ID),
        adder.add,
        lambda total: coder.decode_numbers(total, one.kinds),
    )


@cache
def _price(parameters: Parameters) -> Price:
    key, total = ClassicKey.generate(parameters), ClassicSum(parameters, None)
    values = np.full(4 * SLOTS, 0.01)
    return Price.measured(lambda: key.encrypt(values, 0.5, REPLY_ID), total.of, key.decrypt)


PROTECTION = CkksClassic
