"""Digests of the objects that a sweep is given, so that it repeats its runs when they change."""

import sys
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from sealfed.config import compatibility
from sealfed.data import hashing


def digest(value: Any) -> str:
    """Covers values, attributes, code and the globals that code uses, but no file that it reads."""
    content, waiting = xxhash.xxh3_64(), [value]
    seen: dict[int, Any] = {}  # It keeps each object alive, so that no id is used twice.
    while waiting:
        part = waiting.pop()
        if isinstance(part, bytes | str | int | float | PurePath | range | np.generic | None):
            content.update(repr(part).encode())
        elif isinstance(part, np.ndarray) and part.dtype.kind in "biufc":
            content.update(repr(part.shape).encode())
            content.update(np.ascontiguousarray(part).reshape(-1).data)
        elif id(part) not in seen:
            seen[id(part)] = part
            parts = list(_parts(part))
            waiting += [type(part).__name__, len(parts), *parts]
    return content.hexdigest()


def _parts(value: Any) -> Iterator[Any]:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense()
        yield (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()
        yield value.requires_grad
    elif isinstance(value, pd.DataFrame | Mapping):
        yield from value.items()
    elif isinstance(value, pd.Series):
        yield hashing.of_column(value)
    elif isinstance(value, np.ndarray | tuple | list):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(map(digest, value))
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, FunctionType | type):
        yield compatibility.of_code(code=value)
        yield from _used_by(value)
    elif hasattr(value, "to_pandas"):
        yield value.to_pandas()
    elif not isinstance(value, ModuleType):
        yield from (type(value), getattr(value, "__name__", None), getattr(value, "__dict__", None))


def _used_by(code: FunctionType | type) -> Iterator[Any]:
    """What the user's own function or class refers to. An installed package's is left out."""
    file = getattr(sys.modules.get(code.__module__), "__file__", None) or ""
    package = code.__module__.partition(".")[0]
    if "site-packages" in file or package in (*sys.stdlib_module_names, "sealfed", "torch"):
        return
    if isinstance(code, type):
        yield from code.__bases__
        yield from (part for part in vars(code).values() if isinstance(part, FunctionType))
    else:
        yield from (code.__globals__[n] for n in _names(code.__code__) if n in code.__globals__)
        yield from (cell.cell_contents for cell in code.__closure__ or () if cell != CellType())
        yield from (code.__defaults__, code.__kwdefaults__)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
