"""`ckks`: agree on ranges, sum the changes, and go again if the mean is not precise enough."""

from collections.abc import Sequence
from typing import Any

import xxhash

from sealfed.ckks.key import SecretKey
from sealfed.ckks.layout import MOST_DIGITS
from sealfed.errors import PrecisionError
from sealfed.protection.base import Exchange, Line, Share


class Tuned:
    def __init__(self, key: SecretKey) -> None:
        self._key = key

    def mean(self, share: Share, line: Line) -> Exchange[dict[str, Any]]:
        key, clock = self._key, line.clock
        changes, weight = share.changes(), share.weight
        name = xxhash.xxh3_64_hexdigest("\n".join(sorted(changes)).encode())
        digits = line.digits.get(name, MOST_DIGITS)
        # Each retry has fewer sites or fewer digits, and one digit always suffices.
        while True:
            ranges = yield clock("encrypt", key.encrypt_ranges, changes, weight, topic=line.topic)
            layout = clock(
                "decrypt", key.decrypt_ranges, ranges, changes, digits=digits, precise=share.precise
            )
            total = yield clock("encrypt", key.encrypt, changes, layout, weight)
            try:
                decoded = clock("decrypt", key.decrypt_with_error, total, layout)
            except PrecisionError as error:
                digits = error.digits
                continue
            line.digits[name] = layout.digits_for(decoded.error)
            return share.from_changes(decoded.mean)

    def tally(self, numbers: Sequence[float], line: Line) -> Exchange[list[float]]:
        total = yield line.clock("encrypt", self._key.encrypt_numbers, numbers, topic=line.topic)
        return line.clock("decrypt", self._key.decrypt_numbers, total, len(numbers))
