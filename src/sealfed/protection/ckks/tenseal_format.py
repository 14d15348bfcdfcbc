"""The check before TenSEAL's parser. Its contexts and vectors are SEAL objects inside protobuf.

Each is taken apart, must have exactly the expected fields in their order, and is built again from
the checked pieces.
"""

import struct
from collections.abc import Sequence

from sealfed.protection.ckks import seal_format
from sealfed.protection.ckks.seal_format import DEGREE, Bytes, malformed

_LENGTH_DELIMITED = 2
_LONGEST_VARINT = 4  # Bytes. No field comes near 2^28.

# Fields that never vary, each with its tag.
_AUTOMATIC_FLAGS = b"\x10\x07"
_SYMMETRIC = b"\x20\x01"
_SCALE_TAG = b"\x19"
_NO_SCALE = -1.0


def checked_symmetric_key(saved: Bytes, primes: Sequence[int]) -> bytes:
    """A context that holds a secret key alone, fit for TenSEAL."""
    parameters, public, private = _fields(saved, 3, _SYMMETRIC)
    _fields(public, 0, settings := _AUTOMATIC_FLAGS + _scale(_NO_SCALE))
    return _context(parameters, settings, private, primes) + _SYMMETRIC


def checked_key_pair(saved: Bytes, primes: Sequence[int], scale: float) -> bytes:
    """A context that holds a public and a secret key, fit for TenSEAL."""
    parameters, public, private = _fields(saved, 3)
    [key] = _fields(public, 1, settings := _AUTOMATIC_FLAGS + _scale(scale))
    checked = _joined(seal_format.checked_ciphertext(key, 1.0, primes)) + settings
    return _context(parameters, checked, private, primes)


def checked_vector(saved: Bytes, scale: float, *levels: Sequence[int]) -> bytes:
    """A vector of one ciphertext under the primes of one of these levels, fit for TenSEAL."""
    sizes, ciphertext = _fields(saved, 2, _scale(scale))
    size, rest = _read_varint(sizes)
    if rest or not 0 < size <= DEGREE // 2:
        raise malformed("its number of values is out of range")
    checked = seal_format.checked_ciphertext(ciphertext, scale, *levels)
    return _joined(_varint(size), checked) + _scale(scale)


def _context(parameters: Bytes, public: bytes, private: Bytes, primes: Sequence[int]) -> bytes:
    [secret] = _fields(private, 1)
    return _joined(
        seal_format.checked_parameters(parameters, primes),
        public,
        _joined(seal_format.checked_secret_key(secret, primes)),
    )


def _fields(message: Bytes, count: int, ending: bytes = b"") -> list[memoryview]:
    """Fields 1 to `count`, which hold bytes. Exactly `ending` must follow them."""
    fields, rest = [], memoryview(message)
    for number in range(1, count + 1):
        if rest[:1] != _tag(number):
            raise malformed("a field is missing")
        length, rest = _read_varint(rest[1:])
        if length > len(rest):
            raise malformed("it is cut short")
        fields.append(rest[:length])
        rest = rest[length:]
    if rest != ending:
        raise malformed("it has other settings")
    return fields


def _joined(*fields: bytes) -> bytes:
    return b"".join(
        _tag(number) + _varint(len(field)) + field for number, field in enumerate(fields, 1)
    )


def _tag(number: int) -> bytes:
    return bytes([number << 3 | _LENGTH_DELIMITED])


def _scale(scale: float) -> bytes:
    return _SCALE_TAG + struct.pack("<d", scale)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number // 128)


def _read_varint(data: memoryview) -> tuple[int, memoryview]:
    number = 0
    for index, byte in enumerate(data[:_LONGEST_VARINT]):
        number += byte % 128 * 128**index
        if byte < 128:
            return number, data[index + 1 :]
    raise malformed("a length is cut short or too large")
