"""What all the sites of a run know, and the server does not."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF


@dataclass(frozen=True, repr=False)
class SiteKeys:
    """The sites' common secret, and the protection's own keys by name."""

    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32))
    keys: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def id(self) -> str:
        """Public, so that the server can tell which sites hold the same keys."""
        return self.derive("id")[:8].hex()

    def derive(self, purpose: str) -> bytes:
        """32 secret bytes for one purpose."""
        return HKDF(SHA256(), 32, None, f"sealfed/{purpose}".encode()).derive(self.secret)
