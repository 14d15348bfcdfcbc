"""The check before SEAL's parser, which in SEAL 4.3 is not hardened against untrusted bytes.

Given its parameters, a saved object has one size and one header, and only its coefficients vary.
So the header that it should have is built here and compared whole. What passes goes to SEAL
uncompressed: SEAL's own decompression has no limit on size, and never sees another party's bytes.
"""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
import zstandard
from numpy.typing import NDArray

from sealfed.base.errors import MessageError

DEGREE = 8192
MAGIC = b"\x5e\xa1"
WORD = np.dtype("<u8")
SEED_BYTES = 64

Words = NDArray[np.uint64]
Bytes = bytes | memoryview

_HEADER = struct.Struct("<2sBBBBxxQ")  # Magic, own size, version 4.3, compression, whole size.
_UNCOMPRESSED, _ZSTD = 0, 2
_CKKS = 2
_BLAKE2XB = b"\1"


def header(size: int, compression: int = _UNCOMPRESSED) -> bytes:
    """What SEAL writes before every object, nested ones too, whose members take `size` bytes."""
    return _HEADER.pack(MAGIC, _HEADER.size, 4, 3, compression, _HEADER.size + size)


SEED_HEAD = header(len(_BLAKE2XB) + SEED_BYTES) + _BLAKE2XB


def decompressed(saved: Bytes, *sizes: int) -> bytes:
    """The members of an object that SEAL saved, if they take one of these sizes."""
    frame = saved[_HEADER.size :]
    if saved[: _HEADER.size] != header(len(frame), _ZSTD):
        raise malformed("its header is not that of SEAL 4.3")
    try:
        # Only the declared size is ever allocated, and a frame that holds more is an error.
        if zstandard.frame_content_size(frame) not in sizes:
            raise malformed("it unpacks to the wrong size")
        return zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError:
        raise malformed("it does not decompress") from None


def ciphertext_head(primes: Sequence[int], scale: float, polynomials: int = 2) -> bytes:
    """All that precedes the coefficients. With one polynomial, a seed stands for the other."""
    in_ntt_form, size, correction = True, 2, 1
    fields = struct.pack("<?QQQdQ", in_ntt_form, size, DEGREE, len(primes), scale, correction)
    return _parms_id(primes) + fields + _array_head(polynomials * len(primes) * DEGREE)


def checked_ciphertext(saved: Bytes, scale: float, *levels: Sequence[int]) -> bytes:
    """A ciphertext or public key under the primes of one of these levels, fit for SEAL."""
    return _checked(saved, 2, [(ciphertext_head(primes, scale), primes) for primes in levels])


def checked_secret_key(saved: Bytes, primes: Sequence[int]) -> bytes:
    """A secret key under these primes, fit for SEAL."""
    count = len(primes) * DEGREE
    head = _parms_id(primes) + struct.pack("<Qd", count, 1.0) + _array_head(count)
    return _checked(saved, 1, [(head, primes)])


def checked_parameters(saved: Bytes, primes: Sequence[int]) -> bytes:
    """The parameters of CKKS with exactly these primes, fit for SEAL."""
    moduli = (header(WORD.itemsize) + struct.pack("<Q", modulus) for modulus in (*primes, 0))
    members = struct.pack("<BQQ", _CKKS, DEGREE, len(primes)) + b"".join(moduli)
    if decompressed(saved, len(members)) != members:
        raise malformed("it has other parameters")
    return header(len(members)) + members


def require_reduced(words: Words, primes: Sequence[int]) -> None:
    """Refuse polynomials that have a coefficient outside its prime's range."""
    rows = words.reshape(-1, len(primes), DEGREE)
    if any(rows[:, index].max() >= prime for index, prime in enumerate(primes)):
        raise malformed("a coefficient is out of range")


def malformed(reason: str) -> MessageError:
    """The error for bytes that fail a check."""
    return MessageError(
        f"A ciphertext or key is malformed: {reason}. Use the same release everywhere."
    )


def _checked(saved: Bytes, polynomials: int, shapes: list[tuple[bytes, Sequence[int]]]) -> bytes:
    by_size = {
        len(head) + polynomials * len(primes) * DEGREE * WORD.itemsize: (head, primes)
        for head, primes in shapes
    }
    members = decompressed(saved, *by_size)
    head, primes = by_size[len(members)]
    if not members.startswith(head):
        raise malformed("it has other parameters")
    require_reduced(np.frombuffer(members, WORD, offset=len(head)), primes)
    return header(len(members)) + members


def _parms_id(primes: Sequence[int]) -> bytes:
    """SEAL's name for a set of parameters. The last word is the plain modulus, which CKKS lacks."""
    words = np.array([_CKKS, DEGREE, *primes, 0], WORD)
    return hashlib.blake2b(words.tobytes(), digest_size=32).digest()


def _array_head(count: int) -> bytes:
    return header((1 + count) * WORD.itemsize) + struct.pack("<Q", count)
