"""Bytes and folders of format 1 open in this release, and mix with what it writes."""

import json
import shutil
import struct

import numpy as np
import pandas as pd
import pytest
import xxhash
from helpers import blobs, flip_bit, same, small_net
from hypothesis import given
from hypothesis import strategies as st
from pinned import FIXTURES, RAMP, SITES, STATE, TEXTS, resumable_run, small_run
from safetensors.torch import load_file

from sealfed import Config, Layout, MessageError, SecretKey, add, predict
from sealfed.base import wire
from sealfed.protection.ckks.classic_key import ClassicKey, ClassicSum
from sealfed.protocol.state import State

V1 = FIXTURES / "v1"


def stored(name):
    return (V1 / f"{name}.sfed").read_bytes()


@pytest.fixture(scope="module")
def old_key():
    return SecretKey.from_bytes(stored("secret-key"))


def test_the_envelope_byte_for_byte():
    body = (
        b"SFED\1\0" + struct.pack("<Q", 18) + b'{"kind":"k","n":1}' + struct.pack("<Q", 2) + b"ab"
    )
    assert wire.pack("k", {"n": 1}, [b"ab"]) == body + xxhash.xxh3_128_digest(body)


def test_a_later_version_is_named():
    with pytest.raises(MessageError, match="in format 2"):
        wire.unpack(b"SFED\2\0" + stored("layout")[6:])


@given(st.lists(st.binary(max_size=30), max_size=4), st.data())
def test_any_damage_is_noticed(parts, data):
    message = wire.pack("k", {}, parts)
    assert wire.unpack(message).parts == parts
    position = data.draw(st.integers(0, len(message) - 1))
    for damaged in (message[:position], flip_bit(message, position)):
        with pytest.raises(MessageError):
            wire.unpack(damaged)


@given(st.binary(max_size=40))
def test_nonsense_under_a_valid_checksum_is_refused(content):
    for body in (b"SFED\1\0" + content, b"SFED\1\0" + struct.pack("<Q", len(content)) + content):
        with pytest.raises(MessageError, match="malformed"):
            wire.unpack(body + xxhash.xxh3_128_digest(body))


def test_stored_uploads_and_totals(old_key):
    layout, (update, weight) = Layout.from_bytes(stored("layout")), SITES[1]
    assert layout.digits == 3
    for total in (
        stored("total"),
        add([stored("upload"), old_key.encrypt(update, layout, weight)]),
    ):
        mean = old_key.decrypt(total, layout)
        np.testing.assert_allclose(mean["w"], 2.5 * RAMP, atol=1e-4)
        assert mean["n"] == 650


def test_stored_ranges(old_key):
    total = add([stored("ranges"), old_key.encrypt_ranges(*SITES[1])])
    assert old_key.decrypt_ranges(total, SITES[0][0]).bounds == (500 + 3 * 700, 1 + 3 * 3)


def test_a_stored_relay(old_key):
    state = State({}).caught_up(old_key.keys, wire.unpack(stored("state")))
    assert same(state.shared, STATE.shared)
    assert (
        state.digest(old_key.keys)
        == STATE.digest(old_key.keys)
        == (V1 / "state-digest.txt").read_text()
    )


def test_a_stored_classic_key_and_upload():
    key = ClassicKey.from_bytes(stored("classic-secret-key"))
    total = ClassicSum(key.parameters, "topic")
    key_id = wire.unpack(old := stored("classic-upload")).header["key"]
    for upload in (old, key.encrypt(np.ones(4), 0.75, "topic", key_id=key_id)):
        total.add(wire.unpack(upload))
    np.testing.assert_allclose(key.decrypt(total.total()), 0.5, atol=1e-3)


def test_a_stored_run_opens():
    assert Config.load(V1 / "run/config.toml").method.name == "ditto"
    model, (inputs, targets) = small_net(), blobs()["a"][1]
    model.load_state_dict(load_file(V1 / "run/sites/a/model.safetensors"))
    scores = json.loads((V1 / "run/sites/a/model.json").read_text())["scores"]
    assert (model(inputs).argmax(1) == targets).sum() / 20 == scores["personal"]["accuracy"]


def test_a_new_run_has_the_files_and_fields_of_the_stored_one(tmp_path):
    small_run(tmp_path)
    sent = [wire.unpack(file.read_bytes()) for file in tmp_path.glob("transcript/*")]
    for old in (V1 / "run").rglob("*.*"):
        if old.suffix == ".sfed":
            was = wire.unpack(old.read_bytes())
            assert any(was.kind == m.kind and was.header.keys() <= m.header.keys() for m in sent)
            continue
        new = tmp_path / old.relative_to(V1 / "run")
        assert new.is_file()
        if old.suffix in (".json", ".jsonl"):
            assert json.loads(old.read_text()).keys() <= json.loads(new.read_text()).keys()


def test_a_stored_checkpoint_goes_on(tmp_path):
    shutil.copytree(V1 / "resumable", tmp_path / "run")
    redone = []
    resumed = resumable_run(2, out=tmp_path / "run", resume=True, on_round=redone.append)
    assert [line["round"] for line in redone] == [2]
    for name, tensor in resumable_run(2).state_dict("b").items():
        np.testing.assert_allclose(resumed.state_dict("b")[name], tensor, atol=1e-5)


@pytest.mark.parametrize("site", [None, "a"])
def test_a_stored_adapter_predicts_as_it_did(site, monkeypatch):
    monkeypatch.chdir(V1 / "adapter")
    expected = pd.read_csv(f"expected-{site or 'global'}.csv")
    found = predict("run", pd.DataFrame(TEXTS), site=site)
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-5)
