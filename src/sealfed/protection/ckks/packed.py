"""`ckks`: agree on ranges, sum the changes, and go again if the mean is not precise enough."""

from collections.abc import Sequence
from typing import Any

import xxhash

from sealfed.base.errors import PrecisionError
from sealfed.protection.ckks.key import SecretKey
from sealfed.protection.encoding.layout import MOST_DIGITS
from sealfed.protection.requests import Exchange, MeanRequest, RoundContext


class Tuned:
    def __init__(self, key: SecretKey) -> None:
        self._key = key

    def mean(self, share: MeanRequest, line: RoundContext) -> Exchange[dict[str, Any]]:
        key, timer = self._key, line.timer
        changes, weight = share.changes(), share.weight
        name = xxhash.xxh3_64_hexdigest("\n".join(sorted(changes)).encode())
        digits = line.digits.get(name, MOST_DIGITS)
        # Each retry has fewer sites or fewer digits, and one digit always suffices.
        while True:
            ranges = yield timer("encrypt", key.encrypt_ranges, changes, weight, topic=line.topic)
            layout = timer(
                "decrypt", key.decrypt_ranges, ranges, changes, digits=digits, precise=share.precise
            )
            total = yield timer("encrypt", key.encrypt, changes, layout, weight)
            try:
                decoded = timer("decrypt", key.decrypt_with_error, total, layout)
            except PrecisionError as error:
                digits = error.digits
                continue
            line.digits[name] = layout.digits_for(decoded.error)
            return share.from_changes(decoded.mean)

    def tally(self, numbers: Sequence[float], line: RoundContext) -> Exchange[list[float]]:
        total = yield line.timer("encrypt", self._key.encrypt_numbers, numbers, topic=line.topic)
        return line.timer("decrypt", self._key.decrypt_numbers, total, len(numbers))
