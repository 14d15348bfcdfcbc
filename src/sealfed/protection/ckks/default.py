"""`ckks`: packed integers under pairwise masks and CKKS, which the server only adds."""

from collections.abc import Iterator
from functools import partial

from sealfed.protection import masked_pricing
from sealfed.protection.ckks import adder, parallel_cipher, seal
from sealfed.protection.ckks.masked_channel import MaskedCkksChannel
from sealfed.protection.description import Adders, Protection, SiteSide
from sealfed.protection.masked import MaskedSide
from sealfed.protection.pricing import Job, Quote
from sealfed.protection.secret import SiteKeys


class Ckks(Protection):
    leaks = "no weight, example count or score"
    security_bits, library = 256, seal.VERSION
    has_masks = True

    def check_system(self) -> None:
        seal.require_room()

    def new_keys(self) -> dict[str, bytes]:
        return {adder.SCHEME: seal.generate_key()}

    def site_side(self, keys: SiteKeys) -> SiteSide:
        self.check_system()
        parallel_cipher.of(keys.keys[adder.SCHEME])  # Refuses a malformed key before any training.
        return MaskedSide(MaskedCkksChannel, keys)

    def server_side(self, key_id: str) -> Adders:
        return {adder.SCHEME: partial(adder.CkksSum, key_id)}

    def quotes(self, job: Job) -> Iterator[Quote]:
        yield masked_pricing.quote(self, MaskedCkksChannel, job)


PROTECTION = Ckks
