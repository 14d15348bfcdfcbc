"""Keys, uploads and the keyless sum, across threads and processes."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from helpers import PACKED, encrypt_all, flip_bit

from sealfed import Layout, MessageError, SecretKey, add
from sealfed.base import wire
from sealfed.protection.ckks import parallel_blocks, pool

UPDATES = [{"w": np.full(PACKED, value)} for value in (1.0, 2.0, 4.0)]


def repacked(upload, change):
    message = wire.unpack(upload)
    return wire.pack(message.kind, message.header, change([bytes(part) for part in message.parts]))


def too_large(part):
    return part[:9] + b"\xff" * 8 + part[17:]


def bad_uploads(key, layout, uploads):
    return {
        "another key": SecretKey.generate().encrypt(UPDATES[2], layout),
        "another round": key.encrypt(UPDATES[2], Layout.fit(UPDATES)),
        "sent twice": uploads[0],
        "cut short": uploads[2][:-100],
        "damaged": flip_bit(uploads[2], 5000),
        "not a sealfed message": b"",
        "Expected an upload": add(uploads),
        "has 1 ciphertexts": repacked(uploads[2], lambda parts: parts[:1]),
        "wrong size": repacked(uploads[2], lambda parts: [parts[0], parts[1][:-9]]),
        "out of range": repacked(uploads[2], lambda parts: [parts[0], too_large(parts[1])]),
    }


@pytest.mark.parametrize("workers", [1, 2])
def test_a_bad_upload_is_rejected_by_name_and_the_others_mean_stands(key, workers, monkeypatch):
    layout, uploads = encrypt_all(key, UPDATES, [1, 1, 1])
    bad_ones = bad_uploads(key, layout, uploads)
    monkeypatch.setattr(pool, "workers", lambda blocks: workers)
    for reason, bad in bad_ones.items():
        with pytest.raises(MessageError, match=rf"uploads\[1\]: .*{reason}"):
            add([uploads[0], bad, uploads[1]])
        rejected = {}
        total = add([uploads[0], bad, uploads[1]], on_reject=rejected.__setitem__)
        assert list(rejected) == [1]
        np.testing.assert_allclose(key.decrypt(total, layout)["w"], 1.5, rtol=1e-4)


def test_workers_add_a_list_of_uploads_to_the_same_bytes(key, monkeypatch):
    _, uploads = encrypt_all(key, UPDATES * 3, [1] * 9)
    monkeypatch.setattr(pool, "workers", lambda blocks: 2)
    monkeypatch.setattr(parallel_blocks, "_TERMS_AT_ONCE", 4)
    one_by_one = add(iter(uploads))
    monkeypatch.delattr("sealfed.protection.ckks.seal.Blocks")
    assert add(uploads) == one_by_one


def test_a_foreign_upload_that_comes_first_cannot_displace_the_rest(key):
    layout, uploads = encrypt_all(key, UPDATES, [1, 1, 1])
    foreign, rejected = SecretKey.generate().encrypt(UPDATES[2], layout), {}
    add([foreign, *uploads], key_id=key.id, layout_id=layout.id, on_reject=rejected.__setitem__)
    assert list(rejected) == [0]


def test_a_total_opens_only_with_its_own_key_and_layout(key):
    layout, uploads = encrypt_all(key, UPDATES, [1, 1, 1])
    total = add(uploads)
    with pytest.raises(MessageError, match="another key"):
        SecretKey.generate().decrypt(total, layout)
    with pytest.raises(MessageError, match="another round or layout"):
        key.decrypt(total, Layout.fit(UPDATES))
    with pytest.raises(MessageError, match='kind "total"'):
        key.decrypt(uploads[0], layout)


def test_what_the_envelope_cannot_show_fails_the_check_slot(key):
    layout, uploads = encrypt_all(key, UPDATES, [1, 1, 1])
    foreign = wire.unpack(SecretKey.generate().encrypt(UPDATES[2], layout)).parts
    for change in (lambda parts: parts[::-1], lambda parts: map(bytes, foreign)):
        with pytest.raises(MessageError, match="fails its check"):
            key.decrypt(add([*uploads[:2], repacked(uploads[2], change)]), layout)


def test_sites_with_different_tensors_cannot_agree_on_a_layout(key):
    total = add(key.encrypt_ranges({name: np.ones(3)}) for name in "ab")
    with pytest.raises(MessageError, match="differ in their keys, tensors"):
        key.decrypt_ranges(total, {"a": np.ones(3)})


def test_no_two_encryptions_are_alike_whatever_the_seed(key):
    layout, uploads = Layout.fit(UPDATES), []
    for _ in range(2):
        np.random.seed(0)
        uploads.append(wire.unpack(key.encrypt(UPDATES[0], layout)).parts[0])
    assert uploads[0] != uploads[1]


def site_process(key, layout, value):
    update = {"w": np.full(PACKED, value)}
    return SecretKey.from_bytes(key).encrypt(update, Layout.from_bytes(layout))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("start", ["thread", *multiprocessing.get_all_start_methods()[:2]])
def test_sites_in_other_threads_and_processes(key, start):
    values = [float(value) for value in range(1, 9)]
    layout = Layout.fit({"w": np.full(PACKED, value)} for value in values)
    if start == "thread":
        pool = ThreadPoolExecutor(4)
    else:
        pool = ProcessPoolExecutor(2, multiprocessing.get_context(start))
    with pool:
        total = add(pool.map(site_process, [key.to_bytes()] * 8, [layout.to_bytes()] * 8, values))
    np.testing.assert_allclose(key.decrypt(total, layout)["w"], 4.5, rtol=1e-3)


def test_without_memory_files_only_ciphertexts_touch_the_disk(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    key = SecretKey.from_bytes(SecretKey.generate().to_bytes())
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    layout, uploads = encrypt_all(key, UPDATES, [1, 1, 2])
    np.testing.assert_allclose(key.decrypt(add(uploads), layout)["w"], 2.75, rtol=1e-4)
    assert not list(tmp_path.iterdir())


PEAK = """
import numpy as np, sealfed
key, update = sealfed.SecretKey.generate(), {"w": np.ones(500_000, np.float32)}
layout = sealfed.Layout.fit([update] * 64)
for count in (8, 64):
    sealfed.add(key.encrypt(update, layout) for _ in range(count))
    print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
print(layout.upload_bytes // 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_adding_64_uploads_takes_the_memory_of_8():
    output = subprocess.check_output([sys.executable, "-c", PEAK], text=True)
    after_8, after_64, upload = map(int, output.split())
    assert after_64 - after_8 < 8 * upload
