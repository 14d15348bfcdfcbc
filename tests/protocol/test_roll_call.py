"""The pages of a roll call, against the ring of neighbours worked out from the whole list."""

import random

import numpy as np
import pytest
from helpers import exact_mean, federated_mean, relative_error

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


@pytest.mark.parametrize("leaver", [None, "s0003", "s0069"])
def test_a_mean_over_two_pages_is_that_of_the_members_who_stay(leaver):
    def fault(network, name, message):
        is_gone = name == leaver and network.round == 1 and wire.unpack(message).kind == "members"
        return [] if is_gone else [network.ask(name, message)]

    values, weights = np.random.default_rng(0).normal(1, size=(70, 50)), np.arange(1, 71)
    mean, result = federated_mean([{"w": row} for row in values], weights, "secagg", fault)
    stay = [index for index in range(70) if f"s{index:04}" != leaver]
    assert relative_error(mean["w"], exact_mean(values[stay], weights[stay])) < 1e-6
    assert result.summary["redos"] == bool(leaver)
