"""What a site's sums cost under each protection, from a few ciphertexts made on this machine."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from sealfed.base import wire
from sealfed.base.arrays import Floats, Spec
from sealfed.base.errors import ConfigError
from sealfed.protection.ckks import classic_key
from sealfed.protection.ckks.adder import add
from sealfed.protection.ckks.key import SecretKey
from sealfed.protection.encoding import codec, lanes
from sealfed.protection.encoding.layout import MOST_DIGITS, TOLERATED_ERROR, Layout
from sealfed.tools.plan.dry_run import Script

Cost = Counter[str]
"""Bytes "up" and "down", and "nanoseconds"."""

_TOPIC = "0" * 32
_PLAIN_TALLY = Counter(up=230, down=215)  # The two numbers that ckks-classic sums in clear.
_TRIED_SITES = 16
_ROOM_TO_GROW = 4  # Over the first weights, in the outer prime.
_PEAK = 4  # A piece's largest magnitude, in standard deviations.


@dataclass(frozen=True)
class Price:
    """Of one site's part in a sum."""

    envelope: int
    block: Cost

    def of(self, blocks: int) -> Cost:
        return times(self.block, blocks) + Counter(up=self.envelope, down=self.envelope)


def times(cost: Cost, count: int) -> Cost:
    return Counter({part: count * size for part, size in cost.items()})


def in_clear(script: Script) -> Cost:
    """At about a gigabyte a second."""
    return script.plain + Counter(nanoseconds=script.plain.total())


def tuned(script: Script, sites: int) -> Cost:
    cost = _tallies(script.tallies)
    for specs, precise in script.means:
        chosen = layout(specs, precise, sites)
        cost += _tallies([1 + len(chosen.pieces)]) + _tuned_price().of(chosen.ciphertexts)
    return cost


def classical(script: Script, parameters: classic_key.Parameters) -> Cost:
    cost = _tallies(script.tallies)
    for specs, _ in script.means:
        blocks = math.ceil(sum(spec.size for spec in specs) / classic_key.SLOTS)
        cost += _classic_price(parameters).of(blocks) + _PLAIN_TALLY
    return cost


def layout(specs: Sequence[Spec], precise: Collection[str], sites: int) -> Layout:
    """With the narrowest digits that are expected to pass."""
    bounds = [1.0 for _ in codec.spans(specs)]
    for digits in range(MOST_DIGITS, 0, -1):
        chosen = Layout.from_ranges(_TOPIC, specs, precise, bounds, sites, digits)
        if tuned_error(chosen) <= TOLERATED_ERROR:
            break
    return chosen


def tuned_error(chosen: Layout) -> float:
    """As a share of the mean of independent, normal updates. Updates that agree do better."""
    return float(_PEAK * chosen.sites / 12**0.5 / 2 ** (chosen.bits - 1))


def classic_error(
    parameters: classic_key.Parameters, weights: Floats, sites: int, keep_gain: bool = False
) -> float:
    """The mean absolute error of one block. Each site's noise adds to it independently."""
    tried, block = min(sites, _TRIED_SITES), np.resize(weights[:: 1 + len(weights) // 4096], 4096)
    key = classic_key.ClassicKey.generate(parameters)
    total = classic_key.ClassicSum(key.public(), None, keep_gain=keep_gain)
    for _ in range(tried):
        total.add(wire.unpack(key.encrypt(block, 1 / tried, _TOPIC, may_wrap=True)))
    return float(np.abs(key.decrypt(total.total()) - block).mean() * (sites / tried) ** 0.5)


def smallest_primes(weights: Floats, sites: int, tolerance: float) -> classic_key.Parameters | None:
    """The inner prime sets the error, and the outer one's lead over it the largest weights."""
    starts = range(0, len(weights), classic_key.SLOTS)
    magnitude = max(np.abs(weights[start : start + classic_key.SLOTS]).mean() for start in starts)
    lead = 2 + max(0, math.floor(math.log2(max(_ROOM_TO_GROW * magnitude, 0.5)) + 0.1))
    # The error halves with each bit, so one trial shows where to start.
    trial = classic_error(classic_key.Parameters(60, 30), weights, sites)
    for inner in range(max(17, 30 + math.floor(math.log2(trial / tolerance))), 61 - lead):
        try:
            parameters = classic_key.Parameters(inner + lead, inner)
        except ConfigError:
            continue
        if classic_error(parameters, weights, sites) <= tolerance:
            return parameters
    return None


def _tallies(counts: Sequence[int]) -> Cost:
    blocks = (lanes.block_count(lanes.LIMBS * count) for count in counts)
    return sum(map(_tuned_price().of, blocks), Counter())


@cache
def _tuned_price() -> Price:
    key, update = SecretKey.generate(), {"w": np.random.default_rng(0).normal(size=200_000)}
    chosen = Layout.fit([update, update])
    return _measured(
        lambda: key.encrypt(update, chosen), add, lambda total: key.decrypt(total, chosen)
    )


@cache
def _classic_price(parameters: classic_key.Parameters) -> Price:
    key, values = classic_key.ClassicKey.generate(parameters), np.full(4 * classic_key.SLOTS, 0.01)
    total = classic_key.ClassicSum(key.public(), None)

    def added(uploads: list[bytes]) -> bytes:
        for upload in uploads:
            total.add(wire.unpack(upload))
        return total.total()

    return _measured(lambda: key.encrypt(values, 0.5, _TOPIC), added, key.decrypt)


def _measured(
    encrypt: Callable[[], bytes],
    added: Callable[[list[bytes]], bytes],
    decrypt: Callable[[bytes], Any],
) -> Price:
    started = time.perf_counter_ns()
    uploads = [encrypt(), encrypt()]
    total = added(uploads)
    for _ in uploads:
        decrypt(total)
    each = (time.perf_counter_ns() - started) / len(uploads)
    parts = wire.unpack(uploads[0]).parts
    envelope = len(uploads[0]) - sum(8 + len(part) for part in parts)
    whole = {"up": len(uploads[0]) - envelope, "down": len(total) - envelope, "nanoseconds": each}
    return Price(envelope, Counter({k: round(size / len(parts)) for k, size in whole.items()}))
