"""`none`: the baseline. The server reads every change, weight and score."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from sealfed.base import arrays, wire
from sealfed.base.arrays import Update
from sealfed.base.errors import MessageError
from sealfed.protection import sums
from sealfed.protection.description import Adders, Exchange, Protection, RoundContext, SiteSide
from sealfed.protection.pricing import Job, Quote
from sealfed.protection.requests import MeanRequest, SumRequest
from sealfed.protection.secret import SiteKeys

SCHEME = "none"


class Plaintext(Protection):
    leaks = "every update, example count and score"
    encrypts, security_bits = False, 0

    def site_side(self, keys: SiteKeys) -> SiteSide:
        return PlainSide()

    def server_side(self, key_id: str) -> Adders:
        return {SCHEME: PlainSum}

    def quotes(self, job: Job) -> Iterator[Quote]:
        """Bytes are handled at about a gigabyte a second."""
        yield Quote(
            {}, lambda sums, _: sums.plaintext + Counter(nanoseconds=sums.plaintext.total())
        )


class PlainSide:
    def mean(self, request: MeanRequest, context: RoundContext) -> Exchange[dict[str, Any]]:
        changes = request.changes()
        total = yield _upload(changes, request.weight, context.reply_id)
        mean = read(sums.open_total(total, key=""))
        specs = arrays.describe(changes)
        return request.from_changes({spec.name: spec.restore(mean[spec.name]) for spec in specs})

    def total(self, request: SumRequest, context: RoundContext) -> Exchange[list[float]]:
        upload = _upload({"numbers": np.array(request.numbers, np.float64)}, 1.0, context.reply_id)
        total = sums.open_total((yield upload), key="")
        return [float(mean * total.field("sites", int)) for mean in read(total)["numbers"]]


class PlainSum(sums.Sum):
    """Adds in float64, and its total is already the weighted mean."""

    def __init__(self, reply_id: str | None) -> None:
        super().__init__(SCHEME, "", reply_id)
        self._sums: dict[str, arrays.Floats] = {}
        self._forms: dict[str, tuple[Any, ...]] = {}
        self._weight = 0.0

    def _fold(self, upload: wire.Message) -> None:
        weight, values = upload.field("weight", float), read(upload)
        if weight < 0:
            raise MessageError("The upload's weight is negative.")
        if any(array.dtype not in (np.float32, np.float64) for array in values.values()):
            raise MessageError("The upload holds a tensor that is not float32 or float64.")
        forms = {name: (array.dtype, array.shape) for name, array in values.items()}
        if not self.sites:
            self._forms = forms
            self._sums = {name: np.zeros(array.shape) for name, array in values.items()}
        if forms != self._forms:
            raise MessageError("The upload has other tensors than the others.")
        for name, array in values.items():
            self._sums[name] += np.multiply(array, weight, dtype=np.float64)
        self._weight += weight

    def _parts(self) -> Iterable[bytes]:
        arrays.require_weight(self._weight)
        mean = {
            name: np.asarray(total / self._weight, self._forms[name][0])
            for name, total in self._sums.items()
        }
        return [safetensors.numpy.save(mean)]


def _upload(update: Update, weight: float, reply_id: str) -> bytes:
    values = {}
    for spec in arrays.describe(update):
        # Other types travel as float64, so that their mean is rounded once, at the site.
        dtype = np.float32 if spec.dtype == "float32" else np.float64
        values[spec.name] = np.asarray(arrays.to_numpy(update[spec.name]), dtype, order="C")
        arrays.peak(spec.name, values[spec.name])
    return sums.pack_upload(SCHEME, "", reply_id, [safetensors.numpy.save(values)], weight=weight)


def read(message: wire.Message) -> dict[str, NDArray[Any]]:
    try:
        [part] = message.parts
        return dict(safetensors.numpy.load(bytes(part)))
    except (SafetensorError, KeyError, ValueError) as error:  # KeyError: a type that NumPy lacks.
        raise MessageError(f"The {message.kind} is malformed.") from error


PROTECTION = Plaintext
