"""A `ckks` ciphertext as it travels: its scale, its 60-bit coefficients, and perhaps seeds.

SEAL's header does not travel. The receiver writes it, so a sender has no field to choose but the
scale. docs/formats.md has the bytes.
"""

import struct
from collections.abc import Container, Iterable

import numpy as np
from tenseal import sealapi

from sealfed.protection.ckks import seal_format
from sealfed.protection.ckks.seal_format import (
    DEGREE,
    SEED_BYTES,
    SEED_HEAD,
    WORD,
    Bytes,
    Words,
    malformed,
)

_BITS = 60
# Ciphertexts use the first prime alone. The second is there because only a TenSEAL context can
# turn a key into bytes without a file, and it insists on two.
KEY_PRIMES = [prime.value() for prime in sealapi.CoeffModulus.Create(DEGREE, [_BITS, _BITS])]
PRIMES = KEY_PRIMES[:1]

_PREFIX = struct.Struct("<Bd")  # The number of polynomials, and the scale.
_SCALE = struct.Struct("<57xd")  # Its place in SEAL's header.
_HEAD_BYTES = len(seal_format.ciphertext_head(PRIMES, 1.0))
_POLYNOMIAL_BYTES = DEGREE * _BITS // 8

# A fresh ciphertext has the seed of its second polynomial, so a sum's can go as all their seeds.
# That halves its bytes, but each seed takes every site 0.2 ms, so only a small total goes that way.
MOST_SEEDS = 16
_SEEDS_START = _PREFIX.size + _POLYNOMIAL_BYTES
FRESH_BYTES = _SEEDS_START + SEED_BYTES
WHOLE_BYTES = _PREFIX.size + 2 * _POLYNOMIAL_BYTES
_SIZES: dict[int, Container[int]] = {
    1: range(FRESH_BYTES, FRESH_BYTES + MOST_SEEDS * SEED_BYTES, SEED_BYTES),
    2: [WHOLE_BYTES],
}

# The number of polynomials in what SEAL saves, by its size.
_IN_MEMBERS = {
    _HEAD_BYTES + DEGREE * WORD.itemsize + len(SEED_HEAD) + SEED_BYTES: 1,
    _HEAD_BYTES + 2 * DEGREE * WORD.itemsize: 2,
}

# Of a polynomial's 16 rows, the last is spread over the four spare bits of the other 15.
_ROWS = 16
_SHIFTS = np.arange(_BITS, 0, -4, dtype=np.uint64)[:, None]
_SPARE = np.uint64(0xF << _BITS)


def from_seal(saved: Bytes) -> bytes:
    """The part for a ciphertext that SEAL saved.

    Raises:
        MessageError: It is not a ciphertext of `ckks`.
    """
    members = seal_format.decompressed(saved, *_IN_MEMBERS)
    polynomials, [scale] = _IN_MEMBERS[len(members)], _SCALE.unpack_from(members)
    words = np.frombuffer(members, WORD, polynomials * DEGREE, _HEAD_BYTES).astype(np.uint64)
    tail = members[_HEAD_BYTES + words.nbytes :]
    head = seal_format.ciphertext_head(PRIMES, scale, polynomials)
    if not members.startswith(head) or (tail and not tail.startswith(SEED_HEAD)):
        raise malformed("it has other parameters")
    seal_format.require_reduced(words, PRIMES)
    packed = map(_packed, words.reshape(polynomials, DEGREE))
    return b"".join([_PREFIX.pack(polynomials, scale), *packed, tail[len(SEED_HEAD) :]])


def to_seal(part: Bytes) -> list[bytes]:
    """The ciphertexts that SEAL is to load and add up for a part: one, or one for each seed.

    Raises:
        MessageError: It is not a ciphertext of `ckks`.
    """
    part = _checked(part)
    polynomials, scale = _PREFIX.unpack_from(part)
    words = _unpacked(part[_PREFIX.size : _PREFIX.size + polynomials * _POLYNOMIAL_BYTES])
    seal_format.require_reduced(words, PRIMES)
    head = seal_format.ciphertext_head(PRIMES, scale, polynomials)
    first, *others = [SEED_HEAD + seed for seed in seeds(part)] or [b""]
    zero_terms = [_saved(head, np.zeros_like(words), tail) for tail in others]
    return [_saved(head, words, first), *zero_terms]


def seeds(part: Bytes) -> list[bytes]:
    """The seeds that stand for a part's second polynomial. None do if it is written out.

    Raises:
        MessageError: It is not a ciphertext of `ckks`.
    """
    part = _checked(part)
    starts = range(_SEEDS_START, len(part), SEED_BYTES) if part[0] == 1 else []
    return [bytes(part[start : start + SEED_BYTES]) for start in starts]


def is_fresh(part: Bytes) -> bool:
    """Whether a part is as a site makes it, with one seed."""
    return len(seeds(part)) == 1


def with_seeds(whole: bytes, seeds_of_terms: Iterable[bytes]) -> bytes:
    """A sum's part, with its terms' seeds in place of its second polynomial."""
    return b"".join([b"\1", whole[1:_SEEDS_START], *sorted(seeds_of_terms)])


def total_bytes(ciphertexts: int, sites: int) -> int:
    """The size of each part of a total."""
    return _SEEDS_START + sites * SEED_BYTES if ciphertexts * sites <= MOST_SEEDS else WHOLE_BYTES


def _checked(part: Bytes) -> Bytes:
    # sealfed 0.1 stored uploads and totals in SEAL's own form.
    if part[: len(seal_format.MAGIC)] == seal_format.MAGIC:
        part = from_seal(part)
    if not part or len(part) not in _SIZES.get(part[0], []):
        raise malformed("it has the wrong size")
    if not 1 <= _PREFIX.unpack_from(part)[1] <= 2 ** (_BITS - 2):
        raise malformed("its scale is out of range")
    return part


def _saved(head: bytes, words: Words, tail: bytes) -> bytes:
    size = len(head) + words.nbytes + len(tail)
    return b"".join([seal_format.header(size), head, words.data, tail])


def _packed(polynomial: Words) -> memoryview:
    rows = polynomial.reshape(_ROWS, -1)
    packed: Words = rows[-1] << _SHIFTS
    packed &= _SPARE
    packed |= rows[:-1]
    return packed.data


def _unpacked(data: Bytes) -> Words:
    packed = np.frombuffer(data, WORD).reshape(-1, _ROWS - 1, DEGREE // _ROWS)
    words = np.empty((len(packed), _ROWS, DEGREE // _ROWS), np.uint64)
    for rows, source in zip(words, packed, strict=True):
        rows[:-1] = source
        spare = rows[:-1] & _SPARE
        rows[:-1] ^= spare
        spare >>= _SHIFTS
        np.bitwise_or.reduce(spare, out=rows[-1])
    return words
