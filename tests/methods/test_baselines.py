"""The methods that the papers compare with, each against its definition."""

import math
import struct
from itertools import permutations

import numpy as np
import pytest
import tiny
import torch
from helpers import Network, blobs, config, same, small_net
from test_lora import Federation, everywhere
from test_methods import by_hand, numbers
from torch import nn

import sealfed
from sealfed import ConfigError
from sealfed.base import wire
from sealfed.base.lowrank import A, B
from sealfed.learning.pretrained import lora_state
from sealfed.protection import plaintext
from sealfed.protection.selective import budgets, negotiation


def federation(llama, method, fake=None, rounds=1, fault=None, **settings):
    chosen = tiny.settings(llama, method, rounds=rounds)
    chosen["method"] |= settings
    return Federation(chosen, fault, fake)


def in_clear(network, kind, step):
    messages = map(wire.unpack, network.seen)
    return [plaintext.read(m) for m in messages if (m.kind, m.header.get("scheme")) == (kind, step)]


def padded_mean(ends, weights, name):
    shape = np.max([end[name].shape for end in ends], 0)
    each = [np.pad(end[name], [(0, n) for n in shape - end[name].shape]) for end in ends]
    return np.average(each, 0, weights)


@pytest.mark.parametrize("each", [3, [1, 3, 6]])
def test_she_lora_gives_the_truncated_svd_of_the_mean_product(llama, each):
    federation(llama, "she-lora", rounds=2, budgets=each).assert_near_best()


def test_under_she_lora_each_site_hides_its_own_prefix_of_one_list(llama):
    def marked(site, start):
        return {name: torch.rand_like(tensor) + 1 for name, tensor in start.items()}

    run = federation(llama, "she-lora", marked, budgets=[1, 3, 6])
    run.run(0)
    hidden = []
    for upload, (_, _, _, end) in zip(
        in_clear(run, "upload", "clear/svd"), run.trainings, strict=True
    ):
        name = min(name for name in end if name.endswith(A))
        hidden.append(
            {j for j, value in enumerate(end[name][0].numpy()) if value not in upload[name]}
        )
    assert list(map(len, hidden)) == [1, 3, 6]
    assert hidden[0] < hidden[1] < hidden[2]


def test_she_loras_list_by_hand():
    # The site with one place gets its best column. Of the two with three, taking 2 and 4 covers
    # two thirds of each, and leaves a tenth of either's score in clear.
    offers = [
        np.array([[1], [50], [100]]),
        np.array([[2, 1, 3], [90, 40, 10], [60, 30, 10]]),
        np.array([[4, 1, 5], [80, 45, 20], [60, 30, 10]]),
    ]
    for order in permutations(offers):
        assert budgets.agree(order) == [1, 2, 4]
    assert budgets.merit([1, 2, 4], [o.T.tolist() for o in offers[1:]]) == pytest.approx(
        2 / 3 - 0.1
    )


def test_maskcrypts_server_takes_each_sites_best_in_turn():
    proposals = [np.array([1, 7, 2, 3]), np.array([7, 9, 8, 5])]
    assert negotiation.interleaved(proposals).tolist() == [1, 2, 7, 9]


@pytest.mark.parametrize("protection", ["ckks", "ckks-classic", "none"])
def test_maskcrypt_on_a_whole_model_is_fedavg(protection):
    found, expected = (
        sealfed.run(config(method, how), model=small_net, sites=blobs()).state_dict()
        for method, how in (("maskcrypt", protection), ("fedavg", "none"))
    )
    torch.testing.assert_close(found, expected, atol=1e-3 if "-" in protection else 1e-6, rtol=0)


def test_maskcrypt_ranks_by_gradient_times_the_way_from_what_the_server_saw():
    # One step from 0 at a rate of 0.1 gives w = 0.1·x, and then the gradient is (w·x - 1)·x.
    # So gradient · (0 - w) is (1 - w·x)·0.1·x², which is largest for the third input.
    inputs = torch.tensor([[0.1, -0.2, 0.9, 0.4]])

    def model():
        layer = nn.Linear(4, 1, bias=False)
        nn.init.zeros_(layer.weight)
        return layer

    settings = sealfed.Config(
        rounds=1, method={"name": "maskcrypt", "hidden_share": 0.5}, train={"lr": 0.1}
    )
    sites = dict.fromkeys("ab", ((inputs, torch.ones(1, 1)), None))
    run = Network(
        settings, model=model, sites=sites, loss=lambda out, y: ((out - y) ** 2).mean() / 2
    )
    result = run.run(0)
    assert in_clear(run, "upload", "clear/mask")[0]["places"].tolist() == [2, 3]
    assert in_clear(run, "upload", "clear/mean")[0]["values"] == pytest.approx([0.01, -0.02])
    assert struct.pack("<f", result.state_dict()["weight"][0, 2]) not in b"".join(run.seen)
    exposed = result.states["a"].shared["maskcrypt/exposed"]
    assert exposed.tolist() == pytest.approx([0.01, -0.02, 0, 0])
    assert result.state_dict()["weight"][0].tolist() == pytest.approx([0.01, -0.02, 0.09, 0.04])


def test_maskcrypt_averages_padded_factors(llama):
    run = federation(llama, "maskcrypt", hidden_share=0.1)
    result = run.run(0)
    _, weights, _, ends = zip(*run.trainings, strict=True)
    for name in ends[0]:
        assert result.tensors()[name].numpy() == pytest.approx(
            padded_mean(ends, weights, name), abs=1e-5
        )
    assert result.summary["figures"]["actual_ratio"] == pytest.approx(0.1, abs=1e-3)


def test_hetlora_weighs_padded_factors_by_the_norm_of_their_product(llama):
    run = federation(llama, "hetlora")
    result, ends = run.run(0), [end for *_, end in run.trainings]
    norms = [math.hypot(*map(np.linalg.norm, tiny.dense(end).values())) for end in ends]
    for name, tensor in result.tensors().items():
        assert tensor.numpy() == pytest.approx(padded_mean(ends, norms, name), abs=1e-5)
    assert same(result.tensors("north"), lora_state.cut(result.tensors(), 2))


def test_hetlora_prunes_a_rank_whose_tail_shrinks(llama):
    def shrinking_at_west(site, start):
        rank, is_first = (
            lora_state.rank(start),
            not any(start[n].any() for n in start if n.endswith(B)),
        )
        size = 1 if is_first else 0.01 if site == "west" else 2
        return everywhere(start, size * np.eye(rank), np.eye(rank))

    result = federation(llama, "hetlora", shrinking_at_west, rounds=2, decay=0.5).run(0)
    assert [lora_state.rank(result.tensors(site)) for site in tiny.COLOURS] == [2, 4, 3]


def test_hetloras_penalty_falls_on_the_last_ranks(llama):
    def halves(penalty):
        run = federation(llama, "hetlora", decay=0.5, penalty=penalty)
        run.run(0)
        b = torch.cat([tensor for name, tensor in run.trainings[-1][3].items() if name.endswith(B)])
        return b[:, :3].norm().item(), b[:, 3:].norm().item()

    (head, tail), (pressed_head, pressed_tail) = halves(0.0), halves(100.0)
    assert pressed_tail < 0.5 * tail
    assert pressed_head == pytest.approx(head, rel=0.05)


def test_ffa_lora_never_moves_a_and_its_mean_is_exact(llama):
    run = federation(llama, "ffa-lora")
    result, (_, weights, _, ends) = run.run(0), zip(*run.trainings, strict=True)
    for name, product in tiny.dense(result.tensors()).items():
        assert torch.equal(result.tensors()[name + A], run.study.start.shared[name + A])
        mean = np.average([tiny.dense(end)[name] for end in ends], 0, weights)
        assert np.abs(product - mean).max() < 1e-4 * np.abs(mean).max()
    assert result.summary["shared_values"] == 3 * 6 * (32 + 8)


@pytest.mark.parametrize("method", ["she-lora", "maskcrypt", "hetlora", "ffa-lora"])
def test_an_adapter_method_learns_and_is_resumed_where_it_was(llama, tmp_path, method):
    def run(rounds, **options):
        settings = tiny.settings(llama, method, rounds=rounds) | {"fraction": 0.7}
        return sealfed.run(settings, sites=tiny.colour_sites(), **options)

    run(1, out=tmp_path)
    resumed, unbroken = run(2, out=tmp_path, resume=True), run(2)
    assert all(
        same(resumed.tensors(site), unbroken.tensors(site)) for site in (None, *tiny.COLOURS)
    )
    assert resumed.summary["global"]["loss"] < resumed.summary["base"]["loss"]


def test_nbafl_clips_each_model():
    # The sites train to 1 and 3, and the second is clipped to 2.
    assert numbers(by_hand("nbafl", rounds=1, clip=2.0, nominal_epsilon=1e9)) == [1.75] * 3


def test_nbafls_noise_is_the_papers_and_its_epsilon_is_not():
    settings = {"name": "nbafl", "clip": 100.0, "nominal_epsilon": 50.0, "exposures": 2}
    sites = {
        name: ((torch.zeros(n, 200), torch.zeros(n).long()), None)
        for name, n in (("a", 30), ("b", 10))
    }

    def model():
        layer = nn.Linear(200, 200, bias=False)
        nn.init.zeros_(layer.weight)
        return layer

    result = sealfed.run({"rounds": 1, "method": settings}, model=model, sites=sites)
    sigma = math.sqrt(2 * math.log(1.25e5)) * 2 * (2 * 100 / 10) / 50
    assert result.summary["figures"]["sigma"] == pytest.approx(sigma)
    spread = result.state_dict()["weight"].std().item()
    assert spread == pytest.approx(sigma * math.hypot(0.75, 0.25), rel=0.03)
    # For a Gaussian mechanism of multiplier z, the privacy loss has a mean of 1 / 2z².
    assert result.summary["privacy"]["epsilon"] > 1 / (2 * (sigma / 200) ** 2) > 20 * 50


def test_budgets_that_do_not_fit_the_sites(llama):
    with pytest.raises(ConfigError, match='has no budget for the site "west"'):
        federation(llama, "she-lora", budgets={"north": 1, "south": 2})
