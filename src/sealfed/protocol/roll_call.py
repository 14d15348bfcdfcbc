"""The roll call, which fixes a round's members and gives them new masks."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise

from sealfed.base import wire
from sealfed.base.errors import MessageError
from sealfed.protection import masks
from sealfed.protection.masks import Masks, SignedKey
from sealfed.protocol.keyring import SIGNATURE_BYTES

NONCE_BYTES = 16
ENTRY_BYTES = NONCE_BYTES + 32 + SIGNATURE_BYTES  # A member's nonce, and its signed X25519 key.


@dataclass(frozen=True)
class RollCall:
    names: list[str]
    entries: bytes

    @classmethod
    def of(cls, entries: Mapping[str, bytes]) -> "RollCall":
        return cls(sorted(entries), b"".join(entries[name] for name in sorted(entries)))

    @classmethod
    def read(cls, message: wire.Message) -> "RollCall":
        names, entries = message.field("names", list), b"".join(message.parts)
        is_text = set(map(type, names)) <= {str}
        is_sorted = is_text and all(first < second for first, second in pairwise(names))
        if not is_sorted or len(entries) != ENTRY_BYTES * len(names):
            raise MessageError("The list of members is malformed.")
        return cls(names, entries)

    def to_bytes(self) -> bytes:
        return wire.pack("members", {"names": self.names}, [self.entries])

    def entry(self, place: int) -> bytes:
        return self.entries[place * ENTRY_BYTES : (place + 1) * ENTRY_BYTES]

    def masks(
        self, name: str, run: str, stage: str, number: int, pair_key: Callable[[str, bytes], bytes]
    ) -> Masks:
        """`pair_key` maps a neighbour's name and signed key to the key that `name` has with it."""
        place = self.names.index(name)

        def pair_keys() -> list[SignedKey]:
            return [
                (1 if place < at else -1, pair_key(self.names[at], self.entry(at)[NONCE_BYTES:]))
                for at in masks.neighbours(place, len(self.names))
            ]

        heading = json.dumps([run, stage, number, self.names]).encode()
        digest = hashlib.sha256(heading + self.entries).digest()
        return Masks(digest, len(self.names), place == 0, pair_keys)
