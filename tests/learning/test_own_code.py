"""Users' own loaders, losses, metrics, data sets and inputs."""

import json
import random
import runpy
import shutil
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blobs, config, same, settled, small_net
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from typer.testing import CliRunner

import sealfed
from sealfed import ConfigError, DataError
from sealfed.cli import app
from sealfed.config import compatibility
from sealfed.tools.sweep import object_digests
from sealfed.tools.sweep.comparison import Comparison

EXAMPLES = Path(__file__).parents[2] / "examples"

TASK = """
import numpy as np, torch

def load(path):
    with np.load(path) as file:
        return torch.utils.data.TensorDataset(torch.tensor(file["x"]), torch.tensor(file["y"]))

def metrics(outputs, targets):
    return {"margin": outputs[:, 1] - outputs[:, 0]}
"""


def plain(**more):
    return config(protection="none", **more)


def relabelled(change):
    return {name: [(x, change(y)) for x, y in parts] for name, parts in blobs().items()}


def held_out(sites):
    return map(torch.cat, zip(*(test for _, test in sites.values()), strict=True))


@pytest.fixture
def arrays(tmp_path, monkeypatch):
    """The [data] table for three files that a loader reads."""
    monkeypatch.chdir(tmp_path)
    Path("task.py").write_text(TASK)
    for name, ((x, y), _) in blobs().items():
        np.savez(f"{name}.npz", x=x.numpy(), y=y.numpy())
    return {"path": "*.npz", "loader": "task.py:load"}


def test_the_segmentation_example_is_run_planned_and_evaluated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("segmentation.py", "segmentation.toml"):
        shutil.copy(EXAMPLES / name, name)
    code = runpy.run_path("segmentation.py", run_name="__main__")
    result = sealfed.run("segmentation.toml", out="run")
    model, dice = result.model(), {}
    for site in ("north", "south", "west"):
        scans, masks = map(torch.stack, zip(*code["load"](Path("scans", site))[1], strict=True))
        found, masks = (model(scans) > 0).flatten(1), masks.bool().flatten(1)
        dice[site] = float((2 * (found & masks).sum(1) / (found.sum(1) + masks.sum(1))).mean())
    assert result.summary["global"]["dice"] == pytest.approx(np.mean([*dice.values()]))
    assert min(dice.values()) > 0.7 and model[0].out_channels == 8
    assert sealfed.plan("segmentation.toml")["sites"] == dict.fromkeys(dice, 32)
    assert "dice on the test rows" in Path("run/report.html").read_text(encoding="utf-8")
    monkeypatch.chdir("scans")
    printed = CliRunner().invoke(app, ["evaluate", "../run", "west", "--json"]).stdout
    assert json.loads(printed)["dice"] == pytest.approx(dice["west"])


def test_each_match_is_a_site_and_one_data_set_can_be_split(arrays):
    def sizes(**data):
        sites = settled(plain(data=arrays | data)).sites
        return {name: (len(site.train), len(site.test)) for name, site in sites.items()}

    assert sizes() == {"a": (19, 5), "b": (24, 6), "c": (29, 7)}
    assert sizes(sites=2, test_share=0) == {"b": (30, 0), "c": (36, 0)}
    assert sum(map(sum, sizes(path="c.npz", split="dirichlet", sites=2).values())) == 36
    with pytest.raises(DataError, match="matches 1 path"):
        sizes(path="c.npz")
    with pytest.raises(DataError, match=r"data\.loader cannot read .*task\.py"):
        sizes(path="*")


def test_with_a_split_by_content_a_new_example_moves_no_other(arrays):
    def tested():
        test = settled(plain(data=arrays | {"split_by": "content"})).sites["c"].test
        return {tuple(row) for row in test.inputs.tolist()}

    before = tested()
    with np.load("c.npz") as file:
        np.savez("c.npz", x=np.float32([[9] * 4, *file["x"]]), y=[1, *file["y"]])
    assert before and tested() - {(9,) * 4} == before


def test_sites_compare_the_files_and_not_their_paths(arrays):
    def terms(file):
        return compatibility.of_sites(plain(eval={"metrics": f"{file}:metrics"}))

    shutil.copy("task.py", "copy.py")
    assert terms("task.py") == terms("copy.py")
    Path("copy.py").write_text(TASK.replace("- outputs", "+ outputs"))
    assert "eval.metrics" in compatibility.differences(terms("task.py"), terms("copy.py"), "there")


def test_metrics_are_pooled_means_without_undefined_values():
    def metrics(outputs, targets):
        positive = outputs[:, 1].where(targets == 1, torch.nan)
        return {"positive": positive, "accuracy": targets.numpy(), "huge": positive * torch.inf}

    sites = blobs()
    without_test = {"d": (sites["a"][0], None)}
    result = sealfed.run(config(rounds=1), sites=sites | without_test, metrics=metrics)
    (inputs, labels), scores = held_out(sites), result.summary["global"]
    assert scores["positive"] == pytest.approx(result.model()(inputs)[labels == 1, 1].mean().item())
    assert scores["accuracy"] == pytest.approx(labels.float().mean().item())
    assert scores["huge"] is None and "accuracy_ci" not in scores


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"metrics": lambda o, t: {"m": o.mean()}}, "not the batch's mean"),
        ({"metrics": lambda o, t: t}, "must give a dict"),
        ({"metrics": lambda o, t: {"loss": t}}, "Rename it"),
        ({"sites": relabelled(lambda y: torch.stack([y, y], 1).float())}, "no built-in loss fits"),
        ({"sites": relabelled(lambda y: y * 2.5), "model": nn.Linear(4, 1)}, r"train\.loss"),
        ({"model": nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())}, "ends in a sigmoid"),
    ],
)
def test_a_loss_or_metric_that_cannot_work_is_refused_before_training(given, message):
    with pytest.raises(ConfigError, match=message):
        sealfed.run(plain(), **{"model": small_net, "sites": blobs()} | given)


@pytest.mark.parametrize(
    ("outputs", "change"),
    [(1, lambda y: y), (1, lambda y: y.float()[:, None]), (2, lambda y: torch.stack([y, y], 1))],
)
def test_one_output_for_each_label_gets_binary_cross_entropy(outputs, change):
    def binary(logits, targets):
        return nn.BCEWithLogitsLoss()(logits, targets.float().reshape(logits.shape))

    given = {"sites": relabelled(change), "model": lambda: nn.Linear(4, outputs)}
    found, expected = (sealfed.run(plain(), loss=loss, **given) for loss in (None, binary))
    torch.testing.assert_close(found.state_dict(), expected.state_dict())
    if outputs == 1:
        inputs, labels = held_out(blobs())
        right = (found.model()(inputs)[:, 0] > 0) == labels
        assert found.summary["global"]["accuracy"] == pytest.approx(right.float().mean().item())


def test_ignored_labels_count_in_no_score():
    sites = relabelled(lambda y: y.masked_fill(torch.arange(len(y)) < 13, -100))
    result = sealfed.run(plain(train={"batch_size": 4, "micro_batch_size": 2}), sites=sites)
    inputs, labels = held_out(sites)
    logits, scores = result.model()(inputs), result.summary["global"]
    assert scores["loss"] == pytest.approx(nn.functional.cross_entropy(logits, labels).item())
    right = (logits.argmax(1) == labels)[labels >= 0]
    assert scores["accuracy"] == pytest.approx(right.float().mean().item())


class TwoInputs(nn.Linear):
    def forward(self, inputs):
        left, right = inputs.values() if isinstance(inputs, dict) else inputs
        return super().forward(torch.cat([left, right], 1))


@pytest.mark.parametrize("method", ["ditto", "pooled"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda x, y: ((x[:, :3], x[:, 3:].double().numpy()), y),
        lambda x, y: [({"a": row[:3], "b": row[3:]}, t) for row, t in zip(x, y, strict=True)],
    ],
)
def test_tuples_and_dicts_train_as_one_tensor_does(wrap, method):
    sites = {name: [wrap(*part) for part in parts] for name, parts in blobs().items()}
    found = sealfed.run(plain(method=method), sites=sites, model=lambda: TwoInputs(4, 2))
    expected = sealfed.run(plain(method=method), sites=blobs(), model=lambda: nn.Linear(4, 2))
    assert same(found.state_dict(), expected.state_dict())


class Sequences(torch.utils.data.Dataset):
    """Examples of several lengths, with noise from each of three generators in their targets."""

    def __init__(self, size):
        self.size, self.targets_read = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.targets_read.append(random.random() + np.random.rand() + torch.rand(()).item())
        return {"words": torch.arange(1, 2 + index % 3), "target": self.targets_read[-1]}

    @staticmethod
    def collate_fn(items):
        words = pad_sequence([item["words"] for item in items], batch_first=True)
        return words, torch.tensor([[item["target"]] for item in items])


def test_a_data_set_is_read_lazily_with_its_own_collation_and_repeatable_augmentation(tmp_path):
    def run(rounds, size=100_000, **options):
        sites = {name: (Sequences(size), None) for name in "ab"}
        settings = plain(rounds=rounds, train={"steps": 2})
        given = {"model": lambda: nn.EmbeddingBag(4, 1), "loss": nn.MSELoss()}
        result = sealfed.run(settings, sites=sites, **given, **options)
        return result.state_dict(), sites["a"][0].targets_read

    whole, read = run(2)
    assert len(set(read[-40:])) == 40
    assert len(run(1, out=tmp_path)[1]) < 200
    assert same(run(2, out=tmp_path, resume=True)[0], whole)
    with pytest.raises(ConfigError, match="cannot be resumed"):
        run(3, size=99_999, out=tmp_path, resume=True)


def test_mapped_arrays_stay_on_disk(tmp_path):
    sites = {}
    for name, ((x, y), test) in blobs().items():
        np.save(tmp_path / name, x.numpy())
        sites[name] = (np.load(tmp_path / f"{name}.npy", mmap_mode="r"), y.numpy()), test
    assert not hasattr(settled(plain(), sites=sites).sites["a"].train, "inputs")
    assert same(*(sealfed.run(plain(), sites=each).state_dict() for each in (sites, blobs())))


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: rows,
        lambda rows: (rows[:20], rows[20:]),
        lambda rows: ((rows[["dose", "ward"]], rows["label"]), None),
    ],
)
def test_data_frames_are_tables(form, tmp_path):
    draw = np.random.default_rng(0)
    rows = pd.DataFrame({"dose": draw.normal(500, 50, 90), "ward": draw.choice(["x", "y"], 90)})
    rows["label"] = np.where(rows["dose"] > 500, "high", "low")
    sites = {name: form(rows[start::3]) for start, name in enumerate("abc")}
    given = {"model": lambda shape: nn.Linear(shape[0], 1), "metrics": lambda o, t: {"logit": o}}
    result = sealfed.run(plain(rounds=8, train={"lr": 0.5}), sites=sites, out=tmp_path, **given)
    assert result.summary["data"]["used"] == {"dose": "number", "ward": "2 categories"}
    scores = sealfed.evaluate(tmp_path, rows, **given)
    risks = sealfed.predict(tmp_path, rows, model=given["model"])["probability_low"]
    assert scores["accuracy"] > 0.9
    assert scores["logit"] == pytest.approx(np.log(risks / (1 - risks)).mean(), abs=0.01)


def test_own_code_is_refused_where_it_would_be_ignored():
    with pytest.raises(ConfigError, match=r"train\.loss does not apply"):
        sealfed.Config(model={"name": "some/model"}, train={"loss": "task.py:loss"})
    with pytest.raises(ConfigError, match="unexpected keyword argument 'width'"):
        sealfed.run(plain(model={"options": {"width": 3}}), sites=blobs())


def test_a_sweep_takes_objects_and_repeats_no_run_with_the_same_ones(tmp_path):
    def sweep(**more):
        settings = {"rounds": 1, "protection": {"name": "none"}, "method": {"name": "fedavg"}}
        given = {"sites": blobs(), "model": lambda width: nn.Linear(4, width)}
        given["metrics"] = lambda outputs, targets: {"width": [outputs.shape[1]] * len(targets)}
        vary = ["model.options.width=2,3"]
        return sealfed.sweep(settings, tmp_path, vary=vary, jobs=1, **given, **more)

    rows = sweep()
    assert [row["global.width"] for row in rows] == [2, 3]
    assert sweep() == rows
    assert [row["width"] for row in Comparison.read(tmp_path).table(brief=True)] == ["2", "3"]
    with pytest.raises(ConfigError, match="method= replaces it"):
        sealfed.sweep({}, tmp_path, vary=["method.name=fedavg,ditto"], method="local")


def test_an_edited_object_has_another_digest():
    def builder(source):
        names = {"nn": nn, "__name__": "notebook"}
        exec(f"def net(): return {source}\nbuild = lambda: net()", names)
        return names["build"]

    def objects():
        return [
            *map(builder, ["nn.Linear(4, 2)", "nn.Linear(4, 3)"]),
            *(nn.Sequential(layer) for layer in (nn.ReLU(), nn.Tanh(), nn.Dropout(0.1))),
            *(blobs(), relabelled(lambda y: 1 - y), Sequences(3), Sequences(4)),
            *(pd.DataFrame({"a": [cell]}) for cell in "xy"),
        ]

    first, second = (list(map(object_digests.digest, objects())) for _ in range(2))
    assert first == second and len(set(first)) == len(first)


def test_a_site_that_runs_out_of_memory_frees_it_for_the_next():
    held, alive = [], []

    def loss(outputs, targets):
        if torch.is_grad_enabled() and not held:
            held.append(weakref.ref(outputs))
            try:
                raise torch.OutOfMemoryError("out of memory")
            except RuntimeError as error:
                raise ValueError("The step failed.") from error
        alive.extend(each() is not None for each in held)
        return nn.functional.cross_entropy(outputs, targets)

    sealfed.run(plain(rounds=1), sites=blobs("abcd"), loss=loss)
    assert alive and not any(alive)
