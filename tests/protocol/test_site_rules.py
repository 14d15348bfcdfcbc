"""The rules that a site enforces itself, each against a server that tries the opposite."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import Network, blobs, config, flip_bit

import sealfed
from sealfed import FederationError
from sealfed.base import wire
from sealfed.protection.secret import SiteKeys
from sealfed.protocol import roll_call
from sealfed.protocol.identity import Identity
from sealfed.protocol.keyring import Keyring
from sealfed.protocol.membership import MOST_MEMBER_SETS, Membership
from sealfed.protocol.roll_call import NONCE_BYTES, RollCall

MASKED = ["ckks", "secagg"]


def constant(site):
    yield sealfed.share({"w": np.full(100, 0.5)})


class Cheat:
    """A server that has played the opening, and now sends what a test tells it to."""

    def __init__(self, protection="secagg", names="abcd", may_change=True):
        settings = config(protection=protection)
        self.network = Network(settings, sites=blobs(names), method=constant)
        self.sites, self.protection = self.network.sites, settings.protection.chosen
        assert self.network.study
        for site in self.sites.values():
            site._membership.may_change = may_change

    def send(self, name, message):
        return wire.unpack(self.sites[name].handle(message))

    def call(self, names="abcd", stage="train", number=1):
        header = {"stage": stage, "round": number, "digest": self.sites["a"].digest}
        return {n: bytes(self.send(n, wire.pack("round", header)).parts[0]) for n in names}

    def pages(self, entries):
        return RollCall.pages(entries, self.network.roster.names)

    def members(self, entries):
        return self.pages(entries)[0].to_bytes()

    def uploads(self, entries):
        return [self.sites[name].handle(self.members(entries)) for name in entries]

    def total(self, uploads):
        header = wire.unpack(uploads[0]).header
        adder = self.protection.server_side(header["key"])[header["scheme"]]
        return adder(header["topic"]).of(uploads)

    def assert_refused(self, message, reason, name="a"):
        reply = self.send(name, message)
        assert (reply.kind, reply.parts) == ("out", [])
        assert reason in str(self.sites[name].failure)


def changed(data, parts=None, **fields):
    message = wire.unpack(data)
    return wire.pack(message.kind, message.header | fields, parts or map(bytes, message.parts))


def test_no_upload_among_fewer_than_min_sites():
    server = Cheat()
    server.assert_refused(server.members(server.call("ab")), "fewer than min_sites")


def test_no_masks_from_a_digest_that_leaves_out_the_sites_new_nonce():
    server = Cheat()
    [old], [new] = server.pages(server.call()), server.pages(server.call())
    server.assert_refused(replace(new, digests=old.digests).to_bytes(), "malformed")


def test_no_masks_from_a_page_that_only_lists_the_site_as_a_neighbour(monkeypatch):
    monkeypatch.setattr(roll_call, "PAGE_SIZE", 2)
    monkeypatch.setattr(roll_call, "_places", roll_call._places.__wrapped__)
    server = Cheat()
    entries = server.call()
    _, second = server.pages(entries)
    assert entries["a"] in second.entries
    server.assert_refused(second.to_bytes(), "not that of this roll call")


def test_no_upload_with_a_stranger():
    server = Cheat()
    entries = server.call("abc")
    [call] = RollCall.pages(entries | {"x": entries["b"]}, "abcdx")
    server.assert_refused(call.to_bytes(), "malformed")


@pytest.mark.parametrize("signer", ["the server", "the site, for another run", "another site"])
def test_no_masks_with_a_key_that_the_peer_did_not_sign_for_this_run(signer):
    server = Cheat()
    entries, network, run = server.call(), server.network, server.sites["a"].keyring.run
    identity = {"the server": Identity("b"), "another site": network.identities["c"]}.get(signer)
    keyring = Keyring(identity or network.identities["b"], network.roster, run if identity else "0")
    entries["b"] = entries["b"][:NONCE_BYTES] + keyring.signed_agreement_key
    server.assert_refused(server.members(entries), "was not signed by 'b'")


def test_no_secret_of_the_servers_own_making():
    server = Cheat()
    victim, before = server.sites["a"].keyring, server.sites["a"].keys
    forger = Keyring(Identity("b"), server.network.roster, victim.run)
    bundle = forger.bundle(SiteKeys(), {"a": victim.signed_encryption_key()})
    server.assert_refused(wire.pack("keys", {}, [bundle]), "was not signed by 'b'")
    assert server.sites["a"].keys is before


def test_no_secret_is_sealed_to_a_key_of_the_servers():
    server = Cheat()
    forger = Keyring(Identity("b"), server.network.roster, server.sites["a"].keyring.run)
    request = wire.pack("fetch-keys", {"to": ["b"]}, [forger.signed_encryption_key()])
    server.assert_refused(request, "was not signed by 'b'")


@pytest.mark.parametrize(
    ("field", "reason"), [("roster", "roster of sites"), ("library", "same release")]
)
def test_no_run_with_another_roster_or_seal(field, reason):
    server = Cheat("ckks")
    server.assert_refused(changed(server.network.seen[0], **{field: "other"}), reason)


@pytest.mark.parametrize("protection", MASKED)
def test_a_repeated_message_never_gets_the_same_masks(protection):
    server = Cheat(protection)
    entries = server.call()
    first = server.uploads(entries)
    server.assert_refused(server.members(entries), 'kind "total"')
    fresh = server.call("a")
    server.assert_refused(server.members(entries), "not that of this roll call")
    assert fresh["a"][:NONCE_BYTES] != entries["a"][:NONCE_BYTES]

    # The others' old nonces with this site's new one still make new masks.
    [again] = server.uploads(entries | server.call("a"))[:1]
    assert wire.unpack(again).kind == "upload"
    assert wire.unpack(again).parts[0][:64] != wire.unpack(first[0]).parts[0][:64]


def test_a_repeated_total_gets_no_second_upload():
    server = Cheat()
    total = server.total(server.uploads(server.call()))
    assert server.send("a", total).kind == "upload"
    server.assert_refused(total, "another round or step")


def test_by_default_the_members_never_change():
    server = Cheat(may_change=False)
    server.uploads(server.call())
    server.assert_refused(server.members(server.call("abc")), "deploy.absence=continue")


def test_the_opening_and_the_final_scores_have_one_set_of_members_in_any_case():
    server = Cheat()
    membership = server.sites["a"]._membership
    membership.admit("open", 0, [*"abcd"])
    with pytest.raises(sealfed.MessageError, match="two sets of statistics"):
        membership.admit("open", 0, [*"abc"])
    closing = server.uploads(server.call(stage="close", number=3))
    before = server.sites["a"].state
    assert server.send("a", server.total(closing)).kind == "done"
    server.sites["a"].state = before
    server.assert_refused(server.members(server.call("abc", "close", 3)), "scores")


def test_a_round_is_redone_with_only_a_few_sets_of_members():
    server = Cheat(names="abcdefgh")
    sets = [f"ab{other}" for other in "cdefgh"]
    for names in sets[:MOST_MEMBER_SETS]:
        assert wire.unpack(server.uploads(server.call(names))[0]).kind == "upload"
    server.assert_refused(server.members(server.call(sets[-1])), "sets of members")


def test_the_record_of_members_and_retired_keys_outlives_the_process(tmp_path):
    roster = Network(config()).roster
    first = Membership(roster, 2, False, tmp_path / "members.json")
    first.admit("train", 1, [*"abc"])
    first.retire("0123")
    second = Membership(roster, 2, False, first.file)
    second.load()
    assert second.retired_keys == ["0123"]
    with pytest.raises(sealfed.MessageError, match="has been summed with"):
        second.admit("train", 2, [*"ab"])


@pytest.mark.parametrize("protection", MASKED)
def test_a_total_that_lacks_a_member_retires_the_key(protection):
    server = Cheat(protection)
    key = server.sites["a"].keys
    uploads = [changed(upload, least=2) for upload in server.uploads(server.call())]
    server.assert_refused(server.total(uploads[:3]), "not that of all", "b")
    server.assert_refused(changed(server.total(uploads[:3]), sites=4), "fails its check")
    assert (server.sites["a"].keys, server.sites["b"].keys.id) == (None, key.id)
    bundle = server.sites["b"].keyring.bundle(
        key, {"a": server.sites["a"].keyring.signed_encryption_key()}
    )
    server.assert_refused(wire.pack("keys", {}, [bundle]), "has retired")


@pytest.mark.parametrize("protection", MASKED)
def test_an_earlier_total_does_not_pass_for_this_one(protection):
    server = Cheat(protection)
    earlier = server.total(server.uploads(server.call()))
    [upload, *_] = server.uploads(server.call())
    server.assert_refused(changed(earlier, topic=wire.unpack(upload).header["topic"]), "its check")


@pytest.mark.parametrize(("altered", "finishes"), [([1], True), ([1, 2, 3], False)])
def test_a_retired_key_is_replaced_until_too_many_stop_the_run(altered, finishes):
    keys = set()

    def fault(network, name, data):
        message = wire.unpack(data)
        if message.kind == "total" and name == "a" and network.round in altered:
            keys.add(message.header["key"])
            total = changed(data, [flip_bit(message.parts[0], 0)])
            reply = wire.unpack(network.ask(name, total))
            return [wire.pack(reply.kind, reply.header | {"topic": message.id})]
        return [network.ask(name, data)]

    network = Network(config(protection="secagg", rounds=4), fault, sites=blobs("abcd"))
    if finishes:
        assert [line["absent"] for line in network.run(0).rounds] == [["a"], [], [], []]
        assert network.sites["b"].keys.id not in keys
    else:
        with pytest.raises(FederationError, match="3 totals have failed their check"):
            network.run(0)
    assert len(keys) == len(altered)


def test_a_stricter_site_sits_out_of_a_smaller_round_and_stays_in_the_run():
    def fault(network, name, data):
        is_first_round = wire.unpack(data).header.get("round") == 1
        return [] if name == "e" and is_first_round else [network.ask(name, data)]

    network = Network(config(protection="secagg"), fault, sites=blobs("abcde"))
    network.sites["a"]._membership.min_sites = 5
    assert [line["absent"] for line in network.run(0).rounds] == [["a", "e"], []]


def test_no_message_however_damaged_crashes_a_site_or_changes_its_state():
    network = Network(config(protection="secagg", fraction=0.75), sites=blobs("abcd"))
    network.run(0)
    by_kind = {wire.unpack(data).kind: wire.unpack(data) for data in network.seen}
    server, random = Cheat(), np.random.default_rng(0)
    site, junk = server.sites["a"], [None, -1, 2**70, "", "a", [], [[]], ["a", 1], {}, 0.5, True]
    before = site.state
    for message in list(by_kind.values()) * 20:
        header = {k: v for k, v in message.header.items() if random.random() < 0.9}
        for key in header:
            header[key] = junk[random.integers(len(junk))] if random.random() < 0.3 else header[key]
        parts = [bytes(part[: random.integers(len(part) + 1)]) for part in message.parts]
        if site.keys:
            server.call("a")
        reply = server.send("a", wire.pack(message.kind, header, parts))
        assert reply.kind != "upload"
        assert site.failure is None or isinstance(site.failure, sealfed.SealfedError)
    assert site.state is before


def test_no_reply_however_damaged_crashes_the_server():
    random, junk = np.random.default_rng(0), [None, -1, 2**70, "", [], [[]], {}, 0.5]

    def fault(network, name, data):
        reply = wire.unpack(network.ask(name, data))
        if name == "e" and network.round and random.random() < 0.4:
            key = random.choice([key for key in reply.header if key != "least"])
            header = reply.header | {key: junk[random.integers(len(junk))]}
            reply = replace(reply, header=header, parts=[part[:-1] for part in reply.parts])
        return [wire.pack(reply.kind, reply.header, map(bytes, reply.parts))]

    settings = config(protection="secagg", rounds=30)
    result = Network(settings, fault, sites=blobs("abcde"), method=constant).run(0)
    assert {tuple(line["absent"]) for line in result.rounds} == {(), ("e",)}
