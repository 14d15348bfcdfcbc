"""Base models as they are published, and tuned ones as transformers loads them."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from learning.test_adapters import saved_adapter
from learning.test_language import LONG, gradients, study_of
from typer.testing import CliRunner

import sealfed
from sealfed import Config, ConfigError
from sealfed.cli import app
from sealfed.config import compatibility
from sealfed.learning.pretrained.source import ModelSource

NF4 = {"quantization": "nf4"}


def as_bin(folder, stem="model", name="pytorch_model.bin", **more):
    file = Path(folder, f"{stem}.safetensors")
    torch.save(safetensors.torch.load_file(file) | more, file.with_name(name))
    file.unlink()
    return str(folder)


def test_a_model_in_openllamas_form_loads(llama, tmp_path):
    """That is .bin weights, and a SentencePiece file with no tokenizer.json."""
    import sentencepiece

    folder, pieces = as_bin(tiny.save(tmp_path)), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([row["prompt"].replace("\n", " ") for row in LONG]),
        model_writer=pieces,
        model_type="bpe",
        vocab_size=40,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer.model").write_bytes(pieces.getvalue())
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    trainer = study_of(folder, LONG).trainer
    expected = sentencepiece.SentencePieceProcessor(model_proto=pieces.getvalue()).encode(
        "in words"
    )
    assert trainer.base.tokenizer("in words", add_special_tokens=False).input_ids == expected
    original = transformers.AutoModelForCausalLM.from_pretrained(llama)
    torch.testing.assert_close(tiny.logits(trainer.model), tiny.logits(original))


@pytest.mark.parametrize("part", ["model", "adapter"])
def test_a_bin_file_that_would_run_code_is_refused(llama, tmp_path, part):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model = {}
    if part == "model":
        llama = as_bin(tiny.save(tmp_path), extra=MakesAFolder())
    else:
        saved_adapter(llama, tmp_path)
        model["adapter"] = as_bin(tmp_path, "adapter_model", "adapter_model.bin", x=MakesAFolder())
    with pytest.raises(ConfigError, match="holds more than tensors"):
        study_of(llama, LONG, model_=model)
    assert not (tmp_path / "ran").exists()


def test_no_kernel_is_asked_for(tmp_path):
    """bitsandbytes asks on CPUs with AVX-512 BF16, and transformers if a config names one."""
    folder = tiny.save(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["attn_implementation"] = "kernels-community/flash-attn2"
    (tmp_path / "config.json").write_text(json.dumps(settings))
    study = tiny.settings(folder, rounds=1, model_=NF4), tiny.colour_sites()
    code = (
        "import kernels, os, sealfed; kernels.get_kernel = lambda *a, **k: os._exit(7); "
        f"settings, sites = {study!r}; sealfed.run(settings, sites=sites)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_four_bit_base_has_the_gradients_of_its_rounded_weights(llama, tmp_path):
    import bitsandbytes

    small = study_of(llama, LONG, model_=NF4)  # It has been evaluated by now.
    rounded = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path))
    quantized = 0
    for name, layer in small.trainer.network.named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            values = bitsandbytes.functional.dequantize_4bit(layer.weight, layer.weight.quant_state)
            rounded.get_submodule(name.removesuffix(".base_layer")).weight.data = values
            quantized += 1
    assert quantized == 3 * 7
    rounded.save_pretrained(tmp_path)
    expected = gradients(study_of(str(tmp_path), LONG))
    torch.testing.assert_close(gradients(small), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "data"),
    [("llama", {}), ("gpt2", {}), ("bert", {"text": "prompt", "label": "response"})],
)
def test_sites_may_differ_in_quantization_and_not_in_weights(tmp_path, kind, data):
    folder = tiny.save(tmp_path, kind)
    whole, small = (study_of(folder, LONG, model_=each, data=data) for each in ({}, NF4))
    assert whole.fingerprint() == small.fingerprint()
    assert compatibility.of_sites(whole.config) == compatibility.of_sites(small.config)
    torch.testing.assert_close(whole.start.shared, small.start.shared, atol=0, rtol=0)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    weights[max(name for name in weights if "tt" in name and weights[name].ndim == 2)] += 1
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    assert study_of(folder, LONG, model_=NF4, data=data).fingerprint() != small.fingerprint()


@pytest.mark.parametrize("config_alone", [False, True])
def test_plan_prices_a_four_bit_base(tmp_path, config_alone):
    folder = tiny.save(tmp_path / "base", hidden_size=128, intermediate_size=256)
    held = study_of(folder, LONG, model_=NF4).trainer.network
    frozen = [each for each in held.parameters() if not each.requires_grad]
    scales = [each.quant_state.absmax for each in frozen if hasattr(each, "quant_state")]
    expected = sum(each.nbytes for each in frozen + scales)
    if config_alone:
        (tmp_path / "base/model.safetensors").unlink()
    pd.DataFrame(LONG * 3).to_csv(tmp_path / "rows.csv", index=False)
    data = {"path": tmp_path / "rows.csv", "split": "iid", "sites": 3}
    small, whole = (
        sealfed.plan(tiny.settings(folder, model_=each, data=data))["language"]
        for each in (NF4, {})
    )
    assert small["weights"] == pytest.approx(expected, rel=0.01)
    assert small["parameters"] == whole["parameters"]


def test_lora_dropout_acts_in_training_alone(llama):
    study, plain = study_of(llama, LONG, model_={"lora_dropout": 0.5}), study_of(llama, LONG)
    assert not torch.equal(gradients(study), gradients(study))
    gradients(plain)
    torch.testing.assert_close(tiny.logits(study.trainer.model), tiny.logits(plain.trainer.model))


@pytest.mark.hub
def test_a_revision_is_resolved_to_its_commit():
    def commit(revision):
        model = {"name": "HuggingFaceTB/SmolLM2-135M", "revision": revision}
        return ModelSource.of(Config(model=model)).revision

    assert len(commit(None)) == 40
    assert commit(commit(None)) == commit("main")
    with pytest.raises(ConfigError, match="cannot be loaded"):
        commit("no-such-branch")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_model_tuned_in_four_bits_is_exported_as_it_was_scored(tmp_path, kind):
    settings = tiny.settings(tiny.save(tmp_path / "base", kind), rounds=1, model_=NF4)
    result = sealfed.run(settings, sites=tiny.colour_sites(), out=tmp_path / "run")
    sealfed.export(tmp_path / "run", tmp_path / "out")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(tiny.logits(merged), tiny.logits(result.model()), atol=1e-4, rtol=0)


def test_the_merged_model_is_the_base_with_its_adapter(tmp_path):
    templates = {"default": tiny.CHAT.replace("</s>", "<pad>"), "tool_use": tiny.CHAT}
    base = tiny.save(tmp_path / "base", chat=templates, tie_word_embeddings=True)
    model = {"targets": ["q_proj", "lm_head"]}
    run, out = tmp_path / "run", tmp_path / "merged"
    sealfed.run(tiny.settings(base, model_=model), sites=tiny.colour_sites(), out=run)
    arguments = ["export", str(run), "--out", str(out), "--site", "south"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0

    merged = transformers.AutoModelForCausalLM.from_pretrained(out)
    original = transformers.AutoModelForCausalLM.from_pretrained(base)
    assert (tiny.logits(merged) - tiny.logits(original)).abs().max() > 0.1
    adapted = peft.PeftModel.from_pretrained(original, run / "sites/south")
    torch.testing.assert_close(tiny.logits(merged), tiny.logits(adapted), atol=1e-4, rtol=0)
    assert merged.generation_config.eos_token_id == [0, 2]
    assert not list(out.glob("adapter*"))
    for folder in (out, run / "global"):
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == templates
    assert "is in use" in CliRunner().invoke(app, arguments).stderr


@pytest.mark.parametrize(
    ("kind", "labels"), [("bert", ["no", "yes"]), ("bert", [10.5, 30.0]), ("llama", [10.5, 30.0])]
)
def test_a_merged_classifier_predicts_as_its_run_does(tmp_path, kind, labels):
    rows = [{"text": "ab"[n % 2] * (n + 1), "label": labels[n % 2]} for n in range(6)]
    settings = tiny.settings(tiny.save(tmp_path / "base", kind), rounds=1)
    sealfed.run(settings, sites=dict.fromkeys(tiny.COLOURS, (rows, None)), out=tmp_path / "run")
    card = sealfed.export(tmp_path / "run", tmp_path / "out")
    served = transformers.pipeline("text-classification", str(tmp_path / "out"))
    [found], expected = served("bb"), sealfed.predict(tmp_path / "run", rows[1:2]).iloc[0]
    if "yes" in labels:
        assert found["label"] == expected["prediction"]
        assert found["score"] == pytest.approx(expected[f"probability_{found['label']}"], abs=1e-4)
    else:
        offset = getattr(served.model.config, "label_offset", 0)
        assert found["score"] + offset == pytest.approx(expected["prediction"], abs=1e-3)
        assert ("Add 20.25" in card.read_text()) == (kind == "llama")
