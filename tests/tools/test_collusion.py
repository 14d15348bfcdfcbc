"""With some sites' secrets, the audit reads what the masks leave open and nothing else."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from helpers import blobs, config
from sklearn.datasets import load_digits
from typer.testing import CliRunner

import sealfed
from sealfed import ConfigError, DataError
from sealfed.cli import app
from sealfed.output.collusion_record import CollusionRecord
from sealfed.tools.audit import verdict
from sealfed.tools.audit.colluders import Colluders
from sealfed.tools.audit.transcript import Transcript

MASKED = ["ckks", "secagg"]


@pytest.fixture(scope="module")
def digits():
    data = load_digits()
    inputs, labels = torch.tensor(data.images[:, None] / 16).float(), torch.tensor(data.target)
    return {
        n: ((inputs[at::5][: 60 + at], labels[at::5][: 60 + at]), None)
        for at, n in enumerate("abcde")
    }


def settings(protection, colluders, rounds=1, train=None, **more):
    train = {"steps": 1, "batch_size": 4} | (train or {})
    more |= {"model": {"name": "mlp"}, "train": train, "audit": {"colluders": list(colluders)}}
    return config("fedavg", protection, rounds, **more)


def audited(out, sites, study, number=None, **options):
    sealfed.run(study, sites=sites, out=out, record=True, **options)
    return sealfed.audit(out, sites=sites, round=number)


@pytest.mark.parametrize("protection", MASKED)
@pytest.mark.parametrize("colluders", ["abc", "bce"])  # The first member adds the pad of secagg.
def test_three_of_five_read_no_upload_but_learn_the_total(tmp_path, digits, protection, colluders):
    found = audited(tmp_path, digits, settings(protection, colluders))
    collusion = found["collusion"]
    assert {each["site"] for each in collusion["uploads"]} == set("abcde") - set(colluders)
    assert collusion["upload_cosine"] < collusion["chance_cosine"] < 0.2
    assert collusion["control_cosine"] > 0.9999
    assert collusion["attacks"][0]["similarity"] < collusion["blind_guess"]["similarity"]
    assert not found["leak"]
    assert collusion["total"]["cosine"] > 0.9999
    assert collusion["member_changes"] == []
    # One step on eight images: the total itself gives some of them away.
    assert verdict.winners(collusion["total"]) == "dense-layer"
    assert (tmp_path / "audit.html").read_text(encoding="utf-8").count("callout bad") == 2
    assert "read nothing" in found["verdict"]
    assert "total of the other 2 members" in found["verdict"]


@pytest.mark.parametrize(
    ("protection", "colluders"),
    [
        ("ckks-classic", "abc"),
        ("ckks", "abce"),
        ("secagg", "abce"),
        ("secagg", "bcde"),
        ("none", "a"),
    ],
)
def test_an_upload_with_no_unknown_mask_is_recovered(tmp_path, digits, protection, colluders):
    found = audited(tmp_path, digits, settings(protection, colluders))
    collusion = found["collusion"]
    assert min(each["cosine"] for each in collusion["uploads"]) > 0.99
    assert collusion["attacks"][0]["similarity"] > 0.95
    assert found["leak"]
    assert bool(verdict.winners(found)) == (protection == "none")
    assert "it read the update of" in (tmp_path / "audit.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("protection", MASKED)
def test_the_reading_is_the_plain_upload_and_needs_no_truth(tmp_path, digits, protection):
    sealfed.run(settings("none", ""), sites=digits, out=tmp_path / "plain", record=True)
    plain = Transcript(tmp_path / "plain").uploads(1, "d")[0]
    study, out = settings(protection, "abce"), tmp_path / "masked"
    sealfed.run(study, sites=digits, out=out, record=True)
    shutil.rmtree(out / "collusion/truth")
    view = Colluders(study, CollusionRecord(out), Transcript(out).attempts(1)[-1])
    [reading] = view.uploads(view.means[0], "d")
    assert reading.weight == 63
    for name, change in reading.changes().items():
        np.testing.assert_allclose(change, plain[name], atol=1e-3 * np.abs(plain[name]).max())
    with pytest.raises(DataError, match="missing or damaged"):
        sealfed.audit(out)


def test_workers_and_a_resumed_run_keep_the_secrets(tmp_path, digits):
    sealfed.run(
        settings("secagg", "abce", 2, {"workers": 2}), sites=digits, out=tmp_path, record=True
    )
    study = settings("secagg", "abce", 4, {"workers": 2})
    sealfed.run(study, sites=digits, out=tmp_path, record=True, resume=True)
    for number in range(1, 5):  # Later rounds send their values within the last round's ranges.
        assert sealfed.audit(tmp_path, round=number)["collusion"]["upload_cosine"] > 0.9999
    kept = [tmp_path / "collusion", *(tmp_path / "collusion").rglob("*")]
    assert not any(path.stat().st_mode & 0o077 for path in kept)
    assert {each.site for each in CollusionRecord(tmp_path).secrets} == set("abce")

    sealfed.run(settings("secagg", "", 5), sites=digits, out=tmp_path, record=True, resume=True)
    assert sealfed.audit(tmp_path, round=5)["collusion"] is None
    found = audited(tmp_path, digits, settings("secagg", ""), overwrite=True)
    assert found["collusion"] is None
    assert not (tmp_path / "collusion").exists()


def two_means(leaver, number, after_a_mean):
    def method(site):
        leaves = (site.name, site.round) == (leaver, number)
        trained = site.train(site.shared)
        if leaves and not after_a_mean:
            raise RuntimeError("gone")
        mean = yield from site.average(trained)
        if leaves:
            raise RuntimeError("gone")
        yield sealfed.share({"flag": np.ones(3)})
        site.shared = mean

    return method


@pytest.mark.parametrize("protection", [*MASKED, "none"])
def test_a_redo_gives_away_the_site_that_left(tmp_path, digits, protection):
    study = settings(protection, "a")
    found = audited(tmp_path, digits, study, method=two_means("c", 1, after_a_mean=True))
    [change] = found["collusion"]["member_changes"]
    assert (change["rounds"], change["left"], change["weight"]) == ([1, 1], ["c"], 62)
    assert change["cosine"] > 0.9999
    assert "round 1 and its redo" in found["verdict"]
    assert found["collusion"]["others"] == ["b", "d", "e"]
    assert sealfed.audit(tmp_path, site="c")["collusion"]["others"] == ["b", "c", "d", "e"]
    transcript = Transcript(tmp_path)
    assert transcript.updates() == {1: ["a", "b", "d", "e"]}
    if protection == "none":
        for sent in (transcript.uploads(1, "b"), transcript.totals(1)):
            assert ["flag" in each for each in sent[:2]] == [False, True]


def test_an_absence_gives_away_much_of_the_update_and_all_of_the_weight(tmp_path):
    train = {"lr": 0.01, "batch_size": 100}
    study = config(rounds=3, model={"name": "mlp"}, train=train, audit={"colluders": ["a"]})
    found = audited(tmp_path, blobs("abcd"), study, method=two_means("c", 2, after_a_mean=False))
    left, back = found["collusion"]["member_changes"]
    assert (left["rounds"], left["left"], left["weight"]) == ([1, 2], ["c"], 36)
    assert (back["rounds"], back["joined"], back["weight"]) == ([2, 3], ["c"], -36)
    assert min(left["cosine"], back["cosine"]) > 0.9
    assert not found["leak"]
    shutil.rmtree(tmp_path / "collusion")
    assert "The members changed" in sealfed.audit(tmp_path)["notes"][-1]


@pytest.mark.parametrize(("colluders", "leak"), [(["north"], False), (["north", "south"], True)])
def test_tokens_come_back_from_an_adapter_only_with_every_mask(tmp_path, colluders, leak):
    wide = {"hidden_size": 128, "initializer_range": 0.05, "num_key_value_heads": 4}
    model = tiny.save(tmp_path / "model", "llama", num_hidden_layers=2, **wide)
    texts = {"east": "jam pot", "north": "BIG SKY", "south": "123 456"}
    sites = {site: ([{"text": text}], None) for site, text in texts.items()}
    study = tiny.settings(
        model,
        "ffa-lora",
        "secagg",
        data={"text": "text"},
        train={"optimizer": "sgd", "lr": 0.1, "steps": 1},
        audit={"colluders": colluders},
    )
    study["method"]["ranks"] = 32
    collusion = audited(tmp_path / "run", sites, study)["collusion"]
    assert collusion["leak"] == leak
    assert max(each["examples_recovered"] for each in collusion["attacks"]) == leak


@pytest.mark.parametrize(
    ("protection", "colluders", "leak"),
    [("ckks", "a", False), ("secagg", "ab", True), ("ckks-classic", "a", True)],
)
def test_the_exact_sums_of_a_regression_are_its_update(tmp_path, protection, colluders, leak):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(120, 4)), columns=list("wxyz"))
    rows.assign(site=list("abc") * 40).to_csv(tmp_path / "rows.csv", index=False)
    study = {
        "data": {"path": str(tmp_path / "rows.csv"), "label": "z", "site": "site"},
        "model": {"name": "linear"},
        "protection": {"name": protection},
        "audit": {"colluders": list(colluders)},
    }
    collusion = audited(tmp_path / "run", None, study)["collusion"]
    assert collusion["leak"] == (collusion["upload_cosine"] > 0.999999) == leak
    assert [collusion["control_cosine"], collusion["total"]["cosine"]] == pytest.approx([1, 1])


def test_the_command_and_what_it_refuses(tmp_path):
    def invoke(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    def study(*colluders):
        return config(rounds=1, audit={"colluders": list(colluders)})

    sites = blobs(["<b>", "[/red]", "c"])
    with pytest.raises(ConfigError, match="--record"):
        sealfed.run(study("c"), sites=sites, out=tmp_path)
    with pytest.raises(ConfigError, match='"nobody", which is not a site'):
        sealfed.run(study("nobody"), sites=sites, out=tmp_path, record=True)
    with pytest.raises(ConfigError, match="every site"):
        sealfed.run(study(*sites), sites=sites, out=tmp_path, record=True)
    with pytest.raises(ConfigError, match="for simulation"):
        sealfed.provision(study("c"), sites=["a", "b", "c"], address="localhost:1", out=tmp_path)
    assert not list(tmp_path.iterdir())

    sealfed.run(study("<b>"), sites=sites, out=tmp_path, record=True)
    shown = " ".join(invoke("audit", tmp_path).stdout.split())
    assert all(words in shown for words in ("read nothing", "do learn the total", "some left"))
    assert json.loads((tmp_path / "audit.json").read_text())["collusion"]["colluders"] == ["<b>"]
    assert "secrets of &lt;b&gt;" in (tmp_path / "audit.html").read_text(encoding="utf-8")
    with pytest.raises(ConfigError, match="Choose another site"):
        sealfed.audit(tmp_path, site="<b>")


def test_the_audit_reads_a_roll_call_of_two_pages(tmp_path):
    names = [f"s{index:02}" for index in range(66)]
    study = settings("secagg", names[:-1])
    found = audited(tmp_path, blobs(names, rows=8), study)
    assert found["collusion"]["upload_cosine"] > 0.9999
