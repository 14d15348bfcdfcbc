"""pFedCKKS (Saengtong, Sinthong, Rattanavipanon; arXiv 2606.08521) on stock TenSEAL vectors.

Sites encrypt with their common public key, and the server multiplies each upload by its weight.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
import tenseal
from tenseal import sealapi

from sealfed.base import wire
from sealfed.base.arrays import Floats
from sealfed.base.errors import ConfigError, MessageError, UpdateError
from sealfed.protection import sums
from sealfed.protection.ckks import tenseal_format
from sealfed.protection.ckks.seal_format import DEGREE

SCHEME = "ckks-classic"
SLOTS = DEGREE // 2

_LARGEST_PRIME_BITS = 60  # Three of these are still under the 218 bits of SEAL's 128-bit level.
_ROOM_FOR_NOISE = 0.99
_LARGEST_SHARE = 1.001  # A site that has all the examples can round to just over 1.


@dataclass(frozen=True)
class Parameters:
    """Primes of (outer, inner, outer) bits and a scale of 2^inner. Only valid ones can be built."""

    outer: int
    inner: int

    def __post_init__(self) -> None:
        if not 0 < self.inner < self.outer <= _LARGEST_PRIME_BITS:
            raise ConfigError(
                f"ckks-classic needs 0 < inner < outer <= {_LARGEST_PRIME_BITS}, but inner is "
                f"{self.inner} and outer is {self.outer}. The paper recommends 26 and 28."
            )
        try:
            _ = self.primes
        except (RuntimeError, ValueError):
            raise ConfigError(
                f"SEAL has no primes of {self.bits} bits for degree {DEGREE}. Choose larger ones: "
                "the paper recommends inner = 26 and outer = 28."
            ) from None

    @property
    def bits(self) -> list[int]:
        return [self.outer, self.inner, self.outer]

    @cached_property
    def primes(self) -> list[int]:
        return [prime.value() for prime in sealapi.CoeffModulus.Create(DEGREE, self.bits)]

    @property
    def scale(self) -> float:
        return 2.0**self.inner

    @property
    def gain(self) -> float:
        """TenSEAL divides a product by the inner prime, then takes its scale to be 2^inner."""
        return self.scale / self.primes[1]

    @property
    def limit(self) -> float:
        """A block cannot wrap while the mean of its magnitudes is below this."""
        return _ROOM_FOR_NOISE * self.primes[0] / 2 / self.scale


class ClassicKey:
    """The key pair that every site holds. The server needs only its parameters."""

    def __init__(self, parameters: Parameters, context: Any) -> None:
        self.parameters, self._context = parameters, context

    @classmethod
    def generate(cls, parameters: Parameters) -> Self:
        return cls(parameters, _new_context(parameters))

    def to_bytes(self) -> bytes:
        context = self._context.serialize(
            save_secret_key=True, save_galois_keys=False, save_relin_keys=False
        )
        header = {"outer": self.parameters.outer, "inner": self.parameters.inner}
        return wire.pack("classic-secret-key", header, [context])

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        message = wire.unpack(data, "classic-secret-key")
        try:
            parameters = Parameters(message.field("outer", int), message.field("inner", int))
            [saved] = message.parts
        except ValueError as error:
            raise MessageError("The key of ckks-classic is malformed.") from error
        checked = tenseal_format.checked_key_pair(saved, parameters.primes, parameters.scale)
        return cls(parameters, tenseal.context_from(checked, n_threads=1))

    def encrypt(
        self,
        values: Floats,
        share: float,
        reply_id: str,
        *,
        key_id: str = "",
        may_wrap: bool = False,
    ) -> bytes:
        """An upload that the server is to multiply by `share`, which it can read."""
        blocks = [values[start : start + SLOTS] for start in range(0, len(values), SLOTS)]
        if not may_wrap:
            for block in blocks:
                self._refuse_wrapping(block)
        return sums.pack_upload(SCHEME, key_id, reply_id, self._encrypt(blocks), share=share)

    def decrypt(self, total: bytes) -> Floats:
        parts = wire.unpack(total, "total").parts
        primes = self.parameters.primes
        # A total has lost a prime to the server's product. An audit opens uploads too.
        vectors = (_load(self._context, part, primes[:1], primes[:2]) for part in parts)
        return np.concatenate([[], *(vector.decrypt() for vector in vectors)])

    def _encrypt(self, blocks: Iterable[Floats]) -> Iterator[bytes]:
        for block in blocks:
            try:
                yield tenseal.ckks_vector(self._context, block.tolist()).serialize()
            except ValueError as error:
                raise UpdateError(f"TenSEAL cannot encode the values: {error}.") from error

    def _refuse_wrapping(self, block: Floats) -> None:
        # TenSEAL fills a short block by repeating it. No coefficient can exceed the slots' mean
        # magnitude, and what holds for each site holds for their weighted mean.
        magnitude = np.abs(np.resize(block, SLOTS)).mean()
        if magnitude >= self.parameters.limit:
            raise UpdateError(
                f"A block of values averages {magnitude:.3g} in magnitude, and primes of "
                f"{self.parameters.bits} bits can wrap from {self.parameters.limit:.3g}. "
                'Raise protection.outer, or use protection.name = "ckks".'
            )


class ClassicSum(sums.Sum):
    def __init__(
        self,
        primes: Parameters,
        reply_id: str | None,
        *,
        key_id: str | None = None,
        keep_gain: bool = False,
    ) -> None:
        super().__init__(SCHEME, key_id, reply_id)
        self._parameters, self._context = primes, _keyless_context(primes)
        self._gain = 1.0 if keep_gain else self._parameters.gain
        self._sums: list[Any] = []
        self._sizes: list[int] = []

    def _fold(self, upload: wire.Message) -> None:
        share = upload.field("share", float)
        if not 0 <= share <= _LARGEST_SHARE:
            raise MessageError(f"The upload's share of the examples is {share}, not from 0 to 1.")
        terms = [_load(self._context, part, self._parameters.primes[:2]) for part in upload.parts]
        sizes, factor = [term.size() for term in terms], share / self._gain
        if self.sites and sizes != self._sizes:
            raise MessageError("The upload has another number of values than the others.")
        # A factor that encodes to zero adds nothing, and TenSEAL would not rescale its product.
        if factor * self._parameters.scale >= 0.5:
            self._sums = self._plus(terms, factor)
        self._sizes = sizes

    def _plus(self, terms: list[Any], factor: float) -> list[Any]:
        """The terms take the sums, which a failure then leaves as they were."""
        try:
            for term in terms:
                term.mul_(factor)
            for term, old in zip(terms, self._sums, strict=False):
                term.add_(old)
        except (RuntimeError, ValueError) as error:
            raise MessageError(f"TenSEAL cannot add the upload: {error}.") from error
        return terms

    def _parts(self) -> Iterable[bytes]:
        return (vector.serialize() for vector in self._sums)


def _new_context(parameters: Parameters) -> Any:
    context = tenseal.context(
        tenseal.SCHEME_TYPE.CKKS, DEGREE, coeff_mod_bit_sizes=parameters.bits, n_threads=1
    )
    context.global_scale = parameters.scale
    return context


@lru_cache(4)
def _keyless_context(parameters: Parameters) -> Any:
    """TenSEAL makes no context without a key pair. Nothing is encrypted under this one."""
    context = _new_context(parameters)
    context.make_context_public()
    return context


def _load(context: Any, part: memoryview, *levels: list[int]) -> Any:
    checked = tenseal_format.checked_vector(part, context.global_scale, *levels)
    return tenseal.ckks_vector_from(context, checked)
