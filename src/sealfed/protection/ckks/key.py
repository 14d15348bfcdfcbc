"""The sites' shared secret, and all that can be done with it."""

import json
import secrets
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Self

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from sealfed.base import arrays, wire
from sealfed.base.arrays import Floats, Update
from sealfed.base.errors import MessageError, PrecisionError
from sealfed.protection import sums
from sealfed.protection.ckks import seal
from sealfed.protection.ckks.adder import SCHEME
from sealfed.protection.ckks.parallel_cipher import SpreadCipher
from sealfed.protection.encoding import codec, lanes
from sealfed.protection.encoding.layout import MOST_DIGITS, TOLERATED_ERROR, Layout


class SecretKey:
    """Every site holds the same one. The server must never get it."""

    def __init__(self, seal_key: bytes, secret: bytes) -> None:
        self._seal_key, self._secret = seal_key, secret
        self._cipher = SpreadCipher(seal_key)
        self.id = self.derive("id")[:8].hex()

    def __repr__(self) -> str:
        return f"SecretKey(id={self.id!r})"

    @classmethod
    def generate(cls) -> Self:
        return cls(seal.generate_key(), secrets.token_bytes(32))

    def to_bytes(self) -> bytes:
        return wire.pack("secret-key", {}, [self._seal_key, self._secret])

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        parts = wire.unpack(data, "secret-key").parts
        try:
            seal_key, secret = map(bytes, parts)
            return cls(seal_key, secret)
        except (RuntimeError, ValueError) as error:
            raise MessageError("The secret key is malformed.") from error

    def derive(self, purpose: str) -> bytes:
        """32 secret bytes for another primitive. They reveal nothing of the CKKS key."""
        return HKDF(SHA256(), 32, salt=None, info=f"sealfed/{purpose}".encode()).derive(
            self._secret
        )

    def encrypt(self, update: Update, layout: Layout, weight: float = 1.0) -> bytes:
        """This site's upload. The weight is applied here and travels encrypted."""
        runs, count = layout.encode(update, weight), codec.lane_count(layout.pieces)
        return self._upload(runs, count, layout.fingerprint, layout.id, layout.sites)

    def decrypt(self, total: bytes, layout: Layout) -> dict[str, Any]:
        """The weighted mean of the uploads in `total`, to within 1%, or a PrecisionError."""
        return self.decrypt_with_error(total, layout).mean

    def decrypt_with_error(self, total: bytes, layout: Layout) -> codec.Decoded:
        message = sums.open_total(total, self.id, layout.id)
        sites = message.field("sites", int)
        decoded = layout.decode(self._lanes(message, layout.fingerprint), sites)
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

    def encrypt_ranges(self, update: Update, weight: float = 1.0, *, topic: str = "") -> bytes:
        """This site's part in agreeing on a layout. `add` refuses to mix different topics."""
        specs = arrays.describe(update)
        reaches = codec.ranges(update, specs, arrays.checked_weight(weight))
        return self.encrypt_numbers([weight, *reaches], topic=topic, context=_shapes(specs))

    def decrypt_ranges(
        self,
        total: bytes,
        like: Update,
        *,
        digits: int = MOST_DIGITS,
        precise: Collection[str] = (),
    ) -> Layout:
        """The layout that a sum of ranges calls for. Only the shapes of `like` are used."""
        specs = arrays.describe(like)
        count = 1 + sum(1 for _ in codec.spans(specs))
        weight, *bounds = self.decrypt_numbers(total, count, context=_shapes(specs))
        arrays.require_weight(weight)
        message = wire.unpack(total)
        sites = message.field("sites", int)
        return Layout.from_ranges(message.id, specs, precise, bounds, sites, digits)

    def encrypt_numbers(self, numbers: Sequence[float], *, topic: str, context: str = "") -> bytes:
        """An upload for a small sum that is exact and needs no layout."""
        wide = lanes.to_wide(numbers)
        return self._upload([wide], len(wide), f"{len(numbers)}/{context}", topic, lanes.MOST_SITES)

    def decrypt_numbers(self, total: bytes, count: int, *, context: str = "") -> list[float]:
        runs = self._lanes(sums.open_total(total, self.id), f"{count}/{context}")
        return lanes.from_wide(lanes.Reader(runs).take(count * lanes.LIMBS))

    def _upload(
        self, runs: Iterable[Floats], count: int, context: str, topic: str, sites: int
    ) -> bytes:
        blocks = lanes.to_blocks(runs, count, context)
        parts = self._cipher.encrypt(blocks, lanes.block_count(count), lanes.scale(sites))
        return sums.pack_upload(SCHEME, self.id, topic, parts, least=min(sites, 2))

    def _lanes(self, total: wire.Message, context: str) -> Iterator[Floats]:
        blocks = self._cipher.decrypt(total.parts)
        return lanes.from_blocks(blocks, total.field("sites", int), context)


def _shapes(specs: Iterable[arrays.Spec]) -> str:
    return json.dumps(arrays.signature(specs))
