"""The attacks recover what is readable, and nothing of what is not."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from helpers import config
from sklearn.datasets import load_digits
from typer.testing import CliRunner

import sealfed
from sealfed import Config, ConfigError, DataError
from sealfed.cli import app
from sealfed.tools.audit import leaks, sparse, text_attacks
from sealfed.tools.audit.transcript import Transcript

WIDE = {"hidden_size": 128, "num_hidden_layers": 2, "initializer_range": 0.05}
TEXTS = {"north": ["jam pot", "red fox"], "south": ["BIG SKY", "WHO 123"]}
SITES = {site: ([{"text": text} for text in texts], None) for site, texts in TEXTS.items()}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Rotary and absolute positions."""
    more = {
        "llama": {"num_key_value_heads": 4},
        "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    }
    return {k: tiny.save(tmp_path_factory.mktemp(k), k, **WIDE | more[k]) for k in more}


def recorded(
    out, model, name="cka-lora", protection="ckks", rounds=2, sites=SITES, data=None, **method
):
    train = {"optimizer": "sgd", "lr": 0.1, "steps": 1}
    settings = tiny.settings(
        model, name, protection, rounds, data=data or {"text": "text"}, train=train
    )
    settings["method"] |= {"ranks": 32, "quotas": False} | method
    sealfed.run(settings, sites=sites, out=out, record=True)
    return out


def audited(*arguments, number=None, **options):
    found = sealfed.audit(
        recorded(*arguments, **options), sites=options.get("sites", SITES), round=number
    )
    return found, {attack["name"]: attack for attack in found["attacks"]}


def tokens(attack):
    return attack["token_recall"], attack["token_precision"]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_dager_reads_the_sentences_when_no_column_is_hidden(tmp_path, models, kind):
    found, attacks = audited(tmp_path, models[kind], hidden_columns=0)
    assert tokens(attacks["dager"]) == (1, 1)
    assert attacks["dager"]["rouge_l"] == attacks["dager"]["examples_recovered"] == 1
    assert found["leak"]
    assert found["blind_guess"]["token_recall"] < 0.2
    assert "<td>red fox</td>" in (tmp_path / "audit.html").read_text(encoding="utf-8")
    assert "fox" not in (tmp_path / "audit.json").read_text()


def test_hidden_columns_stop_only_the_attack_that_does_not_adapt(tmp_path, models):
    _, attacks = audited(tmp_path, models["llama"], rounds=3, number=3, hidden_columns=6)
    assert attacks["dager"]["token_recall"] == 0
    assert attacks["dager-adapted"]["token_recall"] == 1
    # By now the global adapter gives away the other site's tokens too.
    assert attacks["dager-adapted"]["tokens_named"] <= len(
        set("".join(map("".join, TEXTS.values())))
    )


@pytest.mark.parametrize(
    ("method", "protection"),
    [
        ("she-lora", "ckks"),
        ("maskcrypt", "ckks"),
        ("lora", "none"),
        ("hetlora", "none"),
        ("ffa-lora", "none"),
    ],
)
def test_every_method_that_leaves_something_readable_leaks(tmp_path, models, method, protection):
    options = {"budgets": [2, 5], "hidden_share": 0.002, "ranks": 48}
    found, attacks = audited(tmp_path, models["llama"], method, protection, **options)
    assert found["leak"]
    assert min(tokens(attacks["dager-adapted"])) > 0.9


def test_a_classifier_leaks_though_its_head_is_hidden(tmp_path, models):
    rows = {"north": ["jam", "pot", "fox"], "south": ["BIG", "SKY", "WHO"]}
    sites = {
        s: ([{"text": t, "label": n} for n, t in enumerate(texts)], None)
        for s, texts in rows.items()
    }
    _, attacks = audited(
        tmp_path, models["llama"], sites=sites, data={"text": "text", "label": "label"}
    )
    assert min(tokens(attacks["dager-adapted"])) > 0.85


def test_against_the_default_no_attack_names_a_token(tmp_path, models):
    found, attacks = audited(tmp_path, models["llama"], "lora")
    assert [tokens(attack) for attack in attacks.values()] == [(0, 0)] * 3
    assert not found["leak"]
    assert found["readable_values"] == 0
    assert len(found["inventory"]) == len(list((tmp_path / "transcript").iterdir()))


def test_the_attacks_need_only_the_transcript_the_config_and_the_model(tmp_path, models):
    run = recorded(tmp_path / "run", models["llama"], ranks=4)
    shutil.copytree(run / "transcript", tmp_path / "server/transcript")
    settings = Config.load(run / "config.toml")
    shutil.rmtree(run)
    guess = text_attacks.attack(settings, Transcript(tmp_path / "server"), 2, "north")["sparse"]
    tokenizer = text_attacks.BaseModelInfo.open(settings).tokenizer
    assert set(tokenizer.decode(list(guess.tokens), skip_special_tokens=True)) == set(
        "jam pot red fox"
    )


@pytest.mark.parametrize("seed", range(5))
def test_dropped_columns_are_found_wherever_they_were(seed):
    random = np.random.default_rng(seed)
    whole = random.normal(size=(2, 60))
    kept = np.delete(np.arange(60), [0, 1, 59, *random.choice(60, 9)])
    short = whole[:, kept] + 0.001 * random.normal(size=(2, len(kept)))
    assert leaks.kept_columns(short, whole, np.zeros(60, bool)).tolist() == kept.tolist()


def test_pursuit_finds_a_planted_set_and_nothing_in_noise():
    torch.manual_seed(0)
    atoms = torch.nn.functional.normalize(torch.randn(3000, 200))
    planted = torch.linalg.qr(atoms[100:150].T @ torch.randn(50, 8)).Q
    assert sorted(sparse.pursue(atoms, planted)) == list(range(100, 150))
    assert sparse.pursue(atoms, torch.linalg.qr(torch.randn(200, 8)).Q) == []


@pytest.mark.parametrize(
    ("protection", "leak"), [("none", True), ("ckks", False), ("ckks-classic", False)]
)
def test_images_come_back_from_a_dense_layer_only_in_plaintext(tmp_path, protection, leak):
    digits = load_digits()
    inputs, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    sites = {name: ((inputs[start::3], labels[start::3]), None) for start, name in enumerate("abc")}
    settings = config(
        "fedavg", protection, 1, model={"name": "mlp"}, train={"steps": 1, "batch_size": 4}
    )
    sealfed.run(settings, sites=sites, out=tmp_path, record=True)
    found = sealfed.audit(tmp_path, sites=sites, site="b")
    assert found["examples"] == 4
    assert found["leak"] == leak
    assert (max(attack["similarity"] for attack in found["attacks"]) > 0.98) == leak
    assert 'alt="recovered"' in (tmp_path / "audit.html").read_text(encoding="utf-8")
    assert sealfed.audit(tmp_path)["attacks"] == []


def test_the_command_on_a_table_and_on_what_it_cannot_audit(tmp_path):
    def invoke(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    sets = ["rounds=1", "protection.name=none", "train.steps=1", "train.batch_size=1"]
    invoke("run", *(f"--set={each}" for each in sets), "--record", "--out", tmp_path)
    shown = invoke("audit", tmp_path).stdout
    assert all(words in shown for words in ("could recover", "proves nothing", "true examples"))
    found = json.loads((tmp_path / "audit.json").read_text())
    assert found["attacks"][0]["similarity"] == pytest.approx(1)
    assert found["attacks"][0].keys() == found["blind_guess"].keys()
    assert (tmp_path / "audit.html").stat().st_mode & 0o077 == 0
    with pytest.raises(ConfigError, match='no upload from "nobody"'):
        sealfed.audit(tmp_path, site="nobody")
    shutil.rmtree(tmp_path / "transcript")
    with pytest.raises(DataError, match="--record"):
        sealfed.audit(tmp_path)
