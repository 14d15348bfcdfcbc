"""Pairwise masks, which hide each upload and cancel in the total.

Kursawe, Danezis and Kohlweiss (2011); Bonawitz et al. (2017). Of each pair of sites, one adds a
pseudo-random stream to its lanes and the other subtracts it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from numpy.typing import NDArray

Words = NDArray[np.uint64]
"""Lanes modulo 2^64. Only their low bits travel."""

SignedKey = tuple[int, bytes]
"""1 to add a key's stream or -1 to subtract it, and the key."""

NEIGHBOURS = 32
LONGEST_BLOCK = 2**14  # Words.

_ZEROS = memoryview(bytes(8 * LONGEST_BLOCK))
_CTR = modes.CTR(bytes(16))


def neighbours(place: int, members: int) -> list[int]:
    """The places that one pairs with: all others, or the nearest 32 on a ring of the members."""
    reach = range(-NEIGHBOURS // 2, NEIGHBOURS // 2 + 1)
    return sorted({(place + step) % members for step in reach} - {place})


class Keystream:
    """The signed sum of AES-CTR streams. No key is ever used for two of them."""

    def __init__(self, keys: Iterable[SignedKey]) -> None:
        self._streams = [
            (sign, Cipher(algorithms.AES(key), _CTR).encryptor()) for sign, key in keys
        ]
        self._buffer = bytearray(len(_ZEROS) + 16)

    def add_to(self, words: Words) -> None:
        """Add the next stretch of the stream, in place."""
        stretch = np.frombuffer(self._buffer, "<u8", len(words))
        for sign, stream in self._streams:
            stream.update_into(_ZEROS[: words.nbytes], self._buffer)
            (np.add if sign > 0 else np.subtract)(words, stretch, out=words)


@dataclass(repr=False)
class Masks:
    """One site's source of masks for one roll call."""

    roll_call: bytes  # A digest of the run, the round, and each member's name, key and nonce.
    sites: int
    is_first: bool  # Among the members, by name.
    find_pair_keys: Callable[[], Sequence[SignedKey]]  # Not called if a protection has no masks.
    sum_index: int = -1

    def next_sum(self) -> None:
        self.sum_index += 1

    def derive(self, key: bytes) -> bytes:
        """A key for the current sum alone."""
        context = self.roll_call + self.sum_index.to_bytes(8)
        return HKDFExpand(SHA256(), 32, context).derive(key)

    def pairwise(self) -> list[SignedKey]:
        return [(sign, self.derive(key)) for sign, key in self._pair_keys]

    @cached_property
    def _pair_keys(self) -> Sequence[SignedKey]:
        return self.find_pair_keys()
