"""ckks-classic: the paper's parameters, their gain and their limits."""

import numpy as np
import pytest
import tenseal
from helpers import exact_mean, federated_mean

from sealfed import Config, ConfigError, FederationError
from sealfed.base import wire
from sealfed.protection.ckks.classic_key import ClassicKey, ClassicSum, Parameters


def one_round(key, values):
    total = ClassicSum(key.parameters, None)
    for share in (0.25, 0.75):
        total.add(wire.unpack(key.encrypt(values, share, "")))
    return key.decrypt(total.total())


def test_the_weighted_mean(capfd):
    values, weights = np.random.default_rng(0).normal(0, 0.05, (3, 9000)), [1, 2, 1e3]
    mean, _ = federated_mean([{"w": value} for value in values], weights, "ckks-classic")
    assert np.abs(mean["w"] - exact_mean(values, weights)).max() < 1e-3
    assert capfd.readouterr() == ("", "")


def test_uploads_are_stock_vectors_and_the_server_has_no_secret():
    key = ClassicKey.generate(Parameters(28, 26))
    secret = bytes(wire.unpack(key.to_bytes()).parts[0])
    [part] = wire.unpack(key.encrypt(np.array([0.5, -1.0]), 1.0, "")).parts
    vector = tenseal.ckks_vector_from(tenseal.context_from(secret), bytes(part))
    assert vector.decrypt() == pytest.approx([0.5, -1.0], abs=1e-3)
    assert not ClassicSum(key.parameters, None)._context.has_secret_key()


@pytest.mark.parametrize("values", [[2.1] * 4096, [500.0], [1e6, -1e6, 1e-6]], ids=len)
def test_values_that_would_wrap_are_refused(values):
    with pytest.raises(FederationError, match=r"can wrap from 1\.98.*protection\.outer"):
        federated_mean([{"w": np.array(values)}] * 2, [1, 1], "ckks-classic")


@pytest.mark.parametrize("values", [[1.97] * 4096, [500.0] + [0.0] * 4095], ids=max)
def test_values_that_cannot_wrap_are_not(values):
    mean, _ = federated_mean([{"w": np.array(values)}] * 2, [1, 1], "ckks-classic")
    np.testing.assert_allclose(mean["w"], values, atol=1e-3)


def test_as_published_wraps_in_silence():
    updates = [{"w": np.full(4096, 2.1)}] * 2
    mean, _ = federated_mean(updates, [1, 1], "ckks-classic", as_published=True)
    np.testing.assert_allclose(mean["w"], -1.9, atol=0.01)


@pytest.mark.parametrize(("inner", "gain"), [(18, 1.600), (22, 1.028), (26, 1.00098)])
@pytest.mark.parametrize("as_published", [False, True])
def test_the_rescale_gain(inner, gain, as_published):
    truth = np.random.default_rng(1).normal(0, 30, 4096)
    settings = {"outer": 40, "inner": inner, "as_published": as_published}
    mean, _ = federated_mean([{"w": truth}] * 2, [1, 3], "ckks-classic", **settings)
    slope = mean["w"] @ truth / (truth @ truth)
    assert slope == pytest.approx(gain if as_published else 1, abs=4e-4)


def test_two_hundred_rounds_do_not_drift():
    key = ClassicKey.generate(Parameters(28, 26))
    truth = values = np.random.default_rng(2).normal(0, 0.5, 4096)
    for _ in range(200):
        values = one_round(key, values)
    assert values @ truth / (truth @ truth) == pytest.approx(1, abs=5e-4)


@pytest.mark.parametrize(
    ("outer", "inner", "message"),
    [
        (26, 26, "inner < outer"),
        (26, 28, "inner < outer"),
        (61, 40, "<= 60"),
        (40, 12, "no primes"),
    ],
)
def test_bad_primes_are_refused_before_any_key_is_made(outer, inner, message, monkeypatch):
    monkeypatch.delattr(tenseal, "context")
    with pytest.raises(ConfigError, match=message):
        Config(protection={"name": "ckks-classic", "outer": outer, "inner": inner})
