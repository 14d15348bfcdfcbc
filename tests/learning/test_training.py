"""Schedules, clipping, frozen layers and sparse gradients."""

import copy

import pytest
import torch
from helpers import PROTECTIONS, blobs, config, small_net
from torch import nn

import sealfed
from sealfed import ConfigError

schedulers = torch.optim.lr_scheduler


def trained_alone(model, rows, rounds, **train):
    sites = dict.fromkeys("ab", (rows, None))
    settings = config("fedavg", "none", rounds, train={"batch_size": 100, **train})
    return sealfed.run(settings, model=model, sites=sites).state_dict()


@pytest.mark.parametrize(
    ("train", "scheduler"),
    [
        ({"lr_schedule": "cosine"}, lambda sgd: schedulers.CosineAnnealingLR(sgd, 5)),
        ({"lr_schedule": "linear"}, lambda sgd: schedulers.LinearLR(sgd, 1, 0, 5)),
        ({"lr_schedule": "exponential"}, lambda sgd: schedulers.ExponentialLR(sgd, 0.95)),
        (
            {"lr_schedule": "exponential", "lr_decay": 0.1, "lr_decay_every": 2},
            lambda sgd: schedulers.StepLR(sgd, 2, 0.1),
        ),
        ({"max_grad_norm": 0.1}, lambda sgd: schedulers.ConstantLR(sgd, 1)),
    ],
)
def test_schedules_and_clipping_are_those_of_a_plain_torch_loop(train, scheduler):
    model, (inputs, labels) = small_net(), blobs("a")["a"][0]
    found = trained_alone(model, (inputs, labels), 5, lr=0.5, epochs=2, **train)
    sgd = torch.optim.SGD(model.parameters(), 0.5)
    schedule = scheduler(sgd)
    for _ in range(5):
        for _ in range(2):
            sgd.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), train.get("max_grad_norm", 1e9))
            sgd.step()
        schedule.step()
    torch.testing.assert_close(found, dict(model.state_dict()))


def test_fine_tuning_after_a_schedule_keeps_its_own_rate():
    settings = config("finetune", "none", train={"lr_schedule": "linear"})
    result = sealfed.run(settings, model=small_net, sites=blobs())
    assert not torch.equal(result.state_dict("a")["2.bias"], result.state_dict()["2.bias"])


def test_a_schedule_that_is_spread_over_the_rounds_cannot_be_given_more(tmp_path):
    def run(rounds):
        settings = config(protection="none", rounds=rounds, train={"lr_schedule": "cosine"})
        sealfed.run(settings, model=small_net, sites=blobs(), out=tmp_path, resume=True)

    run(1)
    with pytest.raises(ConfigError, match="lr_schedule is spread over is 2 here"):
        run(2)


def backbone(norm):
    layers = nn.Sequential(nn.Linear(4, 8), norm, nn.Dropout(0.0))
    norm.running_var += 0.1
    return layers


FROZEN = {
    "in evaluation mode": lambda: backbone(nn.BatchNorm1d(8)).requires_grad_(False).eval(),
    "in training mode": lambda: backbone(nn.BatchNorm1d(8)).requires_grad_(False),
    "without parameters": lambda: backbone(nn.BatchNorm1d(8, affine=False)).requires_grad_(False),
    "only its statistics": lambda: backbone(nn.BatchNorm1d(8).eval()),
}


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        *((kind, {}) for kind in FROZEN),
        *(("in evaluation mode", {"protection": name}) for name in PROTECTIONS[1:]),
        ("in evaluation mode", {"privacy": {"noise": 1.0}, "rounds": 1}),
    ],
)
def test_a_frozen_layers_statistics_stay(kind, more):
    model = nn.Sequential(FROZEN[kind](), nn.Linear(8, 2))
    found = sealfed.run(config(**more), model=model, sites=blobs()).state_dict()
    for name, buffer in model.named_buffers():
        assert torch.equal(found[name], buffer)
    assert not torch.equal(found["1.weight"], model[1].weight)


def test_a_model_that_is_handed_over_in_evaluation_mode_still_trains_its_statistics():
    pretrained = backbone(nn.BatchNorm1d(8)).eval()
    for model in (
        nn.Sequential(pretrained, nn.Linear(8, 2)),
        nn.Sequential(pretrained, nn.Linear(8, 2)).eval(),
    ):
        assert trained_alone(model, blobs("a")["a"][0], 1)["0.1.num_batches_tracked"] == 1


def test_a_layer_that_a_method_freezes_keeps_its_statistics():
    def method(site):
        trained = site.train(site.shared, frozen=["1.weight", "1.bias"])
        site.shared = yield from site.average(trained)

    model = backbone(nn.BatchNorm1d(8))
    result = sealfed.run(config(protection="none"), model=model, sites=blobs(), method=method)
    assert torch.equal(result.state_dict()["1.running_var"], model[1].running_var)


@pytest.mark.parametrize(
    ("method", "train"),
    [
        ("fedavg", {"momentum": 0.5}),
        ("fedavg", {"optimizer": "adamw"}),
        ("fedavg", {"weight_decay": 0.1}),
        ("fedavg", {"max_grad_norm": 0.1}),
        *((method, {}) for method in ("ditto", "fedprox", "scaffold", "maskcrypt")),
    ],
)
def test_a_sparse_embedding_trains_as_a_dense_one_does(method, train):
    dense = nn.Sequential(nn.Embedding(4, 2))
    sparse = copy.deepcopy(dense)
    sparse[0].sparse = True
    sites = dict.fromkeys("ab", ((torch.arange(12) % 4, torch.arange(12) % 2), None))
    first, second = (
        sealfed.run(config(method, train=train), model=model, sites=sites).state_dict("a")
        for model in (dense, sparse)
    )
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)
    assert not torch.equal(second["0.weight"], sparse[0].weight)


class Backwards(nn.Module):
    """Its layers are defined in the reverse of the order in which they run."""

    def __init__(self, first):
        super().__init__()
        self.out, self._first = nn.Linear(8, 2), first
        self.add_module(first, nn.Linear(4, 8))
        self.unused = nn.Linear(1, 1)

    def forward(self, inputs):
        first = self.get_submodule(self._first)
        outputs = nn.functional.linear(first(inputs).relu(), self.out.weight, self.out.bias)
        return outputs.to(first.weight.dtype)


@pytest.mark.parametrize("first", ["features", "head"])
def test_fedper_keeps_the_layer_that_runs_last(first):
    result = sealfed.run(config("fedper", "none"), model=Backwards(first), sites=blobs())
    assert result.states["a"].personal.keys() == {"out.weight", "out.bias"}
