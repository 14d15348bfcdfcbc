"""A file's bytes, unpacked if it is compressed, and never more of them than a limit."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import IO, Any

import pyarrow as pa


def _only_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    """macOS adds hidden files to an archive."""
    files = [each for each in archive.infolist() if not each.is_dir()]
    files = [each for each in files if not PurePath(each.filename).name.startswith(".")]
    if len(files) != 1:
        raise ValueError(f"it holds {len(files)} files. Unpack it, and name the table or folder")
    return files[0]


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        return archive.open(_only_member(archive).filename)


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, compression="zstd"),
    ".zip": _open_zip,
}
# zipfile raises RuntimeError for a password, or for a method that it lacks.
_DAMAGE = (EOFError, RuntimeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def plain_name(path: Path) -> Path:
    """north.csv for north.csv.gz, and for north.csv itself."""
    return path.with_suffix("") if is_compressed(path) else path


def unpacked(path: Path, limit: int) -> tuple[str, bytes]:
    """The suffix that says what the content is, in lower case, and the content."""
    if (size := path.stat().st_size) > limit:
        raise ValueError(f"it has {size:,} bytes, and the limit is {limit:,}. Save it as Parquet")
    if not is_compressed(path):
        return path.suffix.lower(), path.read_bytes()
    name, opener = plain_name(path), _OPENERS[path.suffix.lower()]
    try:
        if opener is _open_zip:
            with zipfile.ZipFile(path) as archive:
                name = Path(_only_member(archive).filename)
        # A header can state any size, so the bytes are counted before any is kept.
        size = 0
        with opener(path) as file:
            while size <= limit and (block := file.read(2**20)):
                size += len(block)
        if size > limit:
            raise ValueError(f"it unpacks to more than {limit:,} bytes. Save it as Parquet")
        if name.suffix.lower() == ".tar":
            raise ValueError("it is a tar archive. Unpack it, and name the table or folder")
        with opener(path) as file:
            return name.suffix.lower(), file.read(size)
    except _DAMAGE as error:
        raise ValueError(f"it cannot be unpacked ({error})") from None
