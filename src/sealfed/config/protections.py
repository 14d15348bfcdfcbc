"""The [protection] table."""

from typing import Literal, Self

import pydantic
from pydantic import PositiveInt

from sealfed.config.section import Section


class ProtectionConfig(Section):
    name: Literal["ckks", "ckks-classic", "none"] = "ckks"
    outer: PositiveInt = 28
    inner: PositiveInt = 26
    as_published: bool = False

    @pydantic.model_validator(mode="after")
    def _valid_primes(self) -> Self:
        if self.name == "ckks-classic":
            from sealfed.protection.ckks.classic_key import Parameters

            Parameters(self.outer, self.inner)
        return self

    def check(self, *, sums_adapters: bool) -> None:
        if sums_adapters and self.name == "ckks-classic":
            raise ValueError(
                "ckks-classic has noise of a fixed size, which can swamp the small sums of "
                'an adapter. Use protection.name = "ckks".'
            )
