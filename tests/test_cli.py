"""The command and the folder that it leaves."""

import json
from pathlib import Path

import pytest
import torch
from helpers import blobs, config, same, small_net
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from typer.testing import CliRunner

import sealfed
from sealfed.base import wire
from sealfed.cli import app
from sealfed.learning import models

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    return CliRunner().invoke(app, ["run", *map(str, arguments)], catch_exceptions=False)


def read(path):
    return json.loads(Path(path).read_text())


def test_the_demo_learns_and_its_folder_is_enough_to_predict():
    done = run("--set", "rounds=8")
    [folder] = Path("runs").iterdir()
    summary = read(folder / "summary.json")
    assert done.exit_code == 0
    assert f"accuracy {summary['personal']['accuracy']:.1%}" in done.stdout
    assert (summary["method"], summary["protection"]) == ("ditto", "ckks")
    assert summary["clear_values"] == summary["bytes_up_split"]["clear"] == 0
    assert len((folder / "rounds.jsonl").read_text().splitlines()) == 8

    card, digits = read(folder / "global/model.json"), load_digits()
    model = models.BUILT_IN[card["model"]](card["shape"], card["classes"])
    model.load_state_dict(load_file(folder / "global/model.safetensors"))
    inputs = (digits.data - card["scaling"]["mean"]) / card["scaling"]["std"]
    predicted = [card["labels"][i] for i in model(torch.tensor(inputs).float()).argmax(1)]
    assert (predicted == digits.target).mean() > 0.85


@pytest.mark.parametrize("protection", ["ckks", "ckks-classic", "none"])
def test_the_transcript_is_every_byte_that_was_counted(protection):
    settings = config("ditto", protection, fraction=0.7)
    summary = sealfed.run(settings, model=small_net, sites=blobs(), out="out", record=True).summary
    assert summary == read("out/summary.json")
    for way in ("up", "down"):
        recorded = sum(file.stat().st_size for file in Path("out/transcript").glob(f"*-{way}-*"))
        assert recorded == summary[f"bytes_{way}"] == sum(summary[f"bytes_{way}_split"].values())
    assert summary["clear_values"] == (58 if protection == "none" else 0)


def test_no_file_of_a_run_holds_the_key(monkeypatch, key):
    monkeypatch.setattr("sealfed.protocol.site.SiteKeys", lambda keys: key.keys)
    sealfed.run(config(fraction=0.7), model=small_net, sites=blobs(), out="out", record=True)
    written = b"".join(file.read_bytes() for file in Path("out").rglob("*.*"))
    seal_key, secret = wire.unpack(key.to_bytes()).parts
    assert key.id.encode() in written
    assert not any(bytes(part) in written for part in (seal_key[5000:5032], secret))


def test_a_model_and_a_method_from_files_and_a_rerun_from_the_folder():
    first = run(EXAMPLES / "custom.toml", "--set", "rounds=2", "--out", "first")
    second = run("first/config.toml", "--out", "second")
    assert (first.exit_code, second.exit_code) == (0, 0)
    assert same(*(load_file(f"{out}/global/model.safetensors") for out in ("first", "second")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.toml"], "Cannot read the config absent.toml"),
        (["broken.toml"], "broken.toml is not TOML"),
        (["empty.toml"], "data.path is missing"),
        (["--set", "train.lrr=1"], 'Did you mean "train.lr"?'),
        (["--set", "data.path=[absent].parquet"], "[absent].parquet, which does not exist"),
        (["--set", "data.label=lable"], 'no column "lable". Did you mean "label"?'),
        (["--set", "data.site=clinic"], 'no column "clinic"'),
        (["--set", "model.name=cnn"], "needs images"),
        (["--set", "model.name=absent.py:build"], "does not exist"),
        (["--set", "model.name=net.py:biuld"], 'Did you mean "build"?'),
        (["--set", "model.name=net.py:build"], "do not fit the data"),
        (["--set", "train.device=abacus"], "train.device"),
        (["--set", "min_sites=7"], "There are 6 site(s)"),
        (["--set", "method.name=fedper", "--set", "method.head=tail"], "method.head"),
    ],
)
def test_bad_input_gets_one_message_and_nothing_is_written(arguments, message):
    Path("broken.toml").write_text("rounds = = 3")
    Path("empty.toml").touch()
    Path("net.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(3, 10)")
    done = run(*arguments, "--out", "out")
    assert done.exit_code == 1
    [line] = done.stderr.strip().splitlines()
    assert message in line
    assert not Path("out").exists()


def test_a_run_is_replaced_only_when_asked_and_only_by_a_valid_one():
    quick = ["--set", "rounds=1", "--out", "out"]
    run(*quick, "--record")
    Path("out/notes.txt").write_text("mine")
    before = read("out/summary.json")
    assert "--overwrite" in run(*quick).stderr
    assert run(*quick, "--overwrite", "--set", "data.label=absent").exit_code == 1
    assert read("out/summary.json") == before

    assert run(*quick, "--overwrite", "--set", "method.name=local").exit_code == 0
    left = {path.name for path in Path("out").iterdir()}
    assert left == {
        "checkpoint",
        "report.html",
        "config.toml",
        "notes.txt",
        "rounds.jsonl",
        "sites",
        "summary.json",
    }


def test_a_folder_that_is_not_a_run_is_never_cleared():
    Path("sites").mkdir()
    assert "not part of a run" in run("--out", ".", "--overwrite").stderr
    assert Path("sites").exists()


def test_a_sites_name_stays_inside_the_folder():
    names = ["..", "../up", "/root", "a b", "Zürich"]
    sealfed.run(config(rounds=1), model=small_net, sites=blobs(names), out="out", record=True)
    assert [path.name for path in Path().iterdir()] == ["out"]
    assert {read(card)["site"] for card in Path("out/sites").glob("*/model.json")} == set(names)
    with pytest.raises(sealfed.DataError, match="differ only in case"):
        sealfed.run(config(), model=small_net, sites=blobs("aA"), out="other")


def test_a_run_that_stops_keeps_its_last_whole_round():
    def breaks(site):
        site.shared = yield from site.average(site.train(site.shared))
        if site.round == 2:
            raise RuntimeError("out of ink")

    with pytest.raises(sealfed.FederationError, match=r"(?s)Round 2 stopped.*out of ink"):
        sealfed.run(config(), model=small_net, sites=blobs(), method=breaks, out="out")
    one_round = sealfed.run(config(rounds=1), model=small_net, sites=blobs())
    assert same(load_file("out/global/model.safetensors"), one_round.state_dict())
    assert not Path("out/summary.json").exists()
