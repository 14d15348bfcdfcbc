"""The pages of a roll call, against the ring of neighbours worked out from the whole list."""

import random

import pytest

from sealfed.base import wire
from sealfed.protocol.roll_call import ENTRY_BYTES, NONCE_BYTES, RollCall


def called(members, sites):
    draw = random.Random(members)
    roster = tuple(f"{index:05}" for index in range(sites))
    entries = {name: draw.randbytes(ENTRY_BYTES) for name in draw.sample(roster, members)}
    messages = [page.to_bytes() for page in RollCall.pages(entries, roster)]
    return entries, messages, [RollCall.read(wire.unpack(each), roster) for each in messages]


@pytest.mark.parametrize("members", [2, 33, 64, 65, 80, 97, 129, 200])
def test_each_member_gets_its_neighbours_keys_and_the_same_digest(members):
    entries, _, pages = called(members, members + 11)
    names, digests = sorted(entries), set()
    assert [name for page in pages for name in page.recipients] == names
    for page in pages:
        assert list(page.names) == names
        for name in page.recipients:
            assert page.entry_of(name) == entries[name]
            masks = page.masks(name, "run", "train", 1, lambda peer, key: (peer, key))
            place = names.index(name)
            near = [
                (1 if name < other else -1, (other, entries[other][NONCE_BYTES:]))
                for at, other in enumerate(names)
                if 0 < min(abs(at - place), members - abs(at - place)) <= 16
            ]
            assert masks.find_pair_keys() == near
            digests.add(masks.roll_call)
    assert len(digests) == 1


def test_a_page_for_the_most_sites_is_small():
    _, messages, _ = called(10_000, 10_000)
    assert max(map(len, messages)) < 18_000
