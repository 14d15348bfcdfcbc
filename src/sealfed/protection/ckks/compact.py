"""A `ckks` ciphertext as it travels: its scale, its 60-bit coefficients, and perhaps a seed.

SEAL's header does not travel. The receiver writes it, so a sender has no field to choose but the
scale. docs/formats.md has the bytes.
"""

import struct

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

# By their size, the number of polynomials in a part and in SEAL's members. A fresh ciphertext has
# one and the seed of the other, and a sum has both.
FRESH_BYTES = _PREFIX.size + _POLYNOMIAL_BYTES + SEED_BYTES
_IN_PART = {FRESH_BYTES: 1, _PREFIX.size + 2 * _POLYNOMIAL_BYTES: 2}
_IN_MEMBERS = {
    _HEAD_BYTES + DEGREE * WORD.itemsize + len(SEED_HEAD) + SEED_BYTES: 1,
    _HEAD_BYTES + 2 * DEGREE * WORD.itemsize: 2,
}

# Of 16 rows of coefficients, the last is spread over the four spare bits of the other 15.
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
    return b"".join([_PREFIX.pack(polynomials, scale), _packed(words), tail[len(SEED_HEAD) :]])


def to_seal(part: Bytes) -> bytes:
    """What SEAL is to load for a part. Parts stored by sealfed 0.1 are in SEAL's own form.

    Raises:
        MessageError: It is not a ciphertext of `ckks`.
    """
    if part[: len(seal_format.MAGIC)] == seal_format.MAGIC:
        part = from_seal(part)
    if len(part) not in _IN_PART or part[0] != _IN_PART[len(part)]:
        raise malformed("it has the wrong size")
    polynomials, scale = _PREFIX.unpack_from(part)
    if not 1 <= scale <= 2 ** (_BITS - 2):
        raise malformed("its scale is out of range")
    end = _PREFIX.size + polynomials * _POLYNOMIAL_BYTES
    words = _unpacked(part[_PREFIX.size : end])
    seal_format.require_reduced(words, PRIMES)
    head = seal_format.ciphertext_head(PRIMES, scale, polynomials)
    tail = SEED_HEAD + part[end:] if polynomials == 1 else b""
    size = len(head) + words.nbytes + len(tail)
    return b"".join([seal_format.header(size), head, words.data, tail])


def _packed(words: Words) -> memoryview:
    rows = words.reshape(_ROWS, -1)
    packed: Words = rows[-1] << _SHIFTS
    packed &= _SPARE
    packed |= rows[:-1]
    return packed.data


def _unpacked(data: Bytes) -> Words:
    rows = np.empty((_ROWS, len(data) // WORD.itemsize // (_ROWS - 1)), np.uint64)
    rows[:-1] = np.frombuffer(data, WORD).reshape(_ROWS - 1, -1)
    spare = rows[:-1] & _SPARE
    rows[:-1] ^= spare
    spare >>= _SHIFTS
    np.bitwise_or.reduce(spare, out=rows[-1])
    return rows
