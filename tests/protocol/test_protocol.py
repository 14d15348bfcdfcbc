"""Sites and a coordinator on a network that loses, damages and repeats messages."""

import copy
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    PACKED,
    PROTECTIONS,
    Network,
    blobs,
    config,
    exact_mean,
    federated_mean,
    flip_bit,
    relative_error,
    same,
    small_net,
)

import sealfed
from sealfed import FederationError, MessageError
from sealfed.base import wire
from sealfed.protection.secret import SiteKeys
from sealfed.protocol.state import State

SCALARS = [{"w": np.full(PACKED, value)} for value in (0.25, 0.5, 1.0)]
MARKER = 0.123456789


def at_upload(victim, change):
    """Changes the victim's upload of values, which comes after that of its ranges or weight."""

    def fault(network, name, message):
        reply = network.ask(name, message)
        large = len(reply) > 90_000 and wire.unpack(reply).kind == "upload"
        return change(reply, network) if large and name == victim else [reply]

    return fault


@pytest.mark.parametrize("protection", PROTECTIONS)
@pytest.mark.parametrize("count", [2, 1e6])
def test_a_site_drops_out_after_declaring_its_weight(protection, count):
    lost = at_upload("s0002", lambda reply, network: [])
    mean, result = federated_mean(SCALARS, [1, 1, count], protection, lost)
    np.testing.assert_allclose(mean["w"], 0.375, atol=1e-3)
    assert result.rounds[0]["absent"] == ["s0002"]


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_a_lone_survivors_update_is_never_released(protection):
    networks = []
    lost = at_upload("s0001", lambda reply, network: networks.append(network) or [])
    with pytest.raises(FederationError, match="1 of 2 sites took part"):
        federated_mean(SCALARS[:2], [1, 1], protection, lost)
    totals = [m for m in map(wire.unpack, networks[0].seen) if m.kind == "total"]
    assert all(total.header["sites"] == 2 for total in totals)


def relabelled(**fields):
    def change(reply, network):
        message = wire.unpack(reply)
        return [wire.pack("upload", message.header | fields, map(bytes, message.parts))]

    return change


@pytest.mark.parametrize("protection", PROTECTIONS)
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (relabelled(key="0123"), "another key"),
        (relabelled(topic="0123"), "another round"),
        (relabelled(scheme="other"), "another protection"),
        (lambda reply, network: [reply[:-1]], "cut short"),
        (lambda reply, network: [flip_bit(reply, 9000)], "damaged"),
    ],
)
def test_a_bad_upload_is_rejected_by_name(protection, change, reason):
    mean, result = federated_mean(SCALARS, [1, 1, 1], protection, at_upload("s0000", change))
    np.testing.assert_allclose(mean["w"], 0.75, atol=1e-3)
    assert reason in result.rounds[0]["rejected"]["s0000"]


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_an_upload_sent_twice_counts_once(protection):
    twice = at_upload("s0000", lambda reply, network: [reply, reply])
    mean, result = federated_mean(SCALARS, [2, 1, 1], protection, twice)
    np.testing.assert_allclose(mean["w"], 0.5, atol=1e-3)
    assert "sent twice" in result.rounds[0]["rejected"]["s0000"]


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_a_site_of_weight_0_is_no_member(protection):
    mean, result = federated_mean(SCALARS, [0, 10, 10], protection)
    np.testing.assert_allclose(mean["w"], 0.75, atol=1e-3)
    assert result.rounds[0]["smallest_sum"] == 2
    with pytest.raises(sealfed.SealfedError, match=r"(?s)1 of 2 sites.*weight is 0"):
        federated_mean(SCALARS[:2], [0, 10], protection)


@pytest.mark.parametrize("protection", PROTECTIONS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_site_with_nan_sits_out_and_names_the_tensor_at_home(protection, bad, caplog):
    values = [{"secret_name": np.array([value])} for value in (0.5, bad, 1.0)]
    mean, result = federated_mean(values, [1, 1, 1], protection)
    assert mean["secret_name"] == pytest.approx(0.75, abs=1e-3)
    assert result.rounds[0]["absent"] == ["s0001"]
    assert 's0001 abstains from this round. "secret_name" holds NaN' in caplog.text


def test_an_imprecise_sum_is_redone_and_the_next_round_starts_wide():
    large, small = np.random.default_rng(0).standard_normal((2, PACKED))
    values = [large, 1e-3 * small - large]
    mean, result = federated_mean([{"w": value} for value in values], [1, 1], rounds=2)
    assert relative_error(mean["w"], exact_mean(values, None)) < 0.01
    assert [line["sums"] for line in result.rounds] == [5, 3]


def test_digits_narrow_again_when_they_can():
    large, small = np.random.default_rng(0).standard_normal((2, PACKED))

    def method(site):
        cancelling = site.round == 1 and site.name == "b"
        yield sealfed.share({"w": 1e-3 * small - large if cancelling else large})

    result = Network(config(rounds=3), sites=blobs("ab"), method=method).run(0)
    first, second, third = (line["bytes_up"] for line in result.rounds)
    assert first > second > third + 65_000


@pytest.mark.parametrize("protection", ["ckks", "ckks-classic", "none"])
def test_a_marker_reaches_the_server_only_without_protection(protection):
    def method(site):
        if site.name == "c":
            raise ValueError(f"patient {MARKER}")
        yield sealfed.share({"marked": torch.full((64,), MARKER)})

    network = Network(config(protection=protection, min_sites=2), method=method)
    marked = {name: torch.full_like(t, MARKER) for name, t in small_net().state_dict().items()}
    for site in network.sites.values():
        site.state = replace(site.state, shared=marked)
    network.run(0)

    everything = b"".join(network.seen)
    assert "state" in {wire.unpack(message).kind for message in network.seen}
    assert b"patient" not in everything
    assert (struct.pack("<2f", MARKER, MARKER) in everything) == (protection == "none")
    assert (b"marked" in everything) == (protection == "none")


def test_by_default_headers_hold_no_count_or_score():
    network = Network(config("ditto", fraction=0.7, min_sites=2))
    network.run(0)
    messages = [wire.unpack(message) for message in network.seen]
    assert {name for message in messages for name in message.header} == {
        *("scheme", "key", "topic", "least", "sites", "stage", "round", "digest", "page"),
        *("run", "roster", "library", "may_change", "members", "holds", "retired", "to"),
        "has_summed",
    }
    assert {m.header["scheme"] for m in messages if "scheme" in m.header} == {"ckks"}


def test_a_fedper_site_that_misses_a_round_and_restarts_keeps_its_head():
    heads = {}

    def fault(network, name, message):
        header = wire.unpack(message).header
        if name == "c" and header.get("round") == 2:
            old = network.sites["c"]
            heads["before"] = copy.deepcopy(old.state.personal)
            new = network.sites["c"] = network.new_site("c")
            new.state = copy.deepcopy(old.state)
            network.greet()
            return []
        if name == "c" and header.get("round") == 3:
            heads["after"] = network.sites["c"].state.personal
            assert same(network.sites["c"].state.shared, network.sites["a"].state.shared)
        return [network.ask(name, message)]

    result = Network(config("fedper", rounds=3, min_sites=2), fault).run(0)
    assert [line["sites"] for line in result.rounds] == [[*"abc"], [*"ab"], [*"abc"]]
    assert same(heads["before"], heads["after"])
    assert result.summary["global"] is None
    assert result.summary["personal"]["accuracy"] > 0.5


def test_a_fedper_head_is_in_no_message_and_no_relay():
    network = Network(config("fedper", "none", rounds=4, fraction=0.7, min_sites=2))
    result = network.run(0)
    assert result.summary["shared_values"] == 4 * 8 + 8
    assert b"0.weight" in b"".join(network.seen)
    assert b"2.weight" not in b"".join(network.seen)
    relays = [m for m in map(wire.unpack, network.seen) if m.kind == "state"]
    assert relays
    for relay in relays:
        opened = State({}).caught_up(network.sites["a"].keys, relay)
        assert (set(opened.shared), opened.personal) == ({"0.weight", "0.bias"}, {})


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_every_site_ends_with_the_final_model(protection):
    network = Network(config(protection=protection, rounds=3, fraction=0.3), sites=blobs("abcdefg"))
    result = network.run(0)
    assert {len(line["sites"]) for line in result.rounds} == {3}
    assert len({tuple(line["sites"]) for line in result.rounds}) > 1
    for name in "abcdefg":
        assert same(result.state_dict(name), result.state_dict())


def test_a_site_that_starts_one_bit_off_is_mended():
    network = Network(config())
    site = network.sites["b"]
    start = Network(config()).study.start.shared
    nudged = {name: torch.nextafter(t, t + 1) for name, t in start.items()}
    site.state = replace(site.state, shared=nudged)
    assert same(network.run(0).state_dict("b"), Network(config()).run(0).state_dict("b"))


def test_a_site_that_restarts_from_an_old_state_does_not_train_on_it():
    def fault(network, name, message):
        if name == "c" and wire.unpack(message).header.get("round") == 2:
            network.sites["c"].state = first
        return [network.ask(name, message)]

    network = Network(config(rounds=3, min_sites=2), fault)
    first = network.sites["c"].state
    assert [line["absent"] for line in network.run(0).rounds] == [[], ["c"], []]


def test_a_relay_opens_only_whole_and_under_its_key():
    key = SiteKeys()
    state = State(dict(small_net().state_dict()), {"mine": torch.ones(1)}, round=7)
    sealed = wire.unpack(state.seal(key, ""))
    assert State({}).caught_up(key, sealed).digest(key) == state.digest(key)
    assert state.digest(key) != state.digest(SiteKeys())
    nonce, body, tag = sealed.parts
    altered = replace(sealed, parts=[nonce, flip_bit(body, 20), tag])
    for opener, message in ((SiteKeys(), sealed), (key, altered)):
        with pytest.raises(MessageError, match="altered, or has another key"):
            State({}).caught_up(opener, message)
