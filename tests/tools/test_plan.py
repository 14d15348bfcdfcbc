"""A plan against the run that it plans."""

import json
from collections import Counter

import pytest
import tiny
import transformers
from typer.testing import CliRunner

import sealfed
from sealfed import Config
from sealfed.cli import app
from sealfed.tools.plan import outline
from sealfed.tools.plan.link import Link

DIGITS = {"rounds": 3, "data": {"path": "sklearn://digits", "split": "iid", "sites": 4}}


def assert_predicts(config):
    plan, summary = sealfed.plan(config), sealfed.run(config).summary
    for way in ("bytes_up", "bytes_down"):
        assert plan[way] == pytest.approx(summary[way], rel=0.02)
    assert plan["shared_values"] == summary["shared_values"]
    return plan, summary


@pytest.fixture
def texts(tmp_path):
    rows = [
        row | {"site": site} for site, (train, _) in tiny.colour_sites(10).items() for row in train
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {"path": tmp_path / "rows.jsonl", "site": "site"}


@pytest.mark.parametrize(
    "overrides",
    [
        "method.name=ditto",
        "method.name=fedper protection.name=none",
        "method.name=local eval.rows=0",
        "method.name=finetune fraction=0.3 data.sites=12",
        "method.name=maskcrypt",
        "method.name=nbafl",
        "method.name=fedavg eval.folds=2",
    ],
)
def test_it_predicts_a_runs_bytes(overrides):
    assert_predicts(Config.changed(DIGITS, overrides.split()))


def test_the_recommended_primes_meet_the_tolerance_and_smaller_ones_do_not():
    [best] = (
        each
        for each in sealfed.plan(DIGITS, tolerance=1e-5)["protections"]
        if each.get("recommended")
    )
    outer, inner, _ = best["primes"]
    for bits, meets in ((inner, True), (inner - 2, False)):
        protection = {"name": "ckks-classic", "outer": outer, "inner": bits}
        settings = DIGITS | {"rounds": 1, "protection": protection, "eval": {"error": True}}
        plan, summary = assert_predicts(settings)
        [own] = (each for each in plan["protections"] if each["configured"])
        assert own["l1_error"] == pytest.approx(summary["l1_error"], rel=0.2)
        assert (summary["l1_error"] < 1.1e-5) == meets


@pytest.mark.parametrize("method", ["lora", "cka-lora", "she-lora", "hetlora", "maskcrypt"])
def test_it_predicts_an_adapters_bytes(llama, texts, method):
    assert_predicts(tiny.settings(llama, method, data=texts))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
def test_a_models_config_alone_gives_the_same_sizes(tmp_path, texts, kind):
    whole = tiny.save(tmp_path / "whole", kind)
    transformers.AutoConfig.from_pretrained(whole).save_pretrained(tmp_path / "bare")
    data = texts | ({"text": "prompt", "label": "response"} if kind == "bert" else {})
    loaded, sketched = (
        sealfed.plan(tiny.settings(m, data=data)) for m in (whole, str(tmp_path / "bare"))
    )
    assert sketched["language"]["from_config_alone"] > loaded["language"]["from_config_alone"]
    assert sketched["language"]["weights"] == loaded["language"]["weights"]
    assert (sketched["bytes_up"], sketched["shared_values"]) == (
        loaded["bytes_up"],
        loaded["shared_values"],
    )


def test_a_model_of_billions_is_sized_without_its_weights(tmp_path, texts):
    shape = {"hidden_size": 3200, "intermediate_size": 8640, "num_hidden_layers": 26}
    transformers.LlamaConfig(**shape, num_attention_heads=32).save_pretrained(tmp_path / "3b")
    assert not outline.is_small_and_local(str(tmp_path / "3b"))
    plan = sealfed.plan(
        tiny.settings(str(tmp_path / "3b"), "cka-lora", data=texts, model_={"targets": "q_proj"})
    )
    block = 4 * 3200**2 + 3 * 3200 * 8640 + 2 * 3200
    assert plan["language"]["parameters"] == 26 * block + 2 * 32_000 * 3200 + 3200
    assert plan["language"]["adapter"] == 16 * 26 * 6 * 6400


def test_the_command_trains_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("sealfed.learning.training.Trainer.train")
    shown = CliRunner().invoke(app, ["plan", "--bandwidth", "10"], catch_exceptions=False).stdout
    assert all(
        words in shown for words in ("55,210", "ckks *", "256 bits", "the smallest are outer")
    )
    assert not list(tmp_path.iterdir())
    plan = json.loads(CliRunner().invoke(app, ["plan", "--json", "--bandwidth", "8"]).stdout)
    own = plan["protections"][0]
    assert own["seconds_on_the_wire"] == pytest.approx(
        (plan["bytes_up"] + plan["bytes_down"]) / 1e6
    )


@pytest.mark.parametrize("protection", ["secagg", "none"])
def test_latency_costs_a_round_trip_for_each_message_of_a_real_round(protection, monkeypatch):
    seen = []
    monkeypatch.setattr(Link, "seconds", lambda link, cost, sites: seen.append(cost) or 0.0)
    settings = Config.load(None, ["rounds=2", "data.sites=3", f"protection.name={protection}"])
    rows = sealfed.plan(settings)["protections"]
    [cost] = (cost for cost, row in zip(seen, rows, strict=True) if row["configured"])
    monkeypatch.undo()
    # The round's own message and the list of members come before the totals.
    messages = sealfed.run(settings).rounds[-1]["sums"] + 2
    assert cost["exchanges"] == 3 * messages
    small = Counter(exchanges=cost["exchanges"])
    delay = Link(20, 100, 0, "bbr").seconds(small, 3) - Link(20, 0, 0, "bbr").seconds(small, 3)
    assert delay == pytest.approx(0.1 * messages)
