"""SEAL itself: blocks of 8,192 real numbers in, serialised ciphertexts out, and back.

A block's numbers are the real and imaginary parts of its 4,096 slots.
"""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
import tenseal
from tenseal import sealapi

from sealfed.base.arrays import Floats
from sealfed.base.errors import ConfigError, MessageError

# SEAL refuses what another minor version saved, so the parties compare this before they start.
VERSION = f"TenSEAL {tenseal.__version__}"
DEGREE = 8192

# Ciphertexts use the first prime alone. The second is there because only a TenSEAL context can
# turn a key into bytes without a file, and it insists on two.
_PRIME_BITS = [60, 60]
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
    context = tenseal.context(
        tenseal.SCHEME_TYPE.CKKS,
        DEGREE,
        coeff_mod_bit_sizes=_PRIME_BITS,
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
    """Encrypts and decrypts blocks under one secret key."""

    def __init__(self, key: bytes) -> None:
        secret = tenseal.context_from(key, n_threads=1).secret_key().data
        context = _context(primes=2)
        self._encoder = sealapi.CKKSEncoder(context)
        self._encryptor = sealapi.Encryptor(context, secret)
        self._decryptor = sealapi.Decryptor(context, secret)

    def encrypt(self, blocks: Iterable[Floats], scale: float) -> Iterator[bytes]:
        """Half of each ciphertext is saved as the seed that it grew from."""
        plain = sealapi.Plaintext()
        with _scratch() as scratch:
            for block in blocks:
                self._encoder.encode(block.view(np.complex128).tolist(), scale, plain)
                yield scratch.save(self._encryptor.encrypt_symmetric(plain))

    def decrypt(self, parts: Iterable[memoryview]) -> Iterator[Floats]:
        plain, ciphertext = sealapi.Plaintext(), sealapi.Ciphertext()
        with _scratch() as scratch:
            for part in parts:
                self._decryptor.decrypt(scratch.load(part, ciphertext), plain)
                slots = self._encoder.decode_complex(plain)
                yield np.fromiter(slots, np.complex128, len(slots)).view(np.float64)


class Blocks:
    """A running sum of ciphertexts. It has no key."""

    def __init__(self) -> None:
        self._evaluator = sealapi.Evaluator(_context(primes=1))
        self._sums: list[Any] = []

    def add(self, parts: Sequence[memoryview]) -> None:
        """Add all of the parts or none of them."""
        with _scratch() as scratch:
            if not self._sums:
                self._sums = [scratch.load(part, sealapi.Ciphertext()) for part in parts]
                return
            if len(parts) != len(self._sums):
                raise MessageError(
                    f"The upload has {len(parts)} ciphertexts, and the others {len(self._sums)}."
                )
            term = sealapi.Ciphertext()
            for index, (total, part) in enumerate(zip(self._sums, parts, strict=True)):
                try:
                    self._evaluator.add_inplace(total, scratch.load(part, term))
                except ValueError as error:
                    for spoilt, added in zip(self._sums, parts[:index], strict=False):
                        self._evaluator.sub_inplace(spoilt, scratch.load(added, term))
                    raise MessageError(f"Ciphertext {index + 1} does not add: {error}") from error

    def save(self) -> Iterator[bytes]:
        with _scratch() as scratch:
            yield from map(scratch.save, self._sums)


@cache
def _context(primes: int) -> Any:
    """With one prime, which is all that leaves a site, SEAL vouches for its 256-bit level."""
    parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(DEGREE)
    parameters.set_coeff_modulus(sealapi.CoeffModulus.Create(DEGREE, _PRIME_BITS)[:primes])
    level = sealapi.SEC_LEVEL_TYPE.TC256 if primes == 1 else sealapi.SEC_LEVEL_TYPE.TC128
    return sealapi.SEALContext(parameters, True, level)


class _Scratch:
    """The binding saves and loads by path only. Nothing but ciphertexts may pass through here."""

    def __init__(self, file: FileIO, path: str) -> None:
        self._file, self._path = file, path

    def save(self, ciphertext: Any) -> bytes:
        ciphertext.save(self._path)
        self._file.seek(0)
        return self._file.readall()

    def load(self, part: memoryview, ciphertext: Any) -> Any:
        self._file.seek(0)
        self._file.truncate(self._file.write(part))
        try:
            ciphertext.load(_context(primes=1), self._path)
        except (RuntimeError, ValueError) as error:
            raise MessageError(f"SEAL cannot read a ciphertext: {error}.") from error
        return ciphertext


@contextmanager
def _scratch() -> Iterator[_Scratch]:
    """A new file for each use, since threads or forks that shared one would swap ciphertexts."""
    with ExitStack() as stack:
        if hasattr(os, "memfd_create"):
            file = FileIO(os.memfd_create("sealfed"), "r+")
            path = f"/proc/self/fd/{file.fileno()}"
        else:
            path = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "ciphertext"))
            file = FileIO(path, "w+")
        yield _Scratch(stack.enter_context(file), path)
