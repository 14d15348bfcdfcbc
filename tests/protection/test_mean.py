"""The encrypted mean through the public calls, against the float64 mean."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from helpers import PACKED, encrypt_all, encrypted_mean, exact_mean, relative_error
from hypothesis import given
from hypothesis import strategies as st

import sealfed
from sealfed import Layout, PrecisionError, UpdateError, add
from sealfed.base import parallel, wire
from sealfed.protection import masks
from sealfed.protection.ckks import masked_channel, pool, seal
from sealfed.protection.encoding import lanes
from sealfed.protection.requests import SumRequest

SHAPES = {
    "normal": lambda random, size: random.standard_normal(size),
    "heavy tails": lambda random, size: random.standard_cauchy(size),
    "constant": lambda random, size: np.full(size, random.standard_normal()),
    "sparse": lambda random, size: random.standard_normal(size) * (np.arange(size) % 997 == 0),
}


@given(
    seed=st.integers(0, 2**32),
    sites=st.integers(2, 24),
    size=st.sampled_from([1, 300, 9_000, 24_000, PACKED]),
    lr=st.sampled_from([1e-6, 1e-4, 1e-2, 1.0]),
    shape=st.sampled_from(sorted(SHAPES)),
    spread=st.sampled_from([1, 100, 1e6]),
)
def test_mean_is_within_one_percent(key, seed, sites, size, lr, shape, spread):
    random = np.random.default_rng(seed)
    values = [(lr * SHAPES[shape](random, size)).astype(np.float32) for _ in range(sites)]
    weights = (spread ** random.random(sites)).tolist()
    layout, uploads = encrypt_all(key, [{"w": value} for value in values], weights)
    mean, exact = key.decrypt(add(uploads), layout)["w"], exact_mean(values, weights)

    assert relative_error(mean, exact) < 0.01
    assert mean @ exact / (exact @ exact) == pytest.approx(1, abs=0.01)
    half_steps = sites * max(piece.step for piece in layout.pieces) / sum(weights) / 2
    assert np.abs(mean - exact).max() <= half_steps + np.abs(exact).max() * 2**-23


@pytest.mark.parametrize(("lr", "alike"), [(1e-6, False), (1.0, True)])
def test_a_thousand_sites(key, lr, alike):
    random = np.random.default_rng(0)
    common = random.standard_normal(20_000)
    values = [lr * (common if alike else random.standard_normal(20_000)) for _ in range(1000)]
    mean = encrypted_mean(key, [{"w": value} for value in values], [1] * 1000)
    assert relative_error(mean["w"], exact_mean(values, None)) < 0.01


@pytest.mark.parametrize("left", [1e-2, 1e-4, 1e-7])
def test_updates_that_nearly_cancel_get_wider_digits(key, left):
    large, small = np.random.default_rng(1).standard_normal((2, PACKED))
    values = [large, left * small - large]
    mean = encrypted_mean(key, [{"w": value} for value in values], [1, 1])
    assert relative_error(mean["w"], exact_mean(values, None)) < 0.01


def test_updates_that_cancel_wholly_stay_under_the_floor(key):
    first, second = np.random.default_rng(2).standard_normal((2, PACKED))
    mean = encrypted_mean(key, [{"w": first}, {"w": second}, {"w": -first - second}], [1, 1, 1])
    assert np.abs(mean["w"]).max() < 4e-9


@pytest.mark.parametrize("alike", [False, True])
def test_the_measured_error_is_the_real_one(key, alike):
    values = np.random.default_rng(3).standard_normal((20, PACKED))
    values = values[[0] * 20] if alike else values
    layout, uploads = encrypt_all(key, [{"w": value} for value in values], [1] * 20)
    decoded = key.coder.decode(add(uploads), layout)
    real = relative_error(decoded.mean["w"], exact_mean(values, None))
    assert decoded.error == pytest.approx(real, rel=0.2)


@pytest.mark.parametrize("sites", [20, 1280, 10_000])
def test_full_lanes_stay_exact_under_the_noise_of_the_most_sites(sites):
    """Adding one ciphertext to itself r times gives the noise of r² sites."""
    cipher, repeats = seal.Cipher(seal.generate_key()), int(np.ceil(sites**0.5))
    full = np.full(lanes.PER_BLOCK, (2.0 ** (lanes.Width.unmasked(sites).bits - 1) - 1) // repeats)
    [part] = cipher.encrypt(lanes.to_blocks([full], len(full), ""), lanes.scale(sites))
    total = seal.Blocks()
    for _ in range(repeats):
        total.add([part])
    [found] = lanes.from_blocks(cipher.decrypt(total.save()), repeats, "")
    assert np.array_equal(found, repeats * full)


@pytest.mark.parametrize("values", [[2.1] * 4096, [2.1] * PACKED, [500.0]], ids=len)
def test_constant_blocks_do_not_wrap(key, values):
    mean = encrypted_mean(key, [{"w": np.array(values)}] * 2, [1, 1])
    np.testing.assert_allclose(mean["w"], values, rtol=1e-4)


def test_each_tensor_has_its_own_range(key):
    update = {"large": np.tile([1e6, -1e6], PACKED // 4), "small": np.full(PACKED // 2, 1e-6)}
    mean = encrypted_mean(key, [update, update], [1, 2])
    for name in update:
        np.testing.assert_allclose(mean[name], update[name], rtol=1e-4)


def test_two_hundred_rounds_do_not_drift(key):
    truth = values = np.random.default_rng(4).standard_normal(20_000)
    for _ in range(200):
        values = encrypted_mean(key, [{"w": values}] * 2, [1, 3])["w"]
    assert values @ truth / (truth @ truth) == pytest.approx(1, abs=1e-4)
    assert np.abs(values - truth).max() < 1e-3


def test_counts_from_one_to_a_million(key):
    weights = np.geomspace(1, 1e6, 50).round()
    values = [np.array([0.5, 9, -20]) * (1 + site / 50) for site in range(50)]
    mean = encrypted_mean(key, [{"w": value} for value in values], weights)
    np.testing.assert_allclose(mean["w"], exact_mean(values, weights), rtol=1e-9)


def test_zero_counts_and_zero_tensors(key):
    updates = [{"w": np.array([1.0, 2.0]), "z": np.zeros(3)}, {"w": [3.0, -4.0], "z": np.zeros(3)}]
    mean = encrypted_mean(key, updates, [0, 10])
    np.testing.assert_allclose(mean["w"], [3, -4], rtol=1e-12)
    assert mean["z"].tobytes() == np.zeros(3).tobytes()
    with pytest.raises(UpdateError, match="weight 0"):
        Layout.fit(updates, [0, 0])


@pytest.mark.parametrize("size", [1e-45, 1e-30, 3e38])
def test_the_whole_range_of_float32(key, size):
    updates = [{"w": np.array([size, -size], np.float32)}] * 2
    for weights in ([1e-15, 1e-15], [1e15, 1e15]):
        ranges = add(key.encrypt_ranges(u, w) for u, w in zip(updates, weights, strict=True))
        layout, uploads = encrypt_all(key, updates, weights, key.decrypt_ranges(ranges, updates[0]))
        np.testing.assert_allclose(key.decrypt(add(uploads), layout)["w"], updates[0]["w"], 1e-2)


def test_many_small_tensors_share_one_ciphertext_of_known_size(key):
    update = {f"t{index}": np.full(10, index, np.float32) for index in range(300)}
    layout, uploads = encrypt_all(key, [update] * 2, [1, 1])
    assert layout.ciphertexts == len(wire.unpack(uploads[0]).parts) == 1
    assert 0.99 * layout.upload_bytes < len(uploads[0]) <= layout.upload_bytes


def test_lengths_around_a_full_block(key, capfd):
    def count(size):
        return Layout.fit([{"w": np.ones(size)}] * 2).ciphertexts

    full = 3 * (lanes.PER_BLOCK - 15 - 1 - 256)
    assert (count(full), count(full + 1)) == (1, 2)
    for size in [0, 1, *(edge + off for edge in (8192, full, 24_576) for off in (-1, 0, 1))]:
        update = {"w": np.linspace(1, 2, size), "none": np.empty((0, 3)), "one": np.float64(2)}
        mean = encrypted_mean(key, [update] * 2, [1, 1])
        assert [value.shape for value in mean.values()] == [(size,), (0, 3), ()]
        np.testing.assert_allclose(mean["w"], update["w"], rtol=1e-4)
    assert capfd.readouterr() == ("", "")


def test_a_million_values_cost_under_2_8_bytes_up_and_8_4_both_ways(key):
    values = np.random.default_rng(5).standard_normal((2, 10**6), np.float32)
    _, uploads = encrypt_all(key, [{"w": value} for value in values], [1, 1])
    assert len(uploads[0]) < 2.8e6
    assert len(uploads[0]) + len(add(uploads)) < 8.4e6


def test_batch_norm_statistics(key):
    states = []
    for counter, variances in ((500, [0.0, 50.0]), (700, [0.0, 30.0])):
        layer = torch.nn.BatchNorm1d(2)
        layer.num_batches_tracked += counter
        layer.running_var.copy_(torch.tensor(variances))
        states.append(layer.state_dict())
    mean = encrypted_mean(key, states, [1, 1])
    torch.testing.assert_close(mean["num_batches_tracked"], torch.tensor(600))
    assert mean["running_var"].tolist() == [0, 40]


def test_each_tensor_returns_in_its_own_type_rounded_once(key):
    """The exact means lie just above a tie, and a cast through float32 would land on it."""
    steps = {torch.bfloat16: 2.0**-7, torch.float16: 2.0**-10, torch.float32: 2.0**-23}
    updates = [
        {str(kind): torch.tensor([1 + up * step], dtype=kind) for kind, step in steps.items()}
        for up in (0, 1)
    ]
    mean = encrypted_mean(key, updates, [1, 1 + 2.0**-18])
    for kind, step in steps.items():
        assert mean[str(kind)].dtype == kind
        assert mean[str(kind)].item() == 1 + step


def test_tensors_as_frameworks_hand_them_over(key):
    base = torch.arange(12.0).reshape(3, 4)
    first = {"t": base.T.requires_grad_(), "flag": torch.tensor([True, False])}
    second = {"flag": np.array([True, False]), "t": 3 * base.T.numpy()}
    mean = encrypted_mean(key, [first, second], [1, 1])
    torch.testing.assert_close(mean, {"t": 2 * base.T, "flag": first["flag"]})


def test_the_same_updates_give_the_same_bits_under_any_key():
    updates = [{"w": v * (v > 0)} for v in np.random.default_rng(6).standard_normal((3, PACKED))]
    means = [encrypted_mean(sealfed.SecretKey.generate(), updates, [1, 2, 3]) for _ in range(2)]
    assert means[0]["w"].tobytes() == means[1]["w"].tobytes()


@pytest.mark.parametrize("heavy", [2, 1e6])
def test_the_mean_is_over_those_that_arrived(key, heavy):
    layout, uploads = encrypt_all(key, [{"w": [1.0]}, {"w": [2.0]}, {"w": [4.0]}], [1, 1, heavy])
    assert key.decrypt(add(uploads[:2]), layout)["w"] == pytest.approx(1.5, rel=1e-6)
    with pytest.raises(sealfed.FederationError, match="never released"):
        add(uploads[:1])


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("heavy", [1e9, 1e15])
def test_a_heavy_absentee_gives_an_error_not_a_wrong_mean(key, heavy, dtype):
    updates = [{"w": np.full(PACKED, value, dtype)} for value in (1, 3, 4)]
    layout, uploads = encrypt_all(key, updates, [1, 1, heavy])
    with pytest.raises(PrecisionError, match="2 of the layout's 3 sites"):
        key.decrypt(add(uploads[:2]), layout)


def test_sites_agree_on_a_layout_without_meeting(key):
    values, weights = np.random.default_rng(7).standard_normal((3, PACKED)), [5, 1, 2]
    sites = [({"w": value}, weight) for value, weight in zip(values, weights, strict=True)]
    ranges = add(key.encrypt_ranges(*site, topic="round 1") for site in sites)
    layouts = [key.decrypt_ranges(ranges, like=update) for update, _ in sites]
    total = add(key.encrypt(u, layout, w) for (u, w), layout in zip(sites, layouts, strict=True))
    mean = key.decrypt(total, Layout.from_bytes(layouts[0].to_bytes()))
    assert relative_error(mean["w"], exact_mean(values, weights)) < 1e-3


@given(st.lists(st.lists(st.floats(-1e40, 1e40), min_size=3, max_size=3), min_size=2, max_size=5))
def test_small_sums_are_exact(key, rows):
    total = add(key.coder.encode_numbers(SumRequest(row), "") for row in rows)
    exact = [float(sum(map(Fraction, column))) for column in zip(*rows, strict=True)]
    found = key.coder.decode_numbers(total, np.zeros(3, bool))
    assert found == pytest.approx(exact, rel=1e-15, abs=1e-60)


def test_values_that_the_layout_was_not_made_for_are_refused(key):
    updates = [{"w": np.ones(4)}, {"w": np.ones(4)}]
    layout = Layout.fit(updates)
    with pytest.raises(UpdateError, match='"w" times its weight reaches 3'):
        key.encrypt({"w": np.full(4, 3.0)}, layout)
    # Each of these fits alone, and together they would overflow a digit.
    _, uploads = encrypt_all(key, updates, [2, 2], layout)
    with pytest.raises(UpdateError, match="together exceed the layout"):
        key.decrypt(add(uploads), layout)
    _, uploads = encrypt_all(key, updates * 2, [0.1] * 4, layout)
    with pytest.raises(UpdateError, match="4 uploads, but the layout was made for 2"):
        key.decrypt(add(uploads), layout)


@pytest.mark.parametrize(
    ("second", "weight", "message"),
    [
        ({"w": [np.nan, 1.0]}, 1, r'updates\[1\]: "w" holds NaN'),
        ({"w": [-np.inf, 1.0]}, 1, "NaN or infinity"),
        ({"w": [1e39, 1.0]}, 1, "the limit is 3.4e"),
        ({"w": [1.0]}, 1, r"float64\[1\] in this update, but float64\[2\]"),
        ({"v": [1.0, 1.0]}, 1, '"v" is float64.2. in this update, but missing'),
        ({"w": [1j, 1j]}, 1, "Only real numbers"),
        ([1.0, 1.0], 1, "must be a dict"),
        ({"w": [1.0, 1.0]}, -1, "A weight must be"),
        ({"w": [1.0, 1.0]}, float("nan"), "A weight must be"),
    ],
)
def test_bad_updates_are_named(second, weight, message):
    with pytest.raises(UpdateError, match=message):
        Layout.fit([{"w": [1.0, 1.0]}, second], [1, weight])


def test_blocks_that_other_processes_encrypt_and_decrypt_give_the_same_mean(key, monkeypatch):
    monkeypatch.setattr(parallel, "_TASK_BYTES", 2**18)  # The ring goes round several times.
    updates = [{"w": np.random.default_rng(n).normal(size=500_000)} for n in range(2)]
    layout, uploads = encrypt_all(key, updates, [1, 2])
    alone, used = key.decrypt(sealfed.add(uploads), layout)["w"], []
    monkeypatch.setattr(pool, "workers", lambda blocks: used.append(blocks) or 2)
    _, uploads = encrypt_all(key, updates, [1, 2], layout)
    assert np.array_equal(key.decrypt(sealfed.add(uploads), layout)["w"], alone)
    assert used == [21] * 4
    with pytest.raises(sealfed.UpdateError, match="the layout allows"):
        key.encrypt(updates[0], layout, weight=100)


@pytest.mark.parametrize("sites", masked_channel.LANE_BITS)
def test_masked_lanes_keep_their_margins_with_the_most_sites(sites):
    """Adding r copies of each of k ciphertexts gives the noise and the size of k·r² sites."""
    cipher, random = seal.Cipher(seal.generate_key()), np.random.default_rng(0)
    bits, scale = masked_channel.LANE_BITS[sites], 2.0 ** masked_channel.SCALE_BITS[sites]
    repeats = int((sites / 40) ** 0.5)
    blocks = random.integers(
        -(2 ** (bits - 1)), 2 ** (bits - 1), (sites // repeats**2, seal.DEGREE)
    )
    total = seal.Blocks()
    for part in cipher.encrypt(blocks.astype(np.float64), scale):
        for _ in range(repeats):
            total.add([part])
    [found], exact = cipher.decrypt(total.save()), repeats * blocks.sum(0)
    assert np.array_equal(np.rint(found), exact)
    assert 0.5 / np.std(found - exact) > 8
    assert 2.0**59 / (np.std(exact) * scale / 64) > 13


@pytest.mark.parametrize("members", [2, 33, 34, 1000])
def test_each_site_pairs_with_at_most_32_who_pair_with_it(members):
    pairs = {(one, other) for one in range(members) for other in masks.neighbours(one, members)}
    assert pairs == {(other, one) for one, other in pairs}
    assert len(pairs) == members * min(32, members - 1)
