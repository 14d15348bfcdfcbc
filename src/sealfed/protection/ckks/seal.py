"""SEAL itself: blocks of 8,192 real numbers in, serialised ciphertexts out, and back.

A block's numbers are the real and imaginary parts of its 4,096 slots.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
import tenseal
from tenseal import sealapi

from sealfed.base.arrays import Floats
from sealfed.base.errors import ConfigError, MessageError
from sealfed.protection.ckks import compact, scratch, seal_format, tenseal_format

# SEAL refuses what another minor version saved, so the parties compare this before they start.
VERSION = f"TenSEAL {tenseal.__version__}"
DEGREE = seal_format.DEGREE

_CIPHERTEXT_FILE = 2**18  # Bytes, with room to spare.


def require_room() -> None:
    """SEAL passes each ciphertext through a file, and says only "I/O error" if that is refused."""
    if sys.platform == "win32":
        return
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if 0 <= limit < _CIPHERTEXT_FILE:
        raise ConfigError(
            f"This process may write files of only {limit:,} bytes, and encryption needs "
            f"temporary files of {_CIPHERTEXT_FILE:,}. Raise the limit with ulimit -f."
        )


def generate_key() -> bytes:
    """A new secret key, from the operating system's random source."""
    context = tenseal.context(
        tenseal.SCHEME_TYPE.CKKS,
        DEGREE,
        coeff_mod_bit_sizes=[prime.bit_length() for prime in compact.KEY_PRIMES],
        encryption_type=tenseal.ENCRYPTION_TYPE.SYMMETRIC,
        n_threads=1,
    )
    return bytes(
        context.serialize(
            save_secret_key=True,
            save_public_key=False,
            save_galois_keys=False,
            save_relin_keys=False,
        )
    )


class Cipher:
    """Encrypts and decrypts blocks under one secret key.

    Raises:
        MessageError: The key is not one that `generate_key` could have made.
    """

    def __init__(self, key: bytes) -> None:
        checked = tenseal_format.checked_symmetric_key(key, compact.KEY_PRIMES)
        secret = tenseal.context_from(checked, n_threads=1).secret_key().data
        context = _context(primes=2)
        self._encoder = sealapi.CKKSEncoder(context)
        self._encryptor = sealapi.Encryptor(context, secret)
        self._decryptor = sealapi.Decryptor(context, secret)

    def encrypt(self, blocks: Iterable[Floats], scale: float) -> Iterator[bytes]:
        """Half of each ciphertext is saved as the seed that it grew from."""
        plain = sealapi.Plaintext()
        with _scratch() as file:
            for block in blocks:
                self._encoder.encode(block.view(np.complex128).tolist(), scale, plain)
                yield file.save(self._encryptor.encrypt_symmetric(plain))

    def decrypt(self, parts: Iterable[memoryview]) -> Iterator[Floats]:
        plain, ciphertext = sealapi.Plaintext(), sealapi.Ciphertext()
        with _scratch() as file:
            for part in parts:
                self._decryptor.decrypt(file.load(part, ciphertext), plain)
                slots = self._encoder.decode_complex(plain)
                yield np.fromiter(slots, np.complex128, len(slots)).view(np.float64)


class Blocks:
    """A running sum of ciphertexts. It has no key."""

    def __init__(self) -> None:
        self._evaluator = sealapi.Evaluator(_context(primes=1))
        self._sums: list[Any] = []
        self._seeds: list[list[bytes]] | None = []  # Of each upload, while the total can use them.

    def add(self, parts: Sequence[memoryview]) -> None:
        """Add all of the parts, or raise MessageError and add none."""
        self._add_all(parts)
        self._keep_seeds(parts)

    def save(self) -> Iterator[bytes]:
        """The parts of the total."""
        with _scratch() as file:
            for index, total in enumerate(self._sums):
                part = file.save(total)
                if self._seeds:
                    part = compact.with_seeds(part, (upload[index] for upload in self._seeds))
                yield part

    def _keep_seeds(self, parts: Sequence[memoryview]) -> None:
        if self._seeds is None:
            return
        small = (len(self._seeds) + 1) * len(parts) <= compact.MOST_SEEDS
        if small and all(map(compact.is_fresh, parts)):
            self._seeds.append([compact.seeds(part)[0] for part in parts])
        else:
            self._seeds = None

    def _add_all(self, parts: Sequence[memoryview]) -> None:
        with _scratch() as file:
            if not self._sums:
                self._sums = [file.load(part, sealapi.Ciphertext()) for part in parts]
                return
            if len(parts) != len(self._sums):
                raise MessageError(
                    f"The upload has {len(parts)} ciphertexts, and the others {len(self._sums)}."
                )
            spare = sealapi.Ciphertext()
            for index, part in enumerate(parts):
                try:
                    spare = self._add(index, file.load(part, spare))
                except MessageError as error:
                    for total, added in zip(self._sums, parts[:index], strict=False):
                        self._evaluator.sub_inplace(total, file.load(added, spare))
                    raise MessageError(f"Ciphertext {index + 1} does not add. {error}") from error

    def _add(self, index: int, term: Any) -> Any:
        """SEAL can fail after it has added, so the term takes the sum. Gives back the old sum."""
        total = self._sums[index]
        _add_to(term, total, self._evaluator)
        self._sums[index] = term
        return total


def added(groups: Iterable[Sequence[memoryview]]) -> Iterator[bytes]:
    """The sum of each group of ciphertexts, written out whole."""
    evaluator = sealapi.Evaluator(_context(primes=1))
    total, term = sealapi.Ciphertext(), sealapi.Ciphertext()
    with _scratch() as file:
        for first, *others in groups:
            file.load(first, total)
            for part in others:
                _add_to(total, file.load(part, term), evaluator)
            yield file.save(total)


def _add_to(total: Any, term: Any, evaluator: Any) -> None:
    if term.scale != total.scale:
        raise MessageError("It has another scale than the others.")
    try:
        evaluator.add_inplace(total, term)
    except RuntimeError as error:
        raise MessageError(f"SEAL refuses it: {error}.") from error


@cache
def _context(primes: int) -> Any:
    """With one prime, which is all that leaves a site, SEAL vouches for its 256-bit level."""
    parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(DEGREE)
    parameters.set_coeff_modulus(list(map(sealapi.Modulus, compact.KEY_PRIMES[:primes])))
    level = sealapi.SEC_LEVEL_TYPE.TC256 if primes == 1 else sealapi.SEC_LEVEL_TYPE.TC128
    return sealapi.SEALContext(parameters, True, level)


def _scratch() -> AbstractContextManager[scratch.Scratch]:
    return scratch.opened(_context(primes=1))
