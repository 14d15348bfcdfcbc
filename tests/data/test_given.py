"""Data that comes from Python, and the built-in models."""

import pytest
import torch
from helpers import blobs, config, same, small_net

import sealfed
from sealfed import ConfigError, DataError
from sealfed.learning import models


@pytest.mark.parametrize(
    "wrap",
    [
        torch.utils.data.TensorDataset,
        lambda inputs, targets: (inputs.double().numpy(), targets.int().numpy()),
        lambda inputs, targets: list(zip(inputs, targets.tolist(), strict=True)),
    ],
)
def test_every_form_of_python_data_gives_the_same_model(wrap):
    wrapped = {name: [wrap(*part) for part in parts] for name, parts in blobs().items()}
    first, second = (sealfed.run(config(rounds=1), sites=sites) for sites in (blobs(), wrapped))
    assert same(first.state_dict(), second.state_dict())


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ((torch.ones(3, 4), torch.ones(3)), 'Site "b" must be .train, test.'),
        (((torch.ones(3, 4), torch.ones(2)), None), "3 inputs, but 2 targets"),
        (((torch.ones(0, 4), torch.ones(0)), None), "no training examples"),
        (((torch.ones(3, 5), torch.ones(3).long()), None), 'do not fit the data of site "b"'),
        (((torch.ones(3, 4), torch.tensor([0, 1, 2])), None), "Target 2 is out of bounds"),
    ],
)
def test_bad_python_data_is_refused_before_training(site, message):
    with pytest.raises((ConfigError, DataError), match=message):
        sealfed.run(config(), model=small_net, sites=blobs("a") | {"b": site})


@pytest.mark.parametrize(
    ("name", "total", "body"), [("cnn", 222_078, 214_080), ("leaf-femnist", 6_603_710, 52_096)]
)
def test_model_sizes_on_femnist(name, total, body):
    model = models.BUILT_IN[name]((1, 28, 28), 62)
    sizes = [sum(p.numel() for p in part.parameters()) for part in (model, model.body)]
    assert sizes == [total, body]


def test_the_sizes_of_leafs_other_models():
    def size(model):
        return sum(parameter.numel() for parameter in model.parameters())

    assert size(models.leaf_celeba((3, 84, 84), 2)) == 31_202
    assert size(models.leaf_sent140(7, 2)) == 174_786 + 7 * 100


@pytest.mark.parametrize("name", ["lstm", "leaf-sent140"])
def test_padding_does_not_change_what_a_text_model_reads(name):
    model, words = models.BUILT_IN[name](9, 2), torch.tensor([[1, 2, 0, 0], [3, 4, 5, 6], [0] * 4])
    torch.testing.assert_close(model(words)[:1], model(words[:1, :2]))
    assert model(words).isfinite().all()


def test_micro_batches_and_warm_up_by_hand():
    def trained(**train):
        sites = dict.fromkeys("ab", ((torch.ones(5, 1), torch.ones(5, 1)), None))
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        settings = config(protection="none", train={"lr": 0.1, "steps": 1} | train)
        result = sealfed.run(settings, model=model, sites=sites, loss=torch.nn.L1Loss())
        return result.state_dict()["weight"].item()

    # The gradient is -1 throughout, and there are two rounds of one step.
    assert trained() == pytest.approx(0.2) == trained(micro_batch_size=2)
    assert trained(warmup_steps=4) == pytest.approx(0.1 * (1 / 4 + 2 / 4))
