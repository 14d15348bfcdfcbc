"""The trusted leader's job: make the keys, and give each party its side of the protection."""

from sealfed.ckks import classic
from sealfed.ckks.key import SecretKey
from sealfed.config import ProtectionConfig
from sealfed.protection.base import Protection
from sealfed.protection.classic import Classic
from sealfed.protection.plain import Plain
from sealfed.protection.tuned import Tuned


def classic_key(config: ProtectionConfig) -> classic.ClassicKey:
    return classic.ClassicKey.generate(classic.Parameters(config.outer, config.inner))


def for_sites(
    config: ProtectionConfig, key: SecretKey, pair: classic.ClassicKey | None
) -> Protection:
    if config.name == "ckks-classic":
        assert pair is not None
        return Classic(pair, key, may_wrap=config.as_published)
    return Tuned(key) if config.name == "ckks" else Plain()
