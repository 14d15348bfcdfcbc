"""The blocks of a large update, encrypted and decrypted on several cores."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from sealfed.base import parallel
from sealfed.base.arrays import Floats
from sealfed.protection.ckks import compact, pool
from sealfed.protection.ckks.seal import DEGREE, Cipher

_BLOCK_BYTES = 8 * DEGREE


class ParallelCipher:
    """Workers are children of this process, and get the key through a pipe."""

    def __init__(self, key: bytes) -> None:
        self._key, self._own = key, Cipher(key)

    def encrypt(self, blocks: Iterable[Floats], count: int, scale: float) -> Iterator[bytes]:
        if (workers := pool.workers(count)) == 1:
            return self._own.encrypt(blocks, scale)
        work, items = partial(_encrypt, self._key, scale), (block.data for block in blocks)
        return parallel.mapped_bytes(work, items, max(_BLOCK_BYTES, compact.FRESH_BYTES), workers)

    def decrypt(self, parts: Sequence[memoryview]) -> Iterator[Floats]:
        largest = compact.WHOLE_BYTES
        if (workers := pool.workers(len(parts))) == 1 or max(map(len, parts)) > largest:
            return self._own.decrypt(parts)
        blocks = parallel.mapped_bytes(partial(_decrypt, self._key), parts, largest, workers)
        return (np.frombuffer(block) for block in blocks)


# SEAL's tables for a key take time and memory, so the sites of one process share them.
of = lru_cache(4)(ParallelCipher)
_cipher = lru_cache(1)(Cipher)


def _encrypt(key: bytes, scale: float, blocks: Iterable[bytes]) -> Iterator[bytes]:
    return _cipher(key).encrypt((np.frombuffer(block) for block in blocks), scale)


def _decrypt(key: bytes, parts: Iterable[bytes]) -> Iterator[memoryview]:
    return (block.data for block in _cipher(key).decrypt(map(memoryview, parts)))
