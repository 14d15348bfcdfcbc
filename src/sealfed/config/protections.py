"""The list of protections, and the [protection] table."""

from importlib import import_module
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, PositiveInt

from sealfed.base.wording import suggestion
from sealfed.config.section import Section

if TYPE_CHECKING:
    from sealfed.protection.description import Protection

PROTECTIONS = {
    "ckks": "sealfed.protection.ckks.default",
    "secagg": "sealfed.protection.secagg",
    "ckks-classic": "sealfed.protection.ckks.classic",
    "none": "sealfed.protection.plaintext",
}
PLAINTEXT = "none"  # The baseline of every plan and sweep.


def described(name: str) -> "type[Protection]":
    return import_module(PROTECTIONS[name]).PROTECTION  # type: ignore[no-any-return]


def _known(name: str) -> str:
    if name not in PROTECTIONS:
        known = ", ".join(PROTECTIONS)
        raise ValueError(f'"{name}" is not one of {known}.{suggestion(name, PROTECTIONS)}')
    return name


ProtectionName = Annotated[str, AfterValidator(_known)]


class ProtectionConfig(Section):
    """How the sites' updates are hidden from the server."""

    name: ProtectionName = "ckks"
    """`ckks` is secure aggregation with homomorphic encryption, and `secagg` is secure aggregation
    with masks alone. `ckks-classic` is the weaker scheme of the pFedCKKS paper. `none` sends
    plaintext."""
    outer: PositiveInt = 28
    """For `ckks-classic`, the bits of the two outer primes: more than `inner`, and at most 60."""
    inner: PositiveInt = 26
    """For `ckks-classic`, the bits of the inner prime and of the scale."""
    as_published: bool = False
    """For `ckks-classic` in a simulation, behaves as stock TenSEAL does: it neither corrects the
    gain from rescaling nor refuses values that could wrap around."""

    @property
    def chosen(self) -> "Protection":
        return described(self.name)(self)

    def check(self, *, sums_adapters: bool) -> None:
        self.chosen.check(sums_adapters=sums_adapters)
