"""A step that the server takes on values it can read. It is for the selective methods alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from sealfed.base import wire
from sealfed.base.errors import MessageError
from sealfed.protection import plaintext, sums
from sealfed.protection.description import Exchange, RoundContext
from sealfed.protection.requests import ClearRequest

PREFIX = "clear/"

Arrays = Mapping[str, NDArray[Any]]
Step = Callable[[Sequence[Arrays], Sequence[float]], Arrays]
"""From each site's values and weight to what all of them are sent."""


def reveal(request: ClearRequest, context: RoundContext) -> Exchange[Arrays]:
    parts = [_saved(request.values)]
    scheme, weight = PREFIX + request.step, float(request.weight)
    total = yield sums.pack_upload(scheme, "", context.reply_id, parts, weight=weight)
    return plaintext.read(sums.open_total(total, key=""))


class ClearSum(sums.Sum):
    """Keeps every upload, since a step need not be a sum."""

    def __init__(self, name: str, step: Step, reply_id: str) -> None:
        super().__init__(PREFIX + name, "", reply_id)
        self._step = step
        self._values: list[Arrays] = []
        self._weights: list[float] = []

    def _fold(self, upload: wire.Message) -> None:
        weight, values = upload.field("weight", float), plaintext.read(upload)
        if self._values and values.keys() != self._values[0].keys():
            raise MessageError("The upload has other tensors than the others.")
        self._values.append(values)
        self._weights.append(weight)

    def _parts(self) -> Iterable[bytes]:
        return [_saved(self._step(self._values, self._weights))]


def _saved(values: Arrays) -> bytes:
    return safetensors.numpy.save({name: np.asarray(v, order="C") for name, v in values.items()})
