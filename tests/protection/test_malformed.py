"""Whatever bytes arrive, only MessageError comes out, and a sum that refuses them is unchanged."""

import json
import os
import random
import struct
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import tenseal
import xxhash
import zstandard
from tenseal import sealapi

from sealfed import MessageError
from sealfed.base import wire
from sealfed.protection import sums
from sealfed.protection.ckks import compact, seal
from sealfed.protection.ckks.adder import CkksSum
from sealfed.protection.ckks.classic_key import ClassicKey, ClassicSum, Parameters
from sealfed.protection.plaintext import PlainSum

SCALE = 2.0**30
BLOCK = np.linspace(-1, 1, seal.DEGREE)
KEY = seal.generate_key()
CIPHER = seal.Cipher(KEY)
CLASSIC = ClassicKey.generate(Parameters(28, 26))
ODD_VALUES = [None, True, -1, 10**30, -1.0, 1e300, "", "x", [], {}]


def mutations(data, count):
    """Half of the changes fall in the first or last bytes, where the headers are."""
    rng, data = random.Random(0), bytes(data)
    for _ in range(count):
        near = min(len(data), 130)
        at = rng.choice([rng.randrange(near), len(data) - 1 - rng.randrange(near)])
        at = rng.choice([at, rng.randrange(len(data))])
        yield data[:at] + rng.choice(
            [
                b"",
                data[at + 1 :],
                rng.randbytes(rng.randint(1, 9)) + data[at:],
                bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
                b"\xff" * 8 + data[at + 8 :],
            ]
        )


def refusals(parse, inputs):
    count = 0
    for data in inputs:
        try:
            parse(data)
        except MessageError:
            count += 1
    return count


def sealed(body):
    return body + xxhash.xxh3_128_digest(body)


def with_header(text):
    return sealed(b"SFED\1\0" + struct.pack("<Q", len(text)) + text)


def saved_as(members):
    frame = zstandard.compress(members)
    return b"\x5e\xa1\x10\4\3\2\0\0" + struct.pack("<Q", 16 + len(frame)) + frame


def saved_by_seal(folder, seeded):
    context, plain, whole = seal._context(2), sealapi.Plaintext(), sealapi.Ciphertext()
    sealapi.CKKSEncoder(context).encode(BLOCK.view(complex).tolist(), SCALE, plain)
    encryptor = sealapi.Encryptor(context, tenseal.context_from(KEY).secret_key().data)
    encryptor.encrypt_symmetric(plain, whole)
    (encryptor.encrypt_symmetric(plain) if seeded else whole).save(str(folder / "saved"))
    return (folder / "saved").read_bytes()


def fresh(count=2, scale=SCALE):
    return list(CIPHER.encrypt([BLOCK] * count, scale))


def decrypted(part):
    return next(CIPHER.decrypt([memoryview(part)]))


@pytest.mark.parametrize(
    "text",
    [
        b'{"kind":"k","deep":' + b"[" * 100_000,
        b'{"kind":"k","n":NaN}',
        b'{"kind":"k","n":[-Infinity]}',
        b'{"kind":"k","n":1e999}',
        b'{"kind":"k","n":' + b"9" * 5000 + b"}",
        b'[["kind","k"]]',
        b'{"kind":["k"]}',
        b'{"kind":"\\u001b[2J"}',
        b'{"kind":"\\ud800"}',
        '{"kind":"k"}'.encode("utf-16"),
    ],
    ids=lambda text: str(text[:24]),
)
def test_a_header_is_a_plain_json_object(text):
    with pytest.raises(MessageError, match="malformed"):
        wire.unpack(with_header(text))


@pytest.mark.parametrize("value", [True, 2**63, 1.0, "1", None])
def test_an_integer_field_is_an_integer_of_64_bits(value):
    with pytest.raises(MessageError, match='no valid "n"'):
        wire.unpack(wire.pack("k", {"n": value})).field("n", int)


def test_the_number_of_parts_is_bounded(monkeypatch):
    monkeypatch.setattr(wire, "_MOST_PARTS", 5)
    assert len(wire.unpack(wire.pack("k", {}, [b""] * 5)).parts) == 5
    with pytest.raises(MessageError, match="malformed"):
        wire.unpack(wire.pack("k", {}, [b""] * 6))


def test_fuzzed_envelopes():
    body = wire.pack("upload", {"n": 1, "x": [0.5, {"y": "z"}]}, [b"ab", b""])[:-16]
    assert 2000 < refusals(wire.unpack, map(sealed, mutations(body, 3000))) < 3000


@pytest.mark.parametrize(("seeded", "size"), [(True, 61_513), (False, 122_889)])
def test_the_compact_form_gives_seal_back_what_it_saved(tmp_path, seeded, size):
    saved = saved_by_seal(tmp_path, seeded)
    part = compact.from_seal(saved)
    assert len(part) == size
    assert compact.to_seal(part)[0][16:] == zstandard.decompress(saved[16:])
    np.testing.assert_allclose(decrypted(part), BLOCK, atol=1e-5)


def test_the_compact_form_is_as_documented(tmp_path):
    saved = saved_by_seal(tmp_path, seeded=True)
    part, members = compact.from_seal(saved), zstandard.decompress(saved[16:])
    words = struct.unpack_from("<7680Q", part, 9)
    last_row = [
        sum(word >> 60 << 4 * row for row, word in enumerate(words[column::512]))
        for column in range(512)
    ]
    expected = list(struct.unpack_from("<8192Q", members, 97))
    assert [word % 2**60 for word in words] + last_row == expected
    assert (part[:9], part[-64:]) == (struct.pack("<Bd", 1, SCALE), members[-64:])


@pytest.mark.parametrize("seeded", [True, False])
def test_every_byte_of_a_stored_header_is_checked(tmp_path, seeded):
    saved = saved_by_seal(tmp_path, seeded)
    members = zstandard.decompress(saved[16:])

    def flipped(data, places):
        return [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in places]

    around_the_scale, before_the_seed = [*range(57), *range(65, 97)], range(-81, -64)
    inner = flipped(members, [*around_the_scale, *(before_the_seed if seeded else [])])
    changed = [*flipped(saved, range(16)), *map(saved_as, inner)]
    assert refusals(compact.to_seal, [saved_as(members)]) == 0
    assert refusals(compact.to_seal, changed) == len(changed)


@pytest.mark.parametrize("declared", [2**25, 131_169, None])
def test_a_compression_bomb_is_not_unpacked(declared):
    frame = zstandard.ZstdCompressor(write_content_size=False).compress(bytes(2**25))
    if declared:
        frame = frame[:4] + b"\x80" + frame[5:6] + struct.pack("<I", declared) + frame[6:]
    bomb = saved_as(b"")[:8] + struct.pack("<Q", 16 + len(frame)) + frame
    tracemalloc.start()
    try:
        with pytest.raises(MessageError, match="malformed"):
            decrypted(bomb)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("scale", [0.0, -1.0, 2.0**59, float("inf"), float("nan")])
def test_a_scale_out_of_range_is_refused(scale):
    with pytest.raises(MessageError, match="scale is out of range"):
        decrypted(struct.pack("<Bd", 1, scale) + fresh(1)[0][9:])


def test_fuzzed_ciphertexts(tmp_path):
    for seeded in (True, False):
        saved = saved_by_seal(tmp_path, seeded)
        inside = map(saved_as, mutations(zstandard.decompress(saved[16:]), 150))
        for changed in (mutations(saved, 150), inside, mutations(compact.from_seal(saved), 150)):
            assert refusals(decrypted, changed) > 90


def test_fuzzed_keys():
    assert refusals(seal.Cipher, mutations(KEY, 200)) > 150
    stored = wire.unpack(CLASSIC.to_bytes())
    keys = [wire.pack(stored.kind, stored.header, [key]) for key in mutations(stored.parts[0], 60)]
    assert refusals(ClassicKey.from_bytes, keys) > 45


def test_a_key_of_another_shape_is_refused():
    stored = wire.unpack(CLASSIC.to_bytes())
    [pair] = stored.parts
    with pytest.raises(MessageError, match="malformed"):
        seal.Cipher(bytes(pair))
    with_relin_keys = CLASSIC._context.serialize(save_secret_key=True)
    others = [({}, []), ({}, [KEY]), ({}, [with_relin_keys]), ({"outer": 29}, [pair])]
    others += [({name: value}, [pair]) for name in stored.header for value in ODD_VALUES]
    keys = [wire.pack(stored.kind, stored.header | header, parts) for header, parts in others]
    assert refusals(ClassicKey.from_bytes, keys) == len(keys)


def ckks_upload():
    return sums.pack_upload("ckks", "key", "topic", fresh())


def classic_upload():
    return CLASSIC.encrypt(BLOCK[:4100], 0.25, "topic")


def plain_upload():
    part = safetensors.numpy.save({"w": BLOCK[:4]})
    return sums.pack_upload("none", "", "topic", [part], weight=1.0)


@pytest.mark.parametrize(
    ("new_sum", "new_upload"),
    [
        (lambda: CkksSum(None, None), ckks_upload),
        (lambda: ClassicSum(CLASSIC.parameters, None), classic_upload),
        (lambda: PlainSum(None), plain_upload),
    ],
    ids=["ckks", "ckks-classic", "none"],
)
def test_fuzzed_uploads_leave_no_trace(new_sum, new_upload):
    first, second, third = (wire.unpack(new_upload()) for _ in range(3))
    header, (*head, last) = third.header, third.parts
    bad = [(header, [*head, part]) for part in mutations(last, 60)]
    bad += [(header | {name: value}, third.parts) for name in header for value in ODD_VALUES]
    bad += [(header, []), (header, third.parts * 2)]

    def started():
        total = new_sum()
        total.add(first)
        return total

    expected = started()
    expected.add(second)
    total, refused = started(), []
    for upload in (wire.unpack(wire.pack("upload", *content)) for content in bad):
        if refusals(started().add, [upload]):
            refused.append(upload)
    assert refusals(total.add, refused) == len(refused) > 70
    total.add(second)
    assert total.total() == expected.total()


@pytest.mark.parametrize(
    ("dtype", "size", "weight"), [("BF16", 2, 1.0), ("C64", 8, 1.0), ("F32", 4, -1.0)]
)
def test_a_plain_upload_holds_floats_and_a_weight(dtype, size, weight):
    head = json.dumps({"w": {"dtype": dtype, "shape": [1], "data_offsets": [0, size]}}).encode()
    part = struct.pack("<Q", len(head)) + head + bytes(size)
    with pytest.raises(MessageError):
        PlainSum(None).add(wire.unpack(sums.pack_upload("none", "", "", [part], weight=weight)))


def test_ciphertexts_that_seal_would_not_add_leave_no_trace(tmp_path):
    total = seal.Blocks()
    total.add(fresh())
    before = list(total.save())
    (tmp_path / "sum").write_bytes(compact.to_seal(before[1])[0])
    negated = sealapi.Ciphertext()
    negated.load(seal._context(1), str(tmp_path / "sum"))
    sealapi.Evaluator(seal._context(1)).negate_inplace(negated)
    negated.save(str(tmp_path / "sum"))
    for reason, part in {
        "transparent": (tmp_path / "sum").read_bytes(),
        "not encrypted": struct.pack("<Bd", 2, SCALE) + bytes(122_880),
        "another scale": fresh(1, 2 * SCALE)[0],
    }.items():
        with pytest.raises(MessageError, match=reason):
            total.add([*fresh(1), part])
        assert list(total.save()) == before


@pytest.mark.parametrize(
    ("count", "sites", "size"),
    [(1, 2, 61_577), (1, 16, 62_473), (1, 17, 122_889), (4, 4, 61_705), (5, 4, 122_889)],
)
def test_a_small_total_carries_seeds_in_place_of_its_second_half(count, sites, size):
    total, blocks = seal.Blocks(), [BLOCK * (1 + index) for index in range(count)]
    for _ in range(sites):
        total.add(list(CIPHER.encrypt(blocks, SCALE)))
    for part, block in zip(total.save(), blocks, strict=True):
        assert len(part) == size == compact.total_bytes(count, sites)
        np.testing.assert_allclose(decrypted(part), sites * block, atol=1e-4)


def test_seeds_cannot_multiply_the_receivers_work():
    [part] = fresh(1)
    with pytest.raises(MessageError, match="wrong size"):
        decrypted(part + 40 * part[-64:])
    with pytest.raises(MessageError, match="not a site's own"):
        CkksSum(None, None).of([sums.pack_upload("ckks", "key", "topic", [part + part[-64:]])])


def test_fuzzed_classic_totals():
    total = wire.unpack(ClassicSum(CLASSIC.parameters, None).of(classic_upload() for _ in "ab"))
    changed = (wire.pack("total", total.header, [part]) for part in mutations(total.parts[0], 200))
    assert refusals(CLASSIC.decrypt, changed) > 150
    again = sums.pack_upload("ckks-classic", "", "topic", total.parts, share=0.5)
    with pytest.raises(MessageError, match="wrong size"):
        ClassicSum(CLASSIC.parameters, None).add(wire.unpack(again))


@pytest.mark.parametrize(("system", "used"), [("Windows", "Temp"), ("Darwin", "Zoë 山田")])
def test_a_temporary_folder_whose_name_is_not_ascii(monkeypatch, tmp_path, system, used):
    for name in ("Temp", "Zoë 山田"):
        (tmp_path / name).mkdir()
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "Zoë 山田"))
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path))
    for part in CIPHER.encrypt([BLOCK], SCALE):
        assert [file.parts[-3] for file in tmp_path.rglob("ciphertext")] == [used]
        np.testing.assert_allclose(decrypted(part), BLOCK, atol=1e-5)
