"""Each method against a case worked by hand, and models with awkward state.

The model is one number, w, which starts at 0. Site a has one example with target 2, and site b
three with target 6. The loss is (w - target)² / 2 and the learning rate 0.5, so a step takes w
halfway to the target.
"""

import copy

import numpy as np
import pytest
import torch
from helpers import PROTECTIONS, Network, blobs, config, relative_error, same, small_net
from torch import nn

import sealfed
from sealfed import ConfigError, FederationError

WIDE = {"outer": 50, "inner": 40}


class Number(nn.Module):
    """The sum of its parameters."""

    def __init__(self, names=("w",), dtype=torch.float32, start=0.0):
        super().__init__()
        for name in names:
            setattr(self, name, nn.Parameter(torch.tensor(start, dtype=dtype)))

    def forward(self, inputs):
        return sum(self.parameters()) * inputs[:, 0]


def by_hand(
    method, protection="ckks", rounds=2, model=Number, lr=0.5, own=None, train=None, **settings
):
    def rows(count, target):
        return torch.ones(count, 1), torch.full((count,), target)

    chosen = {
        "rounds": rounds,
        "method": {"name": method, **settings},
        "train": {"lr": lr, **(train or {})},
        "protection": {"name": protection, **WIDE},
    }
    return sealfed.run(
        chosen,
        model=model,
        sites={"a": (rows(1, 2.0), rows(1, 2.0)), "b": (rows(3, 6.0), rows(1, 6.0))},
        loss=lambda output, target: ((output - target) ** 2).mean() / 2,
        method=own,
    )


def numbers(result, name="w"):
    states = [result.state_dict(site) for site in (None, "a", "b")]
    return pytest.approx([state and state[name].item() for state in states], abs=1e-5)


@pytest.mark.parametrize("protection", PROTECTIONS)
class TestByHand:
    def test_local(self, protection):
        result = by_hand("local", protection)
        assert numbers(result) == [None, 1.5, 4.5]
        assert result.summary["shared_values"] == 0

    def test_fedavg(self, protection):
        # (1 + 3 * 3) / 4 = 2.5, and then (2.25 + 3 * 4.25) / 4 = 3.75.
        result = by_hand("fedavg", protection)
        assert numbers(result) == [3.75, 3.75, 3.75]
        assert result.summary["personal"] is None
        loss = (1.75**2 + 2.25**2) / 4
        assert result.summary["global"] == {"loss": pytest.approx(loss), "accuracy": None}
        assert result.site_scores["a"]["global"]["loss"] == pytest.approx(1.75**2 / 2, 1e-5)

    def test_finetune(self, protection):
        # By default at a tenth of the rate: a twentieth of the way from 3.75 to the target.
        assert numbers(by_hand("finetune", protection, finetune_epochs=1)) == [3.75, 3.6625, 3.8625]
        assert numbers(by_hand("finetune", protection, personal_lr=0.5)) == [3.75, 2.4375, 5.4375]

    def test_ditto(self, protection):
        # Round 2 at a: v = 1 - 0.5 * ((1 - 2) + 2 * (1 - 2.5)) = 3, with w = 2.5 as received.
        assert numbers(by_hand("ditto", protection, personal_lr=0.5)) == [3.75, 3.0, 4.0]
        assert numbers(by_hand("ditto", protection, rounds=1)) == [2.5, 0.3, 0.9]
        unpulled = by_hand("ditto", protection, personal_lr=0.5, **{"lambda": 0})
        assert numbers(unpulled) == [3.75, 1.5, 4.5]

    def test_fedper(self, protection):
        # After round 1 the base is 2.5 and the heads are 1 and 3, so the errors are 1.5 and -0.5.
        result = by_hand("fedper", protection, model=Number(("base", "w")))
        assert numbers(result) == [None, 0.25, 3.25]
        assert numbers(result, "base") == [None, 2.5, 2.5]

    def test_a_users_method_with_its_own_state(self, protection):
        def momentum(site):
            change = site.train(site.shared)["w"] - site.shared["w"]
            mean = yield sealfed.share({"change": change}, site.examples)
            site.shared["velocity"] = mean["change"] + 0.5 * site.shared.get("velocity", 0)
            site.shared["w"] += site.shared["velocity"]

        assert numbers(by_hand("fedavg", protection, own=momentum)) == [5.0, 5.0, 5.0]


@pytest.mark.parametrize("method", ["fedavg", "finetune", "fedper", "ditto", "local"])
def test_the_same_seed_gives_the_same_models(method):
    def dropout_net():
        return nn.Sequential(nn.Dropout(), small_net())

    def run(seed, names="abcd"):
        sites = {name: blobs("abcd")[name] for name in names}
        settings = config(method, seed=seed, fraction=0.75)
        return sealfed.run(settings, model=dropout_net, sites=sites).state_dict("a")

    assert same(run(0), run(0, "dcba"))
    assert not same(run(0), run(1))


@pytest.mark.parametrize("lr", [1e-6, 1e-3, 1.0])
def test_a_rounds_update_is_within_one_percent_of_plaintexts(lr):
    def wide_net():
        return nn.Sequential(nn.Linear(4, 6800), nn.ReLU(), nn.Linear(6800, 2)).double()

    updates = {}
    for protection in ("ckks", "none"):
        settings = config(protection=protection, rounds=1, train={"lr": lr})
        network = Network(settings, model=wide_net)
        start, end = network.study.start.shared, network.run(0).state_dict()
        updates[protection] = np.concatenate([(end[k] - start[k]).flatten() for k in start])
    assert 0 < relative_error(updates["ckks"], updates["none"]) < 0.01


@pytest.mark.parametrize("method", ["fedper", "ditto", "local"])
def test_a_site_that_was_never_sampled_still_gets_a_trained_model(method):
    network = Network(config(method, rounds=1, fraction=0.5), sites=blobs("abcd"))
    start = network.study.start
    result = network.run(0)
    for name in set("abcd") - set(result.rounds[0]["sites"]):
        assert result.site_scores[name]["personal"]
        untrained = (start.personal or result.state_dict())["2.weight"]
        assert not torch.equal(result.state_dict(name)["2.weight"], untrained)


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_batch_norm_statistics_are_averaged(protection):
    def method(site):
        counter, variance = {"a": (500, 50.0), "b": (700, 30.0)}[site.name]
        trained = site.train(site.shared) | {
            "1.num_batches_tracked": torch.tensor(counter),
            "1.running_var": torch.tensor([0.0] * 19 + [variance]),
        }
        site.shared = yield from site.average(trained)

    def build():
        return nn.Sequential(nn.Linear(4, 20), nn.BatchNorm1d(20), nn.Linear(20, 2))

    # 21 rows leave a last batch of one.
    sites = dict.fromkeys("ab", blobs("a", rows=21)["a"])
    settings = {"rounds": 1, "protection": {"name": protection, "outer": 40}}
    state = sealfed.run(settings, model=build, sites=sites, method=method).state_dict()
    torch.testing.assert_close(state["1.num_batches_tracked"], torch.tensor(600))
    assert state["1.running_var"].tolist() == pytest.approx([0] * 19 + [40], abs=1e-3)
    assert state["1.running_var"].min() >= 0


def test_a_bfloat16_model_keeps_a_mean_that_it_cannot_hold():
    # b steps from 2 by 2^-6, and a stays. The mean, 2 + 0.75 * 2^-6, is no bfloat16.
    model = Number(dtype=torch.bfloat16, start=2.0)
    for rounds in (1, 2):
        result = by_hand("fedavg", rounds=rounds, model=model, lr=2.0**-8)
        assert result.state_dict()["w"].item() == 2 + rounds * 0.75 * 2.0**-6
    assert result.model().w.dtype == torch.bfloat16


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(5, 3), nn.Linear(3, 3)
        self.head = nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.mix(self.embed(tokens)))


TOKENS = dict.fromkeys("ab", ((torch.arange(5), torch.arange(5)), None))


def test_tied_weights_are_sent_once_and_stay_tied():
    result = sealfed.run(config(), model=Tied, sites=TOKENS)
    assert result.summary["shared_values"] == 5 * 3 + 3 * 3 + 3
    model = result.model()
    assert model.head.weight is model.embed.weight
    assert torch.equal(model.head.weight, result.state_dict()["embed.weight"])


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (None, 'personal "head.weight" is tied to the shared "embed.weight"'),
        ("mixx", 'Did you mean "mix"'),
        (["embed", "mix", "head"], "would share nothing"),
    ],
)
def test_a_head_that_cannot_work_is_refused(head, message):
    with pytest.raises(ConfigError, match=message):
        sealfed.run({"method": {"name": "fedper", "head": head}}, model=Tied, sites=TOKENS)


def test_frozen_layers_and_masks_stay_at_home_and_in_the_result():
    model = small_net()
    model[0].requires_grad_(False)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = sealfed.run(config(), model=model, sites=blobs())
    assert result.summary["shared_values"] == 8 * 2 + 2
    for name in ("0.weight", "mask"):
        assert torch.equal(result.state_dict()[name], model.state_dict()[name])
    assert torch.equal(model[2].weight, before["2.weight"])
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_site_with_nan_in_its_data_changes_nothing_for_the_others(caplog):
    sites = blobs()
    sites["c"][0][0][3] = torch.nan
    result = sealfed.run(config("ditto", min_sites=2), model=small_net, sites=sites)
    without = sealfed.run(config("ditto"), model=small_net, sites=blobs("ab"))
    assert same(result.state_dict(), without.state_dict())
    assert same(result.state_dict("c"), result.state_dict())
    assert (result.summary["absences"], result.summary["unscored"]) == (2, ["c"])
    assert 'c abstains from this round. "0.weight" holds NaN' in caplog.text


def test_a_test_loss_that_is_not_finite_is_reported_as_such():
    sites = blobs()
    sites["c"][1][0][3] = torch.nan
    result = sealfed.run(config(), model=small_net, sites=sites)
    assert result.summary["global"]["loss"] is None
    assert result.summary["absences"] == 0


def test_a_method_that_yields_something_else_is_told_what_to_write():
    def wrong(site):
        yield site.average(site.shared)

    with pytest.raises(FederationError, match=r"yield from site\.average"):
        sealfed.run(config(), model=small_net, sites=blobs(), method=wrong)


@pytest.mark.parametrize(
    ("train", "steps"), [({"epochs": 2}, 6), ({"steps": 7}, 7), ({"optimizer": "adamw"}, 3)]
)
def test_epochs_and_steps(train, steps):
    def build():
        return nn.Sequential(nn.BatchNorm1d(4), small_net())

    result = sealfed.run(config("local", rounds=1, train=train), model=build, sites=blobs("ab"))
    assert result.state_dict("a")["0.num_batches_tracked"] == steps


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_gpu_is_used_and_agrees_with_the_cpu():
    on_gpu, on_cpu = (
        sealfed.run(config("ditto", train={"device": device}), model=small_net, sites=blobs())
        for device in ("auto", "cpu")
    )
    assert next(on_gpu.weights.model.parameters()).is_cuda
    torch.testing.assert_close(on_gpu.state_dict("a"), on_cpu.state_dict("a"), atol=1e-4, rtol=0)
