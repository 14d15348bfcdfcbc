"""The trusted leader's job: make the keys, and give each party its side of the protection."""

from sealfed.config.protections import ProtectionConfig
from sealfed.protection.ckks import classic_key
from sealfed.protection.ckks.classic import Classic
from sealfed.protection.ckks.key import SecretKey
from sealfed.protection.ckks.packed import Tuned
from sealfed.protection.plaintext import Plain
from sealfed.protection.requests import Protection


def new_classic_key(config: ProtectionConfig) -> classic_key.ClassicKey:
    return classic_key.ClassicKey.generate(classic_key.Parameters(config.outer, config.inner))


def for_sites(
    config: ProtectionConfig, key: SecretKey, pair: classic_key.ClassicKey | None
) -> Protection:
    if config.name == "ckks-classic":
        assert pair is not None
        return Classic(pair, key, may_wrap=config.as_published)
    return Tuned(key) if config.name == "ckks" else Plain()
