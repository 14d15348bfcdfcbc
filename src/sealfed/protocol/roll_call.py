"""The roll call, which fixes a round's members and gives them new masks.

It is sent in pages, so that what a site downloads hardly grows with the number of members. A page
has the entries of its own members and of their neighbours, and a digest of every page's entries.
"""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import compress

import numpy as np

from sealfed.base import wire
from sealfed.base.errors import MessageError
from sealfed.protection import masks
from sealfed.protection.masks import Masks, SignedKey
from sealfed.protocol.keyring import SIGNATURE_BYTES

NONCE_BYTES = 16
ENTRY_BYTES = NONCE_BYTES + 32 + SIGNATURE_BYTES  # A member's nonce, and its signed X25519 key.
PAGE_SIZE = 64  # Members.

_DIGEST_BYTES = 32


@dataclass(frozen=True)
class RollCall:
    """One page of it."""

    names: tuple[str, ...]  # Of all members, sorted.
    page: int
    attendance: bytes  # A bit for each site of the roster, set if it is a member.
    digests: bytes
    entries: bytes

    @classmethod
    def pages(cls, entries: Mapping[str, bytes], roster: Sequence[str]) -> list["RollCall"]:
        """From each member's entry, and the sorted names of all sites."""
        names = tuple(sorted(entries))
        attendance = np.packbits([name in entries for name in roster]).tobytes()

        def joined(places: Sequence[int]) -> bytes:
            return b"".join(entries[names[place]] for place in places)

        pages = range(_page_count(len(names)))
        digests = b"".join(_digest(joined(_own_places(page, len(names)))) for page in pages)
        return [
            cls(names, page, attendance, digests, joined(_places(page, len(names))))
            for page in pages
        ]

    @classmethod
    def read(cls, message: wire.Message, roster: tuple[str, ...]) -> "RollCall":
        page, parts = message.field("page", int), list(map(bytes, message.parts))
        if len(parts) == 3 and len(parts[0]) == -(-len(roster) // 8):
            call = cls(_members(roster, parts[0]), page, *parts)
            if call._is_whole:
                return call
        raise MessageError("The list of members is malformed.")

    def to_bytes(self) -> bytes:
        parts = [self.attendance, self.digests, self.entries]
        return wire.pack("members", {"page": self.page}, parts)

    @cached_property
    def id(self) -> str:
        """The same for all pages. It changes with any member's nonce."""
        return _digest(self.attendance + self.digests).hex()

    @property
    def recipients(self) -> list[str]:
        return [self.names[place] for place in _own_places(self.page, len(self.names))]

    def entry_of(self, name: str) -> bytes | None:
        """None unless this page is for that member."""
        return self._entry(bisect_left(self.names, name)) if name in self.recipients else None

    def masks(
        self, name: str, run: str, stage: str, number: int, pair_key: Callable[[str, bytes], bytes]
    ) -> Masks:
        """`pair_key` maps a neighbour's name and signed key to the key that `name` has with it."""
        place = bisect_left(self.names, name)

        def pair_keys() -> list[SignedKey]:
            return [
                (1 if place < at else -1, pair_key(self.names[at], self._entry(at)[NONCE_BYTES:]))
                for at in masks.neighbours(place, len(self.names))
            ]

        digest = _digest(json.dumps([run, stage, number, self.id]).encode())
        return Masks(digest, len(self.names), place == 0, pair_keys)

    def _entry(self, place: int) -> bytes:
        start = ENTRY_BYTES * bisect_left(_places(self.page, len(self.names)), place)
        return self.entries[start : start + ENTRY_BYTES]

    @property
    def _is_whole(self) -> bool:
        """Its own digest is what ties the masks to the nonces on this page."""
        members, pages = len(self.names), _page_count(len(self.names))
        if self.page not in range(pages) or len(self.digests) != _DIGEST_BYTES * pages:
            return False
        if len(self.entries) != ENTRY_BYTES * len(_places(self.page, members)):
            return False
        own = b"".join(map(self._entry, _own_places(self.page, members)))
        return self.digests.startswith(_digest(own), _DIGEST_BYTES * self.page)


def _page_count(members: int) -> int:
    return -(-members // PAGE_SIZE)


def _own_places(page: int, members: int) -> range:
    return range(members)[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]


@lru_cache(4)
def _places(page: int, members: int) -> list[int]:
    """Of a page's own members, and of their neighbours."""
    own = _own_places(page, members)
    return sorted({*own, *masks.neighbours(own[0], members), *masks.neighbours(own[-1], members)})


@lru_cache(4)  # Simulated sites would each keep a copy.
def _members(roster: tuple[str, ...], attendance: bytes) -> tuple[str, ...]:
    return tuple(compress(roster, np.unpackbits(np.frombuffer(attendance, np.uint8))))


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
