"""The blocks of a large update on several cores. SEAL's binding holds the interpreter lock."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, islice

import numpy as np

from sealfed.base import parallel
from sealfed.base.arrays import Floats
from sealfed.protection.ckks.seal import Cipher

_RUN = 16  # Blocks in one task.
_LARGE = 4 * _RUN  # A smaller update stays in this process.
_WORTH_A_POOL = 512  # Blocks of large updates, which take about as long as starting workers.


class ParallelCipher:
    """Workers are children of this process, and get the key through a pipe."""

    def __init__(self, key: bytes) -> None:
        self._key, self._own, self._blocks = key, Cipher(key), 0

    def encrypt(self, blocks: Iterable[Floats], count: int, scale: float) -> Iterator[bytes]:
        if (workers := self._workers(count)) == 1:
            return self._own.encrypt(blocks, scale)
        blocks = iter(blocks)
        runs = iter(lambda: list(islice(blocks, _RUN)), [])
        return chain.from_iterable(
            parallel.mapped(partial(_encrypt, self._key, scale), runs, workers)
        )

    def decrypt(self, parts: Sequence[memoryview]) -> Iterator[Floats]:
        if (workers := self._workers(len(parts))) == 1:
            return self._own.decrypt(parts)
        runs = (list(map(bytes, parts[at : at + _RUN])) for at in range(0, len(parts), _RUN))
        return chain.from_iterable(parallel.mapped(partial(_decrypt, self._key), runs, workers))

    def _workers(self, blocks: int) -> int:
        if blocks < _LARGE:
            return 1
        self._blocks += blocks
        return parallel.count() if self._blocks >= _WORTH_A_POOL else 1


# SEAL's tables for a key take time and memory, so the sites of one process share them.
of = lru_cache(4)(ParallelCipher)
_cipher = lru_cache(1)(Cipher)


def _encrypt(key: bytes, scale: float, blocks: list[Floats]) -> list[bytes]:
    return list(_cipher(key).encrypt(blocks, scale))


def _decrypt(key: bytes, parts: list[bytes]) -> Floats:
    return np.stack(list(_cipher(key).decrypt(map(memoryview, parts))))
