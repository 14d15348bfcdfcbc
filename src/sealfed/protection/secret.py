"""What all the sites of a run know, and the server does not."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from sealfed.base.errors import MessageError

_NONCE_BYTES = 12


@dataclass(frozen=True, repr=False)
class SiteKeys:
    """The sites' common secret, and the protection's own keys by name."""

    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32))
    keys: Mapping[str, bytes] = field(default_factory=dict)

    @cached_property
    def id(self) -> str:
        """Public, so that the server can tell which sites hold the same keys."""
        return self.derive("id")[:8].hex()

    def derive(self, purpose: str) -> bytes:
        """32 secret bytes for one purpose."""
        return HKDF(SHA256(), 32, None, f"sealfed/{purpose}".encode()).derive(self.secret)

    def encrypt(self, purpose: str, content: bytes) -> list[bytes]:
        """For the other sites, under AES-GCM: the nonce, the ciphertext and the tag."""
        nonce = secrets.token_bytes(_NONCE_BYTES)
        encryptor = Cipher(algorithms.AES(self.derive(purpose)), modes.GCM(nonce)).encryptor()
        return [nonce, encryptor.update(content) + encryptor.finalize(), encryptor.tag]

    def decrypt(self, purpose: str, parts: Sequence[memoryview]) -> bytes:
        try:
            nonce, sealed, tag = parts
            mode = modes.GCM(bytes(nonce), bytes(tag))
            decryptor = Cipher(algorithms.AES(self.derive(purpose)), mode).decryptor()
            return decryptor.update(sealed) + decryptor.finalize()
        except (InvalidTag, ValueError):
            raise MessageError("What the server relayed was altered, or has another key.") from None
