"""Under DP-SGD one example moves the clipped sum by at most the clip, and moves nothing else."""

import copy
import random

import numpy as np
import pytest
import tiny
import torch
from helpers import Network, blobs, config, same, small_net
from torch import nn

import sealfed
from sealfed import ConfigError, FederationError, methods
from sealfed.base import wire
from sealfed.learning.dp import noise
from sealfed.protection.requests import ClearRequest

CLIP = 0.05


@pytest.fixture
def noiseless(monkeypatch):
    """No noise, and the same secret draws in each run, so that two runs can be subtracted."""
    monkeypatch.setattr(noise, "gaussian", lambda like, std: torch.zeros_like(like))
    monkeypatch.setattr(noise, "seeds", lambda count: list(range(count))[::-1])


def clipped_sums(sites, settings=None, clip=CLIP, **given):
    """Each site's, from one step at a rate of 1 on all its examples, as one vector."""
    sums = {}

    def method(site):
        site.train(site.shared)
        live = site.trainer.weights.parameters.values()
        sums[site.name] = torch.cat([p.grad.flatten() for p in live]).double() * site.examples

    own = {"rounds": 1, "protection": {"name": "none"}, "privacy": {"noise": 1.0, "clip": clip}}
    own["train"] = {"steps": 1, "batch_size": 100}
    sealfed.run((settings or {}) | own, sites=sites, method=method, **given)
    return sums


class Augmented(torch.utils.data.Dataset):
    def __init__(self, inputs, labels):
        self.pairs = list(zip(inputs, labels, strict=True))

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, row):
        inputs, label = self.pairs[row]
        return inputs + torch.randn(4) + random.gauss() + np.random.normal(), label


class Remembers(nn.Linear):
    """Keeps something of each input wherever a module can keep it, out of autograd's sight."""

    def __init__(self):
        super().__init__(4, 2)
        self.frozen = nn.Parameter(torch.zeros(4), requires_grad=False)
        self.replaced = nn.Parameter(torch.zeros(4), requires_grad=False)
        self.register_buffer("cache", torch.zeros(4), persistent=False)
        self.register_buffer("positions", torch.arange(4.0).expand(3, 4))
        self.last = 0.0

    def forward(self, inputs):
        seen = inputs.mean(0)
        self.bias.data += seen[:2]
        self.frozen.data.add_(seen)
        self.replaced.data = self.replaced.data + seen
        self.cache = self.cache + seen
        self.last += float(seen[0])
        return super().forward(inputs + self.frozen + self.replaced + self.cache + self.last)


def embedded(frozen=False, **options):
    table = nn.Embedding(8, 6, **options).requires_grad_(not frozen)
    return nn.Sequential(table, nn.Flatten(), nn.Linear(24, 2))


def hooked_net():
    model = small_net()
    model[0].register_forward_hook(lambda layer, inputs, outputs: outputs - outputs.mean(0) / 2)
    return model


MODELS = {
    "plain": small_net,
    "dropout": lambda: small_net().insert(2, nn.Dropout(0.5)),
    "augmentation": small_net,
    "augmentation and dropout": lambda: small_net().insert(2, nn.Dropout(0.5)),
    "ignored label": small_net,
    "NaN": small_net,
    "NaN and dropout": lambda: small_net().insert(2, nn.Dropout(0.5)),
    "a hook that mixes rows": hooked_net,
    "memory": Remembers,
    "embedding with max_norm": lambda: embedded(max_norm=0.5),
    "embedding, sparse": lambda: embedded(sparse=True),
}


@pytest.mark.parametrize("kind", MODELS)
def test_an_added_example_moves_the_clipped_sum_by_at_most_the_clip(noiseless, kind):
    torch.manual_seed(0)
    inputs, labels = torch.randn(31, 4), torch.arange(31) % 2
    clip, least = CLIP, 0.9 * CLIP
    if "embedding" in kind:
        inputs = torch.randint(8, (31, 4))
    if "NaN" in kind:
        inputs[0, 1], least = torch.nan, 0
    if kind == "ignored label":
        labels[0], clip, least = -100, 100.0, 0
    form = Augmented if "augmentation" in kind else lambda *pair: pair
    sites = {"with": (form(inputs, labels), None), "without": (form(inputs[1:], labels[1:]), None)}
    sums = clipped_sums(sites, clip=clip, model=MODELS[kind])
    assert sums["without"].norm() > CLIP
    assert least <= (sums["with"] - sums["without"]).norm() <= (1.001 * CLIP if least else 1e-5)


def test_an_added_example_moves_an_adapters_clipped_sum_by_at_most_the_clip(noiseless, tmp_path):
    folder = tiny.save(tmp_path, "gpt2", resid_pdrop=0.3, attn_pdrop=0.3)
    rows = [{"prompt": f"{n}:" * (n + 1), "response": "red"} for n in range(9)]
    settings = tiny.settings(folder) | {"method": {"ranks": [2]}}
    sums = clipped_sums({"with": (rows, None), "without": (rows[1:], None)}, settings)
    assert 0.9 * CLIP < (sums["with"] - sums["without"]).norm() < 1.001 * CLIP


@pytest.mark.parametrize("kind", ["dropout", "augmentation"])
def test_an_examples_randomness_owes_nothing_to_the_seed(monkeypatch, kind):
    monkeypatch.setattr(noise, "gaussian", lambda like, std: torch.zeros_like(like))
    pair = blobs()["a"][0]
    sites = dict.fromkeys("ab", (pair if kind == "dropout" else Augmented(*pair), None))
    first, second = (clipped_sums(sites, model=MODELS[kind])["a"] for _ in range(2))
    assert (first - second).norm() > CLIP / 2


def convolution(**options):
    layer = nn.Conv2d(2, 2, 3, **{"padding": 1} | options)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(50, 2))


def reused():
    model = convolution()
    return model.insert(0, model[0])


def tied():
    model = convolution().insert(0, nn.Conv2d(2, 2, 3, padding=1))
    model[0].weight = model[1].weight
    return model


@pytest.mark.parametrize(
    "build",
    [
        *(lambda m=m: convolution(padding_mode=m) for m in ("reflect", "replicate", "circular")),
        lambda: convolution(padding="same", dilation=2, groups=2, bias=False),
        reused,
        tied,
    ],
)
def test_each_examples_gradient_is_autograds(noiseless, build):
    torch.manual_seed(0)
    model, inputs, labels = build(), torch.randn(5, 2, 5, 5), torch.arange(5) % 2
    expected = 0
    for row in range(5):
        loss = nn.functional.cross_entropy(model(inputs[row, None]), labels[row, None])
        own = torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*model.parameters()])])
        expected += own.double() * min(1, CLIP / own.norm())
    found = clipped_sums(dict.fromkeys("ab", ((inputs, labels), None)), model=model)["a"]
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", ["max_norm", "frozen max_norm", "memory"])
def test_no_forward_pass_leaves_a_mark_on_the_saved_model(noiseless, kind):
    """The trial pass, training and scoring all run, and the steps are too small to matter."""
    torch.manual_seed(0)
    model = Remembers() if kind == "memory" else embedded("frozen" in kind, max_norm=0.5)
    pair = (
        torch.randn(12, 4) if kind == "memory" else torch.randint(8, (12, 4)),
        torch.arange(12) % 2,
    )
    settings = config(privacy={"noise": 1.0}, train={"lr": 1e-9})
    result = sealfed.run(settings, model=model, sites=dict.fromkeys("ab", (pair, pair)))
    torch.testing.assert_close(result.state_dict(), dict(model.state_dict()), atol=1e-6, rtol=0)


@pytest.mark.parametrize("protection", ["ckks", "ckks-classic"])
@pytest.mark.parametrize("method", ["ditto", "nbafl"])
def test_a_constant_buffer_is_accepted_and_stays_exact(method, protection):
    model = small_net()
    model[0].register_buffer("table", torch.randn(5))
    privacy = {"epsilon": 8.0} if method == "ditto" else {}
    result = sealfed.run(config(method, protection, privacy=privacy), model=model, sites=blobs())
    for state in (result.state_dict(), result.state_dict("b")):
        assert torch.equal(state["0.table"], model[0].table)
        assert not torch.equal(state["0.weight"], model[0].weight)


def test_a_buffer_that_follows_the_data_is_refused():
    class Centred(nn.Linear):
        def forward(self, inputs):
            if self.training:
                self.centre.data.lerp_(inputs.mean(0), 0.1)
            return super().forward(inputs - self.centre)

    model = Centred(4, 2)
    model.register_buffer("centre", torch.zeros(4))
    with pytest.raises(ConfigError, match='"centre" is a statistic of the data'):
        sealfed.run(config(privacy={"noise": 1.0}), model=model, sites=blobs())


@pytest.mark.parametrize(
    ("name", "message"),
    [("maskcrypt", "without noise"), ("nbafl", "its own noise"), ("lora", "a language model")],
)
def test_a_method_from_python_is_checked_as_the_configs_is(name, message):
    method = methods.resolve(name)
    for given in (name, method, copy.copy(method), method.round, sealfed.Method(method.round)):
        with pytest.raises(ConfigError, match=message):
            sealfed.run(
                config(privacy={"noise": 1.0}), model=small_net, sites=blobs(), method=given
            )


def test_a_selective_method_from_python_runs_as_from_the_config():
    given = {"model": small_net, "sites": blobs()}
    named = sealfed.run(config("maskcrypt", "none"), **given)
    passed = sealfed.run(config("fedavg", "none"), method="maskcrypt", **given)
    assert same(named.state_dict(), passed.state_dict())


@pytest.mark.parametrize(("name", "step"), [("fedavg", "mean"), ("maskcrypt", "svd")])
def test_a_site_sends_no_step_in_clear_that_its_config_does_not_allow(name, step):
    def method(site):
        yield ClearRequest(step, {"values": np.ones(3)})

    network = Network(config(name), method=method)
    with pytest.raises(FederationError, match=f'step "{step}" to the server in clear'):
        network.run(0)
    assert all(wire.unpack(message).kind != "upload" for message in network.seen)
