"""Proposals in a form that the server can compare and rank, but not read.

It learns which proposals are equal and the order of the scores, by design. From the gaps it can
also estimate their ratios, as with any order-preserving encryption.
"""

from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

Integers = NDArray[np.int64]

# Scores go on a grid of 128 steps to a doubling, from 2⁻⁶⁴ to 2⁶⁴.
_STEPS, _LOWEST, _HIGHEST = 128, -64, 64
_GRID = _STEPS * (_HIGHEST - _LOWEST) + 1


class OrderPreservingEncoder:
    """A permutation of the columns and an increasing table, both drawn from AES-CTR under `key`."""

    def __init__(self, key: bytes, width: int) -> None:
        stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        words = np.frombuffer(stream.update(bytes(8 * (width + 1 + _GRID))), "<u8")
        self._true = np.argsort(words[:width], kind="stable")
        self._alias = np.argsort(self._true)
        offset, gaps = words[width] >> 2, 1 + (words[width + 1 :] >> 32)
        self._table = (offset + gaps.cumsum()).astype(np.int64)

    def columns(self, true: NDArray[Any]) -> Integers:
        return np.asarray(self._alias[true], np.int64)

    def true_columns(self, aliases: NDArray[Any]) -> NDArray[np.intp]:
        return np.asarray(self._true[aliases])

    def scores(self, scores: NDArray[Any]) -> Integers:
        doublings = np.log2(np.clip(scores, 2.0**_LOWEST, 2.0**_HIGHEST)) - _LOWEST
        return np.asarray(self._table[np.rint(doublings * _STEPS).astype(np.intp)])
