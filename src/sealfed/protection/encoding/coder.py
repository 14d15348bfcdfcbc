"""Exact sums and means of bounded error, over any channel that adds integers."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from sealfed.base import arrays, wire
from sealfed.base.arrays import Floats, Update
from sealfed.base.errors import PrecisionError
from sealfed.protection.description import Exchange, RoundContext
from sealfed.protection.encoding import codec, expected_ranges, lanes
from sealfed.protection.encoding.layout import MOST_DIGITS, TOLERATED_ERROR, Layout
from sealfed.protection.requests import COUNT_BITS, Kind, MeanRequest, SumRequest


class Channel(Protocol):
    """Carries lanes to the server and their sum back, so that the server reads neither."""

    # Masks fix the number of sites, and so the lanes' width. Without any, each sum has its own.
    masked_width: lanes.Width | None

    def upload(
        self, runs: Iterable[Floats], count: int, check: str, reply_id: str, sites: int
    ) -> bytes:
        """`count` lanes, for a sum of up to `sites`. Only uploads with one `check` add up."""

    def open(self, total: bytes, check: str, reply_id: str | None = None) -> Iterator[Floats]: ...


class Coder:
    """A site's side of a protection that has a `Channel`."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._width = channel.masked_width or lanes.Width.unmasked(lanes.MOST_SITES)

    def mean(self, request: MeanRequest, context: RoundContext) -> Exchange[dict[str, Any]]:
        changes = request.changes()
        name = xxhash.xxh3_64_hexdigest("\n".join(sorted(changes)).encode())
        digits = context.digits.get(name, MOST_DIGITS)
        steps = MeanSteps(self, changes, request.weight, request.precise, digits)
        shapes = xxhash.xxh3_64_hexdigest(_shapes(arrays.describe(changes)).encode())
        place = f"{len(context.ranges)}/{shapes}"
        last, is_steady = context.last_ranges.get(place, ([], False))
        result = None
        if is_steady:
            expected = expected_ranges.with_headroom(last)
            result = yield from self._mean_within(expected, steps, context)
        slack = expected_ranges.HEADROOM if result else 1
        while result is None:
            context.values_at = (steps.layout, 0) if steps.layout else None
            total = yield context.timer("encrypt", steps.upload, context.reply_id)
            result = context.timer("decrypt", steps.receive, total)
        assert steps.layout is not None
        context.digits[name] = steps.layout.digits_for(result.error)
        context.ranges[place] = expected_ranges.to_remember(
            last, steps.layout, result.error / slack
        )
        return request.from_changes(result.mean)

    def _mean_within(
        self, expected: Sequence[float], steps: "MeanSteps", context: RoundContext
    ) -> Exchange[codec.Decoded | None]:
        """The mean in one sum, if the expected ranges suit. `steps` gets the true layout."""
        specs, sites, width = arrays.describe(steps.update), context.sites, self._width
        lay_out = partial(
            Layout.from_ranges,
            specs=specs,
            precise=steps.precise,
            sites=sites,
            digits=steps.digits,
            masked_width=width,
        )
        guess = lay_out(context.reply_id, bounds=expected)
        runs = expected_ranges.encode(steps.update, steps.weight, guess)
        count = width.limbs * len(expected) + guess.lane_count
        context.values_at = guess, count - guess.lane_count
        total = yield context.timer(
            "encrypt", self._channel.upload, runs, count, guess.fingerprint, guess.id, sites
        )

        def decode() -> codec.Decoded | None:
            reader = lanes.Reader(self._channel.open(total, guess.fingerprint, guess.id))
            ranges = width.read_wide(reader, len(expected))
            steps.layout = lay_out(context.reply_id, bounds=ranges)
            if not expected_ranges.suit(expected, ranges):
                return None
            decoded = guess.decode(reader.rest(), sites)
            return decoded if decoded.error <= TOLERATED_ERROR else None

        return context.timer("decrypt", decode)

    def total(self, request: SumRequest, context: RoundContext) -> Exchange[list[float]]:
        total = yield context.timer("encrypt", self.encode_numbers, request, context.reply_id)
        return context.timer("decrypt", self.decode_numbers, total, request.kinds)

    def encode(self, update: Update, layout: Layout, weight: float) -> bytes:
        runs, count = layout.encode(update, weight), layout.lane_count
        return self._channel.upload(runs, count, layout.fingerprint, layout.id, layout.sites)

    def decode(self, total: bytes, layout: Layout) -> codec.Decoded:
        runs = self._channel.open(total, layout.fingerprint, layout.id)
        sites = wire.unpack(total).field("sites", int)
        decoded = layout.decode(runs, sites)
        if decoded.error <= TOLERATED_ERROR:
            return decoded
        # A site that stayed away may be all that made the steps so coarse.
        digits = layout.digits if sites < layout.sites else layout.digits - 1
        raise PrecisionError(
            f"With {sites} of the layout's {layout.sites} sites and digits={layout.digits}, the "
            "mean could be off by more than 1%. Make a new layout from the sites that uploaded "
            f"(digits={digits}, if by decrypt_ranges), and upload again.",
            digits,
        )

    def encode_ranges(self, update: Update, weight: float, reply_id: str) -> bytes:
        specs = arrays.describe(update)
        reaches = codec.ranges(update, specs, arrays.checked_weight(weight))
        return self.encode_numbers(SumRequest([weight, *reaches]), reply_id, _shapes(specs))

    def decode_ranges(
        self, total: bytes, like: Update, digits: int, precise: Collection[str]
    ) -> Layout:
        specs = arrays.describe(like)
        count = 1 + sum(1 for _ in codec.spans(specs))
        weight, *bounds = self.decode_numbers(
            total, np.full(count, Kind.REAL, np.uint8), _shapes(specs)
        )
        arrays.require_weight(weight)
        message = wire.unpack(total)
        sites = message.field("sites", int)
        width = self._channel.masked_width
        return Layout.from_ranges(message.id, specs, precise, bounds, sites, digits, width)

    def encode_numbers(self, request: SumRequest, reply_id: str, check: str = "") -> bytes:
        """For a small sum that is exact and needs no layout."""
        numbers, kinds = np.asarray(request.numbers, np.float64), request.kinds
        reals, integers, counts = (numbers[kinds == kind] for kind in Kind)
        lanes.require_integers(counts, 0, 2**COUNT_BITS - 1)
        runs = [self._width.to_wide(reals.tolist()), self._width.to_whole(integers), counts]
        count, check = sum(map(len, runs)), _numbers_check(kinds, check)
        return self._channel.upload(runs, count, check, reply_id, lanes.MOST_SITES)

    def decode_numbers(
        self, total: bytes, kinds: NDArray[np.uint8], check: str = ""
    ) -> list[float]:
        reader = lanes.Reader(self._channel.open(total, _numbers_check(kinds, check)))
        numbers, (reals, integers, counts) = np.empty(len(kinds)), (kinds == k for k in Kind)
        numbers[reals] = self._width.read_wide(reader, int(reals.sum()))
        numbers[integers] = self._width.read_whole(reader, int(integers.sum()))
        numbers[counts] = reader.take(int(counts.sum()))
        return list(numbers.tolist())


@dataclass
class MeanSteps:
    """One mean: agree on ranges, add the values, and start again if the error is over 1%.

    Its state is `digits` and `layout`, so a Flower node can store it between messages.
    """

    coder: Coder
    update: Update
    weight: float
    precise: Collection[str] = ()
    digits: int = MOST_DIGITS
    layout: Layout | None = None

    def upload(self, reply_id: str) -> bytes:
        if self.layout is None:
            return self.coder.encode_ranges(self.update, self.weight, reply_id)
        return self.coder.encode(self.update, self.layout, self.weight)

    def receive(self, total: bytes) -> codec.Decoded | None:
        """The mean, or None if another upload is due."""
        if self.layout is None:
            self.layout = self.coder.decode_ranges(total, self.update, self.digits, self.precise)
            return None
        try:
            return self.coder.decode(total, self.layout)
        except PrecisionError as error:
            if not error.digits:
                raise
            # Each retry has fewer sites or fewer digits.
            self.digits, self.layout = error.digits, None
            return None


def _shapes(specs: Iterable[arrays.Spec]) -> str:
    return json.dumps(arrays.signature(specs))


def _numbers_check(kinds: NDArray[np.uint8], check: str) -> str:
    places = xxhash.xxh3_64_hexdigest(kinds.tobytes()) if kinds.any() else ""
    return f"{len(kinds)}/{check}{places}"
