"""`ckks-classic`: the paper's protocol. Whole weights are encrypted, and example counts are not."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sealfed.base import arrays, wire
from sealfed.protection.ckks.classic_key import ClassicKey
from sealfed.protection.ckks.key import SecretKey
from sealfed.protection.ckks.packed import Tuned
from sealfed.protection.plaintext import Plain
from sealfed.protection.requests import Exchange, MeanRequest, RoundContext


class Classic:
    def __init__(self, key: ClassicKey, tally_key: SecretKey, *, may_wrap: bool = False) -> None:
        self._key, self._may_wrap = key, may_wrap
        self._tuned = Tuned(tally_key)

    def mean(self, share: MeanRequest, line: RoundContext) -> Exchange[dict[str, Any]]:
        specs = arrays.describe(share.values)
        order = sorted(specs, key=lambda spec: spec.name)
        flat = {spec.name: arrays.to_numpy(share.values[spec.name]).reshape(-1) for spec in order}
        for name, array in flat.items():
            arrays.peak(name, array)

        # The shares must add up to 1, so a site that drops out makes the others go again.
        while True:
            weight, sites = yield from Plain().tally([share.weight, 1], line)
            arrays.require_weight(weight)
            total = yield line.timer(
                "encrypt",
                self._key.encrypt,
                np.concatenate([np.empty(0), *flat.values()]),
                share.weight / weight,
                line.topic,
                may_wrap=self._may_wrap,
            )
            if wire.unpack(total).field("sites", int) == sites:
                break

        ends = np.cumsum([spec.size for spec in order])
        runs = np.split(line.timer("decrypt", self._key.decrypt, total), ends[:-1])
        mean = dict(zip(flat, runs, strict=False))
        return {spec.name: spec.restore(mean[spec.name]) for spec in specs}

    def tally(self, numbers: Sequence[float], line: RoundContext) -> Exchange[list[float]]:
        """The paper has no hidden scores, and its primes could not hold a sum of losses."""
        return self._tuned.tally(numbers, line)
