"""How the values of one sum are rounded and packed. All of its sites use the same layout."""

import math
import secrets
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pydantic
import xxhash

from sealfed.base import arrays, wire
from sealfed.base.arrays import Floats, Spec, Update
from sealfed.base.errors import MessageError, UpdateError
from sealfed.protection.ckks import compact
from sealfed.protection.encoding import codec, lanes

MOST_DIGITS = 3

# The promise is 1%. The sketch may read a fifth too low, and a width is chosen with room to spare.
TOLERATED_ERROR = 0.008
COMFORTABLE_ERROR = 0.005


@dataclass(frozen=True, repr=False)
class Layout:
    """The shapes, ranges and digit width of one sum. It is for the sites: keep it from the server.

    Get one from `Layout.fit` in a single process, or from `SecretKey.decrypt_ranges`.
    """

    id: str
    specs: tuple[Spec, ...]
    precise: tuple[str, ...]
    bounds: tuple[float, ...]
    sites: int
    digits: int
    masked_width: lanes.Width | None = None

    @classmethod
    def fit(
        cls,
        updates: Iterable[Update],
        weights: Iterable[float] | None = None,
        *,
        precise: Collection[str] = (),
    ) -> "Layout":
        """Find the smallest layout that keeps the weighted mean of these updates within 1%.

        Args:
            updates: Each site's tensors or arrays, by name.
            weights: Each site's weight. By default they are equal.
            precise: The names of tensors that get the widest digits, as integer tensors do.

        Returns:
            A layout that fits these updates and weights, and no others.

        Raises:
            UpdateError: The updates differ in their tensors, or a value or weight is invalid.
        """
        updates = list(updates)
        weights = [1.0] * len(updates) if weights is None else list(weights)
        if not updates or len(weights) != len(updates):
            raise UpdateError(
                f"Got {len(updates)} updates and {len(weights)} weights. "
                "Give at least one update, and one weight for each."
            )
        specs = arrays.describe(updates[0])
        sites, reaches = [], []
        for index, (update, weight) in enumerate(zip(updates, weights, strict=True)):
            try:
                arrays.require_alike(update, specs)
                sites.append((update, arrays.checked_weight(weight)))
                reaches.append(codec.ranges(update, specs, float(weight)))
            except UpdateError as error:
                raise UpdateError(f"updates[{index}]: {error}") from None
        arrays.require_weight(sum(weights))

        bounds = [math.fsum(column) for column in zip(*reaches, strict=True)]
        layout = cls.from_ranges(secrets.token_hex(16), specs, precise, bounds, len(sites))
        while layout.digits > 1 and layout._error_in_clear(sites) > COMFORTABLE_ERROR:
            layout = replace(layout, digits=layout.digits - 1)
        return layout

    @classmethod
    def from_ranges(
        cls,
        id: str,
        specs: Sequence[Spec],
        precise: Collection[str],
        bounds: Sequence[float],
        sites: int,
        digits: int = MOST_DIGITS,
        masked_width: lanes.Width | None = None,
    ) -> "Layout":
        """A layout of at most `digits` to a lane: fewer and wider, where that costs no bytes."""
        if digits not in range(1, MOST_DIGITS + 1):
            raise UpdateError(f"digits must be 1, 2 or 3, not {digits}.")
        if unknown := set(precise) - {spec.name for spec in specs}:
            raise UpdateError(f"precise names {sorted(unknown)}, which the update does not have.")
        wide = tuple(sorted({*precise, *(spec.name for spec in specs if spec.integral)}))
        options = [
            cls(id, tuple(specs), wide, tuple(bounds), sites, count, masked_width)
            for count in range(1, digits + 1)
        ]
        # Each site's rounding takes room in a digit, and must leave most of it to the values.
        roomy = [layout for layout in options if 2 ** (layout.bits - 1) > 4 * sites]
        return min(roomy, key=lambda layout: -(-layout.lane_count // layout.width.free_lanes))

    def __repr__(self) -> str:
        return (
            f"Layout(values={self.values}, sites={self.sites}, digits={self.digits}, "
            f"bits={self.bits}, ciphertexts={self.ciphertexts})"
        )

    @property
    def width(self) -> lanes.Width:
        return self.masked_width or lanes.Width.unmasked(self.sites)

    @property
    def lane_count(self) -> int:
        return codec.lane_count(self.pieces, self.width)

    @property
    def values(self) -> int:
        """How many values an update has."""
        return sum(spec.size for spec in self.specs)

    @property
    def bits(self) -> int:
        """The width of one digit."""
        return self.width.bits // self.digits

    @property
    def ciphertexts(self) -> int:
        """How many ciphertexts an upload has."""
        return lanes.block_count(self.lane_count)

    @property
    def upload_bytes(self) -> int:
        """The most that an upload takes."""
        return 256 + self.ciphertexts * (8 + compact.FRESH_BYTES)

    @cached_property
    def pieces(self) -> list[codec.Piece]:
        pieces, wide, lane_bits = [], set(self.precise), self.width.bits
        for (spec, span), bound in zip(codec.spans(self.specs), self.bounds, strict=True):
            digits = 1 if spec.name in wide else self.digits
            bits = lane_bits // digits
            # Each site may round up by one, and the arithmetic by one more.
            step = max(bound, lanes.SMALLEST_WIDE) / (2 ** (bits - 1) - 2 - self.sites)
            size = span.stop - span.start
            pieces.append(codec.Piece(size, digits, bits, bound, step, spec.name in wide))
        return pieces

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that the sites must agree on. It travels only under encryption."""
        terms = [self.id, arrays.signature(self.specs), self.precise, self.sites, self.digits]
        bounds = np.array(self.bounds, "<f8").tobytes()
        return xxhash.xxh3_128_hexdigest(wire.pack("layout", {"terms": terms}, [bounds]))

    def encode(self, update: Update, weight: float) -> Iterator[Floats]:
        arrays.require_alike(update, self.specs)
        weight = arrays.checked_weight(weight)
        return codec.encode(update, weight, self.specs, self.pieces, self.width)

    def decode(self, runs: Iterable[Floats], sites: int) -> codec.Decoded:
        if sites > self.sites:
            raise UpdateError(
                f"The total has {sites} uploads, but the layout was made for {self.sites}."
            )
        return codec.decode(runs, sites, self.specs, self.pieces, self.width)

    def digits_for(self, error: float) -> int:
        """The most digits that would have done, given the error measured with this layout."""
        for digits in range(MOST_DIGITS, self.digits, -1):
            lost_bits = self.bits - self.width.bits // digits
            if 0 < error * 2**lost_bits < COMFORTABLE_ERROR:
                return digits
        return self.digits

    def to_bytes(self) -> bytes:
        """Serialise the layout, to hand to the other sites."""
        fields = pydantic.TypeAdapter(Layout).dump_python(self, mode="json", exclude_none=True)
        return wire.pack("layout", fields)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Load what `to_bytes` gave. Raises MessageError if it is damaged."""
        try:
            return pydantic.TypeAdapter(cls).validate_python(wire.unpack(data, "layout").header)
        except pydantic.ValidationError as error:
            raise MessageError("The layout is malformed.") from error

    def _error_in_clear(self, sites: Sequence[tuple[Update, float]]) -> float:
        """The error that the encrypted sum will report, found by doing the sum in clear."""
        encoded = [self.encode(update, weight) for update, weight in sites]
        total = (sum(runs[1:], runs[0]) for runs in zip(*encoded, strict=True))
        return self.decode(total, len(sites)).error
