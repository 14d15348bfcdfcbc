"""The file through which ciphertexts pass, since SEAL's binding saves and loads by path only."""

import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from tenseal import sealapi

from sealfed.base.errors import MessageError
from sealfed.protection.ckks import compact


class Scratch:
    """Turns SEAL's ciphertexts into parts and back. No key or plaintext may pass through here."""

    def __init__(self, context: Any, file: FileIO, path: str) -> None:
        self._context, self._file, self._path = context, file, os.fsencode(path)
        self._evaluator = sealapi.Evaluator(context)

    def save(self, ciphertext: Any) -> bytes:
        ciphertext.save(self._path)
        self._file.seek(0)
        return compact.from_seal(self._file.readall())

    def load(self, part: memoryview, ciphertext: Any) -> Any:
        first, *others = compact.to_seal(part)
        self._load(first, ciphertext)
        for other in others:
            self._evaluator.add_inplace(ciphertext, self._load(other, sealapi.Ciphertext()))
        return ciphertext

    def _load(self, checked: bytes, ciphertext: Any) -> Any:
        self._file.seek(0)
        self._file.truncate(self._file.write(checked))
        ciphertext.load(self._context, self._path)
        if ciphertext.is_transparent():
            raise MessageError("A ciphertext is not encrypted: its second polynomial is zero.")
        return ciphertext


@contextmanager
def opened(context: Any) -> Iterator[Scratch]:
    """A new file for each use, since threads or forks that shared one would swap ciphertexts."""
    with ExitStack() as stack:
        if hasattr(os, "memfd_create"):
            file = FileIO(os.memfd_create("sealfed"), "r+")
            path = f"/proc/self/fd/{file.fileno()}"
        else:
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=_temporary_folder()))
            path = str(Path(folder, "ciphertext"))
            file = FileIO(path, "w+")
        yield Scratch(context, stack.enter_context(file), path)


def _temporary_folder() -> Path:
    """On Windows SEAL reads a path in the local code page, which may not spell the user's name."""
    folder = tempfile.gettempdir()
    if not folder.isascii() and platform.system() == "Windows":
        return Path(os.environ["SYSTEMROOT"], "Temp")
    return Path(folder)
