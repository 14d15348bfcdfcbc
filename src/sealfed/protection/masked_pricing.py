"""What the sums of a protection with masks cost, for `sealfed plan`."""

import os
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from sealfed.base.arrays import Floats, Spec
from sealfed.protection import masks
from sealfed.protection.description import Protection
from sealfed.protection.encoding import codec, expected_ranges, lanes
from sealfed.protection.encoding.coder import Coder
from sealfed.protection.encoding.layout import MOST_DIGITS, TOLERATED_ERROR, Layout
from sealfed.protection.masked import MaskedChannel
from sealfed.protection.pricing import REPLY_ID, Cost, Job, Price, Quote, Traffic
from sealfed.protection.secret import SiteKeys

_PEAK = 4  # A piece's largest magnitude, in standard deviations.
_TIMED_VALUES = 200_000


def quote(protection: Protection, channel: type[MaskedChannel], job: Job) -> Quote:
    width = channel.width(job.sites)
    errors = [_error(_layout(*mean, job.sites, width)) for mean in job.round.means]
    cost = partial(_cost, channel, _measured(protection, channel))
    return Quote({"relative_error": max(errors, default=0.0)}, cost)


def _cost(channel: type[MaskedChannel], price: Price, traffic: Traffic, sites: int) -> Cost:
    width = channel.width(sites)
    counts = [width.lanes_for(*numbers) for numbers in traffic.totals]
    for specs, precise in traffic.means:
        layout = _layout(specs, precise, sites, width)
        ranges, values = width.limbs * len(layout.pieces), layout.lane_count
        if traffic.is_repeated and expected_ranges.are_worth_it(layout, _error(layout)):
            counts += [ranges + values]
        else:
            counts += [width.limbs + ranges, values]
    masking = sum(counts) * len(masks.neighbours(0, sites)) * _nanoseconds_for_a_mask()
    cost = Counter(nanoseconds=round(masking))
    for count in counts:
        ratio = channel.total_over_upload(channel.block_count(count), sites)
        cost += price.of(channel.sent_lanes(count) / channel.block_size, ratio)
    return cost


def _layout(
    specs: Sequence[Spec], precise: Collection[str], sites: int, width: lanes.Width
) -> Layout:
    """With the narrowest digits that are expected to pass."""
    bounds = [1.0 for _ in codec.spans(specs)]
    for digits in range(MOST_DIGITS, 0, -1):
        layout = Layout.from_ranges(REPLY_ID, specs, precise, bounds, sites, digits, width)
        if _error(layout) <= TOLERATED_ERROR:
            break
    return layout


def _error(layout: Layout) -> float:
    """As a share of the mean of independent, normal updates. Updates that agree do better."""
    return float(_PEAK * layout.sites / 12**0.5 / 2 ** (layout.bits - 1))


def _measured(protection: Protection, channel: type[MaskedChannel]) -> Price:
    """For one block, from a real sum of two uploads."""
    keys, update = SiteKeys(keys=protection.new_keys()), {"w": _sample()}
    layout = replace(Layout.fit([update, update]), masked_width=channel.width(2))
    coders = [Coder(channel(keys, masks.Masks(b"", 2, first, list))) for first in (True, False)]
    started = time.perf_counter_ns()
    uploads = [coder.encode(update, layout, 1) for coder in coders]
    total = protection.server_side(keys.id)[channel.scheme](layout.id).of(uploads)
    for coder in coders:
        coder.decode(total, layout)
    spent = (time.perf_counter_ns() - started) / len(coders)
    blocks = channel.sent_lanes(layout.lane_count) / channel.block_size
    return Price.of_messages(uploads[0], total, spent, blocks)


@cache
def _sample() -> Floats:
    return np.random.default_rng(0).normal(size=_TIMED_VALUES)


@cache
def _nanoseconds_for_a_mask() -> float:
    """On one lane."""
    words = np.zeros(masks.LONGEST_BLOCK, np.uint64)
    stream = masks.Keystream((1, os.urandom(32)) for _ in range(masks.NEIGHBOURS))
    started = time.perf_counter_ns()
    stream.add_to(words)
    return (time.perf_counter_ns() - started) / masks.NEIGHBOURS / len(words)
