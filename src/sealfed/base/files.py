"""Writing files so that a crash or a full disk cannot spoil them."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from sealfed.base.errors import WriteError

_REMEDIES: dict[int | None, str] = {
    errno.ENOSPC: "Free some space, or write to another disk.",
    errno.EDQUOT: "Free some space, or have your disk quota raised.",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or use another disk.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
    errno.EACCES: "Check its permissions, or choose another path.",
    errno.EROFS: "Choose another path.",
}


def explain_os_error(error: OSError) -> str:
    """The place, the cause and the remedy, as far as the error knows them."""
    if not error.strerror:
        return str(error)
    place = f"{error.filename}: " if error.filename else ""
    return f"{place}{error.strerror.rstrip('.')}. {_REMEDIES.get(error.errno, '')}".rstrip()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Re-raise an OSError as a `WriteError` that names the path, the cause and the remedy."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        remedy = _REMEDIES.get(error.errno, "Check the path, and your right to write there.")
        failure = WriteError(f"Cannot write {path}: {cause}. {remedy}")
        failure.errno = error.errno
        raise failure from None


def write_atomically(path: Path, content: bytes, private: bool = False) -> None:
    """After a crash at any point, the file holds either its old content or the new.

    A `private` file is created readable by its owner only.
    """
    draft = path.with_name(f"{path.name}.part")
    opener = partial(os.open, mode=0o600 if private else 0o666)
    with writing(path):
        try:
            draft.unlink(missing_ok=True)
            with open(draft, "xb", opener=opener) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
