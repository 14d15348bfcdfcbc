"""A site's keys for one run. They live in memory only, and no kit or organiser has them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from sealfed.base import wire
from sealfed.base.errors import MessageError
from sealfed.protection.secret import SiteKeys
from sealfed.protocol.identity import DecryptionKey, Identity, Roster, seal_to

SIGNATURE_BYTES = 64

_AGREEMENT, _ENCRYPTION, _BUNDLE = "agreement key", "encryption key", "bundle"


class Keyring:
    """Ephemeral keys, which the site's identity signs for this run and roster alone."""

    def __init__(self, identity: Identity, roster: Roster, run: str) -> None:
        self.run, self._identity, self._roster = run, identity, roster
        self.agreement_key, self._decryption_key = X25519PrivateKey.generate(), DecryptionKey()
        public = self.agreement_key.public_key().public_bytes_raw()
        self.signed_agreement_key = self._signed(_AGREEMENT, public)
        self._pair_secrets: dict[bytes, bytes] = {}

    def __getstate__(self) -> dict[str, Any]:
        """For a simulated site that moves to a worker process."""
        return vars(self) | {"agreement_key": self.agreement_key.private_bytes_raw()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.agreement_key = X25519PrivateKey.from_private_bytes(state["agreement_key"])

    def signed_encryption_key(self) -> bytes:
        return self._signed(_ENCRYPTION, self._decryption_key.public)

    def pair_key(self, peer: str, signed_key: bytes, keys: SiteKeys) -> bytes:
        """The key that only this site and `peer` have."""
        known_as = hashlib.sha256(signed_key + peer.encode()).digest()
        if known_as not in self._pair_secrets:
            public = self._verified(peer, _AGREEMENT, signed_key)
            self._pair_secrets[known_as] = agree(self.agreement_key, public)
        return pair_key(self._pair_secrets[known_as], keys)

    def bundle(self, keys: SiteKeys, signed_keys: Mapping[str, bytes]) -> bytes:
        """The sites' keys, for the owners of these ephemeral keys."""
        verified = {n: self._verified(n, _ENCRYPTION, key) for n, key in signed_keys.items()}
        return self._bundle(keys, verified)

    def bundle_for_cards(self, keys: SiteKeys, names: Sequence[str]) -> bytes:
        """For sites that are away, under the long-term keys on the roster."""
        public = {name: self._roster.require(name).encryption_key for name in names}
        return self._bundle(keys, public)

    def open_bundle(self, data: bytes, *, to_cards: bool = False) -> SiteKeys:
        message, name = wire.unpack(data, "bundle"), self._identity.name
        sender, names = message.field("from", str), message.field("to", list)
        if name not in names or len(message.parts) != 4 + len(names):
            raise MessageError("The keys that the server passed on are not for this site.")
        signature, *parts = message.parts
        statement = self._statement(sender, _BUNDLE, _digest(names, parts))
        self._roster.verify(sender, statement, bytes(signature))
        key = self._identity.decryption_key if to_cards else self._decryption_key
        secret = key.open(bytes(parts[3 + names.index(name)]), self._statement(name, _BUNDLE, b""))
        return SiteKeys(secret, _unpacked(SiteKeys(secret).decrypt(_BUNDLE, parts[:3])))

    def _bundle(self, keys: SiteKeys, public: Mapping[str, bytes]) -> bytes:
        parts = keys.encrypt(
            _BUNDLE, wire.pack("keys", {"names": [*keys.keys]}, keys.keys.values())
        )
        parts += [
            seal_to(key, keys.secret, self._statement(name, _BUNDLE, b""))
            for name, key in public.items()
        ]
        # Unsigned, a bundle could hold a secret of the server's own making.
        sender = self._identity.name
        signature = self._identity.sign(self._statement(sender, _BUNDLE, _digest([*public], parts)))
        return wire.pack("bundle", {"from": sender, "to": [*public]}, [signature, *parts])

    def _signed(self, purpose: str, key: bytes) -> bytes:
        return key + self._identity.sign(self._statement(self._identity.name, purpose, key))

    def _verified(self, name: str, purpose: str, signed: bytes) -> bytes:
        key, signature = signed[:-SIGNATURE_BYTES], signed[-SIGNATURE_BYTES:]
        self._roster.verify(name, self._statement(name, purpose, key), signature)
        return key

    def _statement(self, name: str, purpose: str, content: bytes) -> bytes:
        scope = ["sealfed", purpose, self.run, self._roster.digest, name]
        return json.dumps(scope).encode() + content


def agree(own: X25519PrivateKey, public: bytes) -> bytes:
    try:
        return own.exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError:
        raise MessageError("A site's key-agreement key is malformed.") from None


def pair_key(pair_secret: bytes, keys: SiteKeys) -> bytes:
    """With the common secret in it, breaking X25519 is not enough for the server alone."""
    return HKDF(SHA256(), 32, keys.secret, b"sealfed/pair").derive(pair_secret)


def _digest(names: Sequence[str], parts: Sequence[bytes | memoryview]) -> bytes:
    digest = hashlib.sha256(json.dumps([names, [len(part) for part in parts]]).encode())
    for part in parts:
        digest.update(part)
    return digest.digest()


@lru_cache(2)  # Simulated sites would each keep a copy of the same keys.
def _unpacked(data: bytes) -> Mapping[str, bytes]:
    message = wire.unpack(data, "keys")
    return dict(zip(message.field("names", list), map(bytes, message.parts), strict=False))
