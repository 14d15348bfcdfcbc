"""DP-SGD against its definition, and a budget that only grows."""

import math
import subprocess
import sys

import pytest
import tiny
import torch
from helpers import blobs, config, same, small_net
from scipy import optimize, stats
from torch import nn

import sealfed
from sealfed import ConfigError
from sealfed.learning import models
from sealfed.learning.dp import accountant, noise
from sealfed.learning.dp.account import PrivacyEvent


def private(method="fedavg", rounds=2, privacy=None, **options):
    settings = config(method, rounds=rounds, privacy=privacy or {"noise": 1.0})
    return sealfed.run(settings, **{"model": small_net, "sites": blobs()} | options)


def test_the_noise_is_normal_and_owes_nothing_to_the_seed():
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(noise.gaussian(torch.empty(400, 501), 3.0).flatten())
    assert stats.kstest(draws[0] / 3, "norm").statistic < 0.01
    assert abs(stats.kurtosis(draws[0])) < 0.1
    assert abs(torch.corrcoef(torch.stack(draws))[0, 1]) < 0.02
    assert not same(private().state_dict(), private().state_dict())


@pytest.mark.parametrize("kind", ["cnn", "with dropout", "lstm"])
def test_a_step_is_the_mean_of_each_examples_clipped_gradient(kind):
    """The first goes through Opacus's hooks, and the others one example at a time."""
    torch.manual_seed(0)
    inputs, labels = torch.randn(6, 2, 8, 8), torch.arange(6) % 3
    model = models.cnn((2, 8, 8), 3)
    if kind == "with dropout":
        model.append(nn.Dropout(0.0))
    if kind == "lstm":
        model, inputs = models.lstm(20, 3), torch.randint(1, 20, (6, 5))
    expected, norms = {name: p.detach().clone() for name, p in model.named_parameters()}, []
    clip = 2.0 if kind != "lstm" else 0.85
    for row in range(6):
        model.zero_grad()
        nn.functional.cross_entropy(model(inputs[row : row + 1]), labels[row : row + 1]).backward()
        norms.append(math.hypot(*(p.grad.norm() for p in model.parameters())))
        for name, p in model.named_parameters():
            expected[name] -= 0.5 * p.grad * min(1, clip / norms[-1]) / 6
    assert max(norms) > clip

    train = {"lr": 0.5, "batch_size": 6, "micro_batch_size": 4}
    settings = config(
        rounds=1, protection="none", privacy={"noise": 1e-7, "clip": clip}, train=train
    )
    sites = dict.fromkeys("ab", ((inputs, labels), None))
    found = sealfed.run(settings, model=model, sites=sites).state_dict()
    torch.testing.assert_close(found, expected, atol=2e-6, rtol=0)


def test_batches_are_poisson_and_even_an_empty_one_gets_its_noise():
    seen = []

    class Idle(nn.Linear):
        def forward(self, inputs):
            seen.append(len(inputs) * self.training)
            return 0 * super().forward(inputs)

    def method(site):
        trained = site.train(site.shared)
        changes.append((trained["weight"] - site.shared["weight"]).std().item())
        counts.append(sum(seen))
        seen.clear()

    changes, counts = [], []
    train = {"lr": 1.0, "batch_size": 2, "steps": 25}
    settings = config(rounds=6, privacy={"noise": 1.5, "clip": 0.4}, train=train)
    sealfed.run(settings, model=Idle(4, 2000), sites=blobs("ab"), method=method)
    assert changes == pytest.approx([1.5 * 0.4 / 2 * 25**0.5] * 12, rel=0.06)
    assert len(set(counts)) > 2
    assert sum(counts) == pytest.approx(12 * 50, rel=0.25)


def test_epsilon_bounds_the_exact_one_of_the_gaussian_mechanism():
    # Balle and Wang (2018), for 16 steps at a multiplier of 8, which are one step at 2.
    def delta(epsilon):
        return stats.norm.cdf(0.25 - 2 * epsilon) - math.exp(epsilon) * stats.norm.cdf(
            -0.25 - 2 * epsilon
        )

    exact = optimize.brentq(lambda epsilon: delta(epsilon) - 1e-5, 0, 10)
    assert exact < accountant.epsilon((PrivacyEvent(8.0, 1.0, 16),), 1e-5) < 1.15 * exact


@pytest.mark.parametrize("method", ["fedavg", "ditto", "finetune", "fedper", "local"])
def test_a_target_is_spent_on_all_of_a_methods_training_and_not_passed(method):
    spent = private(method, privacy={"epsilon": 3.0}).summary["privacy"]
    assert all(2.96 < epsilon <= 3 for epsilon in spent["sites"].values())
    assert spent["epsilon"] == max(spent["sites"].values())


def test_a_method_that_trains_more_than_it_declares_stops_at_the_target(caplog):
    def twice(site):
        site.shared = yield from site.average(site.train(site.train(site.shared)))

    settings = config(privacy={"epsilon": 3.0})
    result = sealfed.run(settings, model=small_net, sites=blobs(), method=twice)
    assert result.summary["privacy"]["epsilon"] <= 3
    assert "has spent privacy.epsilon" in caplog.text


def test_a_budget_grows_across_resumes_and_counts_a_round_that_was_lost(tmp_path, monkeypatch):
    def stop(*arguments):
        raise KeyboardInterrupt

    one, three = (private(rounds=n).summary["privacy"] for n in (1, 3))
    assert private(rounds=1, out=tmp_path).summary["privacy"] == one
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sealfed.protection.encoding.layout.Layout.decode", stop)
        private(out=tmp_path, resume=True)
    with (tmp_path / "privacy.jsonl").open("a") as file:
        file.write('\n["a", 1.0, 0.4')
    assert private(out=tmp_path, resume=True).summary["privacy"] == three
    assert private(rounds=1, out=tmp_path, overwrite=True).summary["privacy"] == one
    assert "Differential privacy" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_target_cannot_be_stretched_over_more_rounds(tmp_path):
    private(rounds=1, privacy={"epsilon": 3.0}, out=tmp_path)
    with pytest.raises(ConfigError, match="is spread over is 2 here and 1 in the run"):
        private(privacy={"epsilon": 3.0}, out=tmp_path, resume=True)


@pytest.mark.parametrize("method", ["lora", "ffa-lora"])
def test_an_adapter_trains_privately(llama, method):
    settings = tiny.settings(llama, method, privacy={"noise": 0.01}, train={"steps": 4})
    summary = sealfed.run(settings, sites=tiny.colour_sites()).summary
    assert summary["global"]["loss"] < summary["base"]["loss"]
    spent = accountant.epsilon((PrivacyEvent(0.01, 4 / 6, 8),), 1e-5)
    assert summary["privacy"]["sites"]["north"] == spent


def test_what_no_epsilon_would_cover_is_refused():
    with pytest.raises(ConfigError, match="statistic of the data"):
        private(model=nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)))
    for method, message in (("maskcrypt", "without noise"), ("nbafl", "its own noise")):
        with pytest.raises(ConfigError, match=message):
            private(method)
    with pytest.raises(ConfigError, match="clip alone"):
        private(privacy={"clip": 2.0})
    assert sealfed.run(config(), model=small_net, sites=blobs()).summary["privacy"] is None


def test_opacus_leaves_the_programs_logging_alone():
    code = "import logging, sealfed.learning.dp.accountant; print(logging.root.handlers)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
