"""FedProx, SCAFFOLD, the server optimisers, `pooled` and `finetune-cv`.

The cases by hand are those of test_methods.py: w starts at 0, site a has one example with target 2
and site b three with target 6, and a step takes w halfway to the target.
"""

import numpy as np
import pytest
import torch
from helpers import PROTECTIONS, blobs, config, same, small_net
from test_methods import Number, by_hand, numbers
from torch import nn

import sealfed
from sealfed import ConfigError
from sealfed.data import holdout
from sealfed.data.examples import InMemory
from sealfed.runtime.deploy import kits


def lines(method, slopes, sizes, targets, rounds, fraction=1.0, **train):
    """Sites whose losses (slope · w - target)² / 2 curve differently, so that FedAvg drifts."""
    sites = {
        f"s{index}": ((torch.full((size, 1), slope), torch.full((size,), target)), None)
        for index, (slope, size, target) in enumerate(zip(slopes, sizes, targets, strict=True))
    }
    settings = config(method, "none", rounds, train=train, fraction=fraction, min_sites=2)
    return sealfed.run(settings, model=Number, sites=sites, loss=half_square)


def half_square(output, target):
    return ((output - target) ** 2).mean() / 2


@pytest.mark.parametrize("protection", PROTECTIONS)
class TestByHand:
    def test_fedprox(self, protection):
        # At a the second step is 1 - 0.5 * ((1 - 2) + 0.5 * 1) = 1.25. At b it is three times that.
        result = by_hand("fedprox", protection, rounds=1, train={"steps": 2}, mu=0.5)
        assert numbers(result) == [3.125] * 3

    def test_scaffold(self, protection):
        # Round 1 ends at 1.5 and 4.5, so w = 3.75, the controls are -1.5 and -4.5, and c = -3.75.
        # Their corrections move the targets to 4.25 and 5.25, which gives 4.125 and 4.875.
        result = by_hand("scaffold", protection, train={"steps": 2})
        assert numbers(result) == [4.6875] * 3
        own = [result.states[site].personal["scaffold/control/w"].item() for site in "ab"]
        assert own == pytest.approx([1.875, -1.875], abs=1e-4)
        assert result.summary["personal"] is None
        assert result.summary["shared_values"] == 1

    def test_server_momentum(self, protection):
        # The mean changes are 2.5 and 1.25, so the second step is 0.5 * 2.5 + 1.25.
        result = by_hand("fedavg", protection, server_optimizer="momentum", server_momentum=0.5)
        assert numbers(result) == [5.0] * 3

    def test_pooled(self, protection):
        # One batch of all four rows, whose mean target is 5.
        result = by_hand("pooled", protection, train={"steps": 2}, rounds=1)
        assert numbers(result) == [3.75] * 3
        assert result.summary["shared_values"] == 0


def test_a_server_optimiser_composes_with_each_personal_method():
    momentum = {"server_optimizer": "momentum", "server_momentum": 0.5}
    tuned = by_hand("finetune", "none", finetune_epochs=1, personal_lr=0.5, **momentum)
    assert numbers(tuned) == [5.0, 3.5, 5.5]
    assert numbers(by_hand("ditto", "none", personal_lr=0.5, **momentum)) == [5.0, 3.0, 4.0]
    # The base's mean changes are 2.5 and 0. The heads take no server step.
    split = by_hand("fedper", "none", model=Number(("base", "w")), **momentum)
    assert numbers(split, "base") == [None, 3.75, 3.75]
    assert numbers(split) == [None, 0.25, 3.25]
    assert split.summary["shared_values"] == 1
    assert split.state_dict("a").keys() == {"base", "w"}


@pytest.mark.parametrize("kind", ["momentum", "adam", "yogi"])
def test_the_server_optimisers_step_as_flowers_strategies_do(kind):
    from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.server import strategy

    seen = []

    def watched(site):
        trained = site.train(site.shared)
        seen.append(([site.shared[name].numpy() for name in trained], trained, site.examples))
        site.shared = yield from site.average(trained)

    chosen = {"server_optimizer": kind, "server_lr": 0.2, "server_momentum": 0.8}
    settings = {"rounds": 4, "method": chosen | {"server_beta2": 0.9, "server_tau": 0.01}}
    result = sealfed.run(
        settings | {"protection": {"name": "none"}}, model=small_net, sites=blobs(), method=watched
    )

    first = {"initial_parameters": ndarrays_to_parameters(seen[0][0])}
    if kind == "momentum":
        flower = strategy.FedAvgM(**first, server_learning_rate=0.2, server_momentum=0.8)
    else:
        adaptive = strategy.FedAdam if kind == "adam" else strategy.FedYogi
        flower = adaptive(**first, eta=0.2, beta_1=0.8, beta_2=0.9, tau=0.01)
    for number in range(4):
        replies = [
            (None, FitRes(Status(Code.OK, ""), ndarrays_to_parameters(arrays), examples, {}))
            for _, trained, examples in seen[3 * number : 3 * number + 3]
            for arrays in [[tensor.numpy() for tensor in trained.values()]]
        ]
        expected, _ = flower.aggregate_fit(number + 1, replies, [])
    found = result.state_dict().values()
    for ours, theirs in zip(found, parameters_to_ndarrays(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_batch_statistics_take_no_server_step():
    def run(kind):
        settings = {"rounds": 1, "method": {"name": "fedavg", "server_optimizer": kind}}
        model = nn.Sequential(nn.BatchNorm1d(4), small_net())
        return sealfed.run(settings, model=model, sites=blobs()).state_dict()

    plain, adam = run("none"), run("adam")
    torch.testing.assert_close(adam["0.running_var"], plain["0.running_var"])
    assert not torch.allclose(adam["0.weight"], plain["0.weight"])


def test_scaffold_with_sampled_sites_is_the_papers_algorithm():
    slopes, targets, lr, steps = np.array([1, 2, 0.5, 1.5]), np.array([1.0, -2, 3, 0]), 0.1, 3
    result = lines("scaffold", slopes.tolist(), [2] * 4, targets.tolist(), 6, 0.5, lr=lr, steps=3)
    x, c, controls = 0.0, 0.0, np.zeros(4)
    for line in result.rounds:
        drawn = [int(name[1]) for name in line["sites"]]
        y = np.full(4, x)
        for _ in range(steps):
            y -= lr * (slopes * (slopes * y - targets) - controls + c)
        changes = (-c + (x - y) / (steps * lr))[drawn]
        controls[drawn] += changes
        x, c = y[drawn].mean(), c + changes.sum() / 4
    assert result.state_dict()["w"].item() == pytest.approx(x, abs=1e-5)


@pytest.mark.parametrize("fraction", [1.0, 0.6])
def test_scaffold_finds_the_pooled_optimum_where_fedavg_drifts(fraction):
    slopes, sizes, targets = [1.0, 2.0, 0.5], [2, 5, 9], [1.0, -2.0, 3.0]
    optimum = np.average(np.divide(targets, slopes), weights=np.square(slopes) * sizes)
    found = {
        method: lines(method, slopes, sizes, targets, 60, fraction, lr=0.05, batch_size=1)
        for method in ("scaffold", "fedavg")
    }
    assert found["scaffold"].state_dict()["w"].item() == pytest.approx(optimum, abs=1e-3)
    assert abs(found["fedavg"].state_dict()["w"].item() - optimum) > 0.1


@pytest.mark.parametrize("train", [{"optimizer": "adamw"}, {"momentum": 0.9}])
def test_scaffold_refuses_an_optimiser_that_it_cannot_correct(train):
    with pytest.raises(ConfigError, match="only for plain SGD"):
        sealfed.run(config("scaffold", train=train), model=small_net, sites=blobs())


@pytest.mark.parametrize(
    "method",
    [{"name": "scaffold", "server_optimizer": "yogi"}, {"name": "pooled"}],
    ids=lambda method: method["name"],
)
def test_a_resumed_run_with_sampled_sites_ends_where_an_unbroken_one_does(method, tmp_path):
    def run(rounds, **options):
        settings = {"rounds": rounds, "fraction": 0.75, "method": method}
        return sealfed.run(settings, model=small_net, sites=blobs("abcd"), **options).state_dict()

    run(2, out=tmp_path)
    assert same(run(4, out=tmp_path, resume=True), run(4))


def test_pooled_takes_tensors_and_datasets_and_does_not_depend_on_who_is_sampled():
    def run(sites, **more):
        return sealfed.run(config("pooled", **more), model=small_net, sites=sites).state_dict()

    sites = blobs("abcd")
    mixed = sites | {"a": (list(zip(*sites["a"][0], strict=True)), None)}
    assert same(run(sites), run(mixed, fraction=0.75))


def test_pooled_is_refused_where_rows_must_stay_apart():
    with pytest.raises(ConfigError, match="for simulation"):
        kits.require_deployable(config("pooled"), 3)
    with pytest.raises(ConfigError, match="no site's ε"):
        sealfed.run({"privacy": {"noise": 1.0}}, model=small_net, sites=blobs(), method="pooled")


@pytest.mark.parametrize("method", ["fedprox", "scaffold", "pooled"])
def test_plan_knows_the_bytes(method):
    data = {"path": "sklearn://digits", "split": "iid", "sites": 3}
    settings = config(method, "none", 1, data=data, train={"steps": 1})
    sent = sealfed.run(settings).summary["bytes_up"]
    assert sealfed.plan(settings)["bytes_up"] == pytest.approx(sent, rel=0.02)


def one_site_apart(own, options=None, **settings):
    """The global w is near 0, since the other sites are large. Site a has its `own` targets."""

    def rows(targets):
        return (torch.ones(len(targets), 1), torch.tensor(targets)), None

    sites = {"a": rows(own), "b": rows([0.0] * 800), "c": rows([0.0] * 800)}
    train = {"lr": 0.5, "batch_size": 1000}
    settings = {"rounds": 1, "train": train, "protection": {"name": "none"}} | settings
    result = sealfed.run(settings, model=Number, sites=sites, loss=half_square, **options or {})
    return result, result.state_dict()["w"].item(), result.state_dict("a")["w"].item()


def test_by_default_a_site_that_differs_fine_tunes_all_the_way():
    result, start, tuned = one_site_apart([4.0] * 4)
    assert result.summary["method"] == "finetune-cv"
    left = np.prod([1 - min(0.5, 0.05 * 1.25**number) for number in range(20)])
    assert tuned == pytest.approx(4 - left * (4 - start), abs=1e-5)


@pytest.mark.parametrize("own", [[9.0, -1.0, -3.0, -5.0], [4.0] * 3, [4.0]])
def test_a_site_with_only_noise_or_too_few_rows_to_tell_keeps_the_global_model(own):
    """Any two halves of the first have opposite means, so what one learns harms the other."""
    _, start, tuned = one_site_apart(own)
    assert tuned == start


def test_halves_keep_a_groups_rows_together():
    groups = torch.tensor([70, 3, 3, 70, 12, 5, 12, 3])
    first, second = holdout.halves(InMemory(groups, groups), groups)
    assert len(first) + len(second) == 8
    assert [len(half.targets().unique()) for half in (first, second)] == [2, 2]


def test_under_differential_privacy_nothing_is_validated():
    assert sealfed.Config(privacy={"epsilon": 1.0}).method.name == "ditto"
    with pytest.raises(ConfigError, match="no ε would hold"):
        config("finetune-cv", privacy={"epsilon": 1.0})


def test_a_run_that_began_with_ditto_as_its_default_resumes_with_it(tmp_path):
    one_site_apart([4.0], method={"name": "ditto"}, options={"out": tmp_path})
    result, *_ = one_site_apart([4.0], rounds=2, options={"out": tmp_path, "resume": True})
    assert result.summary["method"] == "ditto"
