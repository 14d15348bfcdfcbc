"""Updates as users hold them (NumPy arrays or torch tensors), without importing torch."""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sealfed.base.errors import UpdateError

if TYPE_CHECKING:
    import torch

Tensors = dict[str, "torch.Tensor"]
Update = Mapping[str, Any]
Floats = NDArray[np.float64]

LARGEST_VALUE = float(np.finfo(np.float32).max)
LIGHTEST, HEAVIEST = 1e-15, 1e15


@dataclass(frozen=True)
class Spec:
    """An array's shape and type, so that a mean is returned in the form of its inputs."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    torch: bool

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def integral(self) -> bool:
        return "float" not in self.dtype

    def empty(self) -> NDArray[Any]:
        """Flat storage for `rounded` values. NumPy has no bfloat16, but float32 holds them all."""
        return np.empty(self.size, "float32" if self.dtype == "bfloat16" else self.dtype)

    def rounded(self, values: Floats) -> Floats:
        """Round now wherever a cast would truncate, or round twice by way of float32."""
        if self.integral:
            return np.rint(values)
        if self.dtype == "bfloat16":
            last_bit = np.maximum(np.frexp(values)[1], -125) - 8
            return np.asarray(np.ldexp(np.rint(np.ldexp(values, -last_bit)), last_bit))
        return values

    def finish(self, storage: NDArray[Any]) -> Any:
        array = storage.reshape(self.shape)
        if not self.torch:
            return array
        import torch

        return torch.from_numpy(array).to(getattr(torch, self.dtype))

    def restore(self, values: NDArray[Any]) -> Any:
        storage = self.empty()
        storage[:] = self.rounded(values.reshape(-1))
        return self.finish(storage)


def describe(update: Update) -> tuple[Spec, ...]:
    if not isinstance(update, Mapping) or not all(isinstance(name, str) for name in update):
        raise UpdateError("An update must be a dict from names to tensors or arrays.")
    return tuple(_describe(name, value) for name, value in update.items())


def _describe(name: str, value: Any) -> Spec:
    tensor = _is_tensor(value)
    array = value if tensor else np.asarray(value)
    dtype = str(array.dtype).removeprefix("torch.") if tensor else array.dtype.name
    floats = ("float16", "float32", "float64", "bfloat16" if tensor else None)
    if dtype not in floats and not dtype.startswith(("int", "uint", "bool")):
        raise UpdateError(f'"{name}" holds {dtype}. Only real numbers can be averaged.')
    return Spec(name, tuple(array.shape), dtype, tensor)


def signature(specs: Iterable[Spec]) -> dict[str, str]:
    """What updates must have in common to be added. Order and framework do not matter."""
    return dict(sorted((spec.name, str(spec)) for spec in specs))


def require_alike(update: Update, specs: Iterable[Spec]) -> None:
    found, expected = signature(describe(update)), signature(specs)
    for name in sorted(found | expected):
        if found.get(name) != expected.get(name):
            raise UpdateError(
                f'"{name}" is {found.get(name, "missing")} in this update, but '
                f"{expected.get(name, 'missing')} in the layout. "
                "Every site must share the same tensors."
            )


def to_numpy(value: Any) -> NDArray[Any]:
    if not _is_tensor(value):
        return np.asarray(value)
    tensor = value.float() if str(value.dtype) == "torch.bfloat16" else value
    return np.asarray(tensor.numpy(force=True))


def peak(name: str, values: NDArray[Any]) -> float:
    """The largest magnitude among values that are fit to be averaged."""
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    if not math.isfinite(largest):
        raise UpdateError(f'"{name}" holds NaN or infinity. Check the data and the learning rate.')
    if largest > LARGEST_VALUE:
        raise UpdateError(f'"{name}" holds {largest:.3g}, and the limit is {LARGEST_VALUE:.3g}.')
    return largest


def checked_weight(weight: float) -> float:
    if not (weight == 0 or LIGHTEST <= weight <= HEAVIEST):
        raise UpdateError(f"A weight must be 0, or from {LIGHTEST} to {HEAVIEST:g}, not {weight}.")
    return float(weight)


def require_weight(total: float) -> None:
    if total == 0:
        raise UpdateError("Every site in the sum has weight 0, so there is no mean.")


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
