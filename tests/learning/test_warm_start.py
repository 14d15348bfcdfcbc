"""A study that starts from an earlier run's model."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blobs, config, same, small_net

import sealfed
from sealfed import ConfigError, DataError


def visits(seed, shift=0.0):
    random = np.random.default_rng(seed)
    age = random.normal(50 + shift, 10, 240)
    return pd.DataFrame(
        {
            "age": age,
            "ward": random.choice(["east", "north", "west"], 240),
            "label": np.array(["high", "low", "middle"])[np.digitize(age, [45, 55])],
        }
    )


def run(table, folder, model=None, lr=0.05, method="fedavg", **options):
    table.to_csv(folder / "visits.csv", index=False)
    data = {"path": folder / "visits.csv", "split": "iid", "sites": 3}
    settings = config(method, "none", data=data, model=model or {}, train={"lr": lr})
    return sealfed.run(settings, **options)


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    return run(visits(0), folder, method="finetune", out=folder / "run").folder


@pytest.mark.parametrize(("part", "site"), [(".", None), ("sites/site-1", "site-1")])
def test_the_model_starts_out_predicting_as_the_earlier_one_did(earlier, part, site, tmp_path):
    """Although the new rows have another mean, order of columns, and fewer labels and wards."""
    table = visits(1, shift=8).query("label != 'high' and ward != 'east'").iloc[:, ::-1]
    table = table.assign(weight=np.arange(len(table)) % 17 / 3)
    result = run(table, tmp_path, {"warm_start": earlier / part}, lr=1e-12, out=tmp_path / "run")
    pd.testing.assert_frame_equal(
        sealfed.predict(result.folder, visits(2)), sealfed.predict(earlier, visits(2), site=site)
    )
    assert "no input for it" in result.summary["data"]["unused"]["weight"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.drop(columns="ward"), 'needs the column "ward"'),
        (lambda table: table.replace("west", "south"), 'no input for "south" in "ward"'),
        (lambda table: table.replace("low", "none"), 'no output for the label "none"'),
        (lambda table: table.assign(ward=table.age / 2), "was a category, and is now a number"),
        (lambda table: table.assign(label=table.age / 2), "it predicts a class"),
    ],
)
def test_data_that_the_earlier_model_cannot_take_is_refused(earlier, change, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        run(change(visits(1)), tmp_path, {"warm_start": earlier})


def test_a_weights_file_alone_takes_this_studys_encoding(earlier, tmp_path):
    start = {"warm_start": earlier / "global/model.safetensors"}
    result = run(visits(1, shift=8).replace("low", "none"), tmp_path, start)
    assert "none" in result.schema.labels
    assert result.scaling["mean"][0] > 55
    with pytest.raises(ConfigError, match=r"(?s)not this model's.*size mismatch"):
        run(visits(1).drop(columns="ward"), tmp_path, start)


@pytest.mark.parametrize("file", ["model.json", "model.safetensors"])
@pytest.mark.parametrize("content", ["", "[]", '{"scaling": 3}'])
def test_a_damaged_or_missing_model_is_named(earlier, file, content, tmp_path):
    with pytest.raises(ConfigError, match="holds no model"):
        run(visits(1), tmp_path, {"warm_start": tmp_path / "copy"})
    shutil.copytree(earlier / "global", tmp_path / "copy")
    (tmp_path / "copy" / file).write_text(content)
    with pytest.raises(DataError, match=file):
        run(visits(1), tmp_path, {"warm_start": tmp_path / "copy"})


def test_frozen_weights_are_loaded_and_a_resumed_run_needs_the_same_start(tmp_path):
    def go(model, start=None, seed=0, **options):
        settings = config("fedavg", "none", seed=seed, model={"warm_start": start})
        return sealfed.run(settings, model=model, sites=blobs(), **options).state_dict()

    first, model = go(small_net, out=tmp_path / "first"), small_net()
    model[0].requires_grad_(False)
    second = go(model, tmp_path / "first", out=tmp_path / "second")
    assert torch.equal(second["0.weight"], first["0.weight"])
    assert not torch.equal(second["2.weight"], first["2.weight"])

    moved = (tmp_path / "first").rename(tmp_path / "moved")
    assert same(go(model, moved, out=tmp_path / "second", resume=True), second)
    go(small_net, seed=1, out=moved, overwrite=True)
    with pytest.raises(ConfigError, match=r"the model of model\.warm_start is"):
        go(model, moved, out=tmp_path / "second", resume=True)
