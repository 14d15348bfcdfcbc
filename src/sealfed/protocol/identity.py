"""The sites' long-term keys, and the roster against which a site checks its peers."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey, MLKEM768PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from sealfed.base.errors import MessageError

_HPKE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_X25519_BYTES = 32


@dataclass(frozen=True, repr=False)
class DecryptionKey:
    """A hybrid HPKE key. What is sealed to it stays secret while either of its halves holds."""

    mlkem: MLKEM768PrivateKey = field(default_factory=MLKEM768PrivateKey.generate)
    x25519: X25519PrivateKey = field(default_factory=X25519PrivateKey.generate)

    @property
    def public(self) -> bytes:
        halves = self.mlkem.public_key(), self.x25519.public_key()
        return b"".join(half.public_bytes_raw() for half in halves)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a simulated site that moves to a worker process."""
        return _decryption_key, (self.mlkem.private_bytes_raw(), self.x25519.private_bytes_raw())

    def open(self, sealed: bytes, context: bytes) -> bytes:
        key = hpke.MLKEM768X25519PrivateKey(self.mlkem, self.x25519)
        try:
            return _HPKE.decrypt(sealed, key, info=context)
        except (InvalidTag, ValueError):
            raise MessageError("A secret was altered, or sealed to another key.") from None


def _decryption_key(mlkem: bytes, x25519: bytes) -> DecryptionKey:
    return DecryptionKey(
        MLKEM768PrivateKey.from_seed_bytes(mlkem), X25519PrivateKey.from_private_bytes(x25519)
    )


def seal_to(public: bytes, secret: bytes, context: bytes) -> bytes:
    """Encrypt to the `public` part of a `DecryptionKey`."""
    try:
        key = hpke.MLKEM768X25519PublicKey(
            MLKEM768PublicKey.from_public_bytes(public[:-_X25519_BYTES]),
            X25519PublicKey.from_public_bytes(public[-_X25519_BYTES:]),
        )
        return _HPKE.encrypt(secret, key, info=context)
    except ValueError:
        raise MessageError("A site's encryption key is malformed.") from None


@dataclass(frozen=True)
class PublicIdentity:
    verification_key: bytes
    encryption_key: bytes


@dataclass(frozen=True, repr=False)
class Identity:
    """A site's private keys. They sign its ephemeral keys, and never encrypt an update."""

    name: str
    signing_key: Ed25519PrivateKey = field(default_factory=Ed25519PrivateKey.generate)
    decryption_key: DecryptionKey = field(default_factory=DecryptionKey)

    @property
    def public(self) -> PublicIdentity:
        verification_key = self.signing_key.public_key().public_bytes_raw()
        return PublicIdentity(verification_key, self.decryption_key.public)

    def sign(self, statement: bytes) -> bytes:
        return self.signing_key.sign(statement)

    def __reduce__(self) -> tuple[Any, ...]:
        return _identity, (self.name, self.signing_key.private_bytes_raw(), self.decryption_key)


def _identity(name: str, signing_key: bytes, decryption_key: DecryptionKey) -> Identity:
    return Identity(name, Ed25519PrivateKey.from_private_bytes(signing_key), decryption_key)


@dataclass(frozen=True)
class Roster:
    """Every site's public identity. It comes from a site's own kit, and never from the server."""

    sites: Mapping[str, PublicIdentity]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(sorted(self.sites))

    @cached_property
    def digest(self) -> str:
        keys = {
            name: [site.verification_key.hex(), site.encryption_key.hex()]
            for name, site in self.sites.items()
        }
        return hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()

    def require(self, name: str) -> PublicIdentity:
        if name not in self.sites:
            raise MessageError(f"The server names a site {name!r}, which is not on the roster.")
        return self.sites[name]

    def verify(self, name: str, statement: bytes, signature: bytes) -> None:
        """Raise MessageError unless the site of this name signed the statement."""
        if not _is_signed(self.require(name).verification_key, statement, signature):
            raise MessageError(f"A key that the server passed on was not signed by {name!r}.")


@lru_cache(256)  # In a simulation, all of a site's neighbours check the same signature.
def _is_signed(key: bytes, statement: bytes, signature: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(key).verify(signature, statement)
    except (InvalidSignature, ValueError):
        return False
    return True
