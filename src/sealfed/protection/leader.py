"""The trusted leader's job: make the keys, and give each party its side of the protection."""

from functools import partial

from sealfed.ckks import adder, classic
from sealfed.ckks.key import SecretKey
from sealfed.config import ProtectionConfig
from sealfed.protection import plain
from sealfed.protection.base import Adders, Protection
from sealfed.protection.classic import Classic
from sealfed.protection.tuned import Tuned


def provide(config: ProtectionConfig, key: SecretKey) -> tuple[Protection, Adders]:
    """The sites' side, and the server's, which holds nothing that can decrypt."""
    tuned: Adders = {adder.SCHEME: partial(adder.CkksSum, key.id)}
    clear: Adders = {plain.SCHEME: plain.PlainSum}
    if config.name == "ckks":
        return Tuned(key), tuned
    if config.name == "none":
        return plain.Plain(), clear
    pair = classic.ClassicKey.generate(classic.Parameters(config.outer, config.inner))
    weighing = partial(classic.ClassicSum, pair.public(), keep_gain=config.as_published)
    adders: Adders = {**tuned, **clear, classic.SCHEME: weighing}
    return Classic(pair, key, may_wrap=config.as_published), adders
