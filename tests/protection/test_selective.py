"""The steps of CKA-LoRA, on cases that can be worked by hand."""

import math

import numpy as np
import pytest
import tiny
import torch
import transformers
from helpers import settled
from hypothesis import given
from hypothesis import strategies as st

from sealfed import Config
from sealfed.learning.language import calibration
from sealfed.protection.selective import negotiation, scores
from sealfed.protection.selective.order_preserving import OrderPreservingEncoder


def test_cka_by_hand():
    # U-centred, the Gram matrix of four tokens has one value for each way to pair them off:
    # (2, -1, -1) / 6 for x and (-1, 2, -1) / 6 for y. Their cosine is -3 / 6.
    x, y = np.array([[1.0], [1], [0], [0]]), np.array([[1.0], [0], [1], [0]])
    turned = 5 + x * [3, -4]
    expected = [[1, -0.5, 1], [-0.5, 1, -0.5], [1, -0.5, 1]]
    similarity = scores.cka([x, y, turned])
    np.testing.assert_allclose(similarity, expected)
    np.testing.assert_allclose(scores.importance(similarity, 2), np.exp([-0.5, 1, -0.5]))


def test_cka_meets_the_plain_formula_with_many_tokens_and_has_no_bias_with_few():
    x, noise = np.random.default_rng(0).normal(size=(2, 1500, 4))
    x, y = x - x.mean(0), x + noise - (x + noise).mean(0)
    plain = np.linalg.norm(y.T @ x) ** 2 / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y)
    assert scores.cka([x, y])[0, 1] == pytest.approx(plain, abs=0.005)
    unrelated = np.random.default_rng(0).normal(size=(2, 40, 500))
    assert abs(scores.cka(unrelated)[0, 1]) < 0.1


def test_cka_of_a_constant_layer_or_three_tokens_is_finite():
    assert scores.cka([np.ones((5, 2)), np.eye(5, 2)])[0, 1] == 0
    assert scores.cka([np.eye(3), np.eye(3)])[0, 1] == 0


def test_wanda_by_hand():
    inputs = np.array([[3, 0, 1], [4, 2, 0]])
    found = scores.wanda(np.array([[1, -2, 0], [-1, 4, 3]]), np.linalg.norm(inputs, axis=0))
    assert found.tolist() == [2 * 5, 6 * 2, 3 * 1]


def test_quotas_by_hand():
    sites = [np.array([1.0, 0.4, 0.01]), np.array([0.6, 0.4, 0.01])]
    assert negotiation.quotas(sites, 10).tolist() == [10, 5, 1]
    assert negotiation.quotas(sites, 0).tolist() == [0, 0, 0]


PROPOSALS = [
    [(1, 90), (2, 80), (7, 10)],
    [(3, 50), (7, 40), (4, 30)],
    [(5, 20), (7, 15), (6, 5)],
]


@pytest.mark.parametrize(
    ("shares", "chosen"),
    [
        ([1, 1, 1], [7, 1, 2]),
        ([1, 0, 2], [7, 1, 3]),
        ([0, 1, 0], [1, 2, 3]),
        ([0, 0, 1], [1, 3, 5]),
        ([1, 0, 0], [7, 1, 2]),  # Only 7 is common, so the highest scores get the other places.
    ],
)
def test_negotiation_by_hand(shares, chosen):
    assert negotiation.negotiate(PROPOSALS, shares) == chosen
    assert negotiation.negotiate(PROPOSALS[::-1], shares) == chosen
    assert negotiation.union(PROPOSALS) == [1, 2, 3, 4, 5, 6, 7]


@given(st.integers(2, 5), st.integers(0, 12), st.tuples(*[st.integers(1, 3)] * 3), st.data())
def test_the_disguise_does_not_change_the_outcome(sites, quota, shares, data):
    random = np.random.default_rng(data.draw(st.integers(0, 999)))
    disguise = OrderPreservingEncoder(random.bytes(32), 12)
    values = np.sort(2.0 ** random.integers(-20, 20, (sites, quota)))[:, ::-1]
    columns = [random.permutation(12)[:quota] for _ in range(sites)]
    clear = [list(zip(*pair, strict=True)) for pair in zip(columns, values, strict=True)]
    hidden = [
        list(zip(disguise.columns(c), disguise.scores(v), strict=True))
        for c, v in zip(columns, values, strict=True)
    ]
    chosen = negotiation.negotiate(clear, shares)
    assert len(set(chosen)) == len(chosen) == quota
    agreed = np.array(negotiation.negotiate(hidden, shares), int)
    assert disguise.true_columns(agreed).tolist() == chosen


def test_another_key_gives_another_disguise():
    first, second = (OrderPreservingEncoder(bytes([byte]) * 32, 500) for byte in (1, 2))
    assert (first.columns(np.arange(500)) == second.columns(np.arange(500))).sum() < 10
    ladder = np.array([0, 1e-9, 1, 1.01, math.inf])
    assert (np.diff(first.scores(ladder)) > 0).all()
    assert not set(first.scores(ladder)) & set(second.scores(ladder))


def test_calibration_sees_what_the_model_computes_without_the_first_token(llama):
    study = settled(Config(**tiny.settings(llama, "cka-lora")), sites=tiny.colour_sites(1))
    data = study.sites["north"].train
    seen = calibration.observe(study.trainer, study.start.shared, data, 8)
    model = transformers.AutoModel.from_pretrained(llama)
    with torch.no_grad():
        states = model(data.batch(torch.arange(1))[0], output_hidden_states=True).hidden_states
        inputs = model.layers[1].input_layernorm(states[1])[0, 1:]
    name = "model.layers.1.self_attn.v_proj"
    np.testing.assert_allclose(seen.input_norms[name], inputs.norm(dim=0), rtol=1e-4)
    np.testing.assert_allclose(seen.outputs[seen.block_of[name]], states[2][0, 1:], atol=1e-4)
