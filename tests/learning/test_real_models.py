"""Each way of tuning, once on a real model from the Hub, against transformers and PEFT alone."""

import json

import pandas as pd
import peft
import pytest
import tiny
import torch
import transformers
from helpers import same
from learning import test_chats, test_vision
from learning.test_chats import said
from learning.test_language import shown, study_of
from learning.test_pretrained import NF4
from learning.test_vision import scans  # noqa: F401

import sealfed
from sealfed import DataError
from sealfed.config.settings import DataConfig
from sealfed.learning.language import forms
from sealfed.learning.language.tokens import Encoder

pytestmark = pytest.mark.hub

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALLEST = "distilbert/distilgpt2"
CHAT = said("Bed?", "Four.")


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)


def passage(tokenizer, row):
    table = pd.concat({"rows": pd.DataFrame([row], dtype=object)})
    encoder = Encoder(tokenizer, forms.resolved(DataConfig(), table), 512)
    [found] = encoder.passages(table, None).rows
    return [*found.tokens, found.targets[-1]], tokenizer.decode(found.targets[found.targets >= 0])


@pytest.mark.parametrize("row", test_chats.LAYOUTS)
def test_every_layout_gives_the_templates_tokens(tokenizer, row):
    tokens, learnt = passage(tokenizer, row)
    assert tokens == tokenizer.apply_chat_template(CHAT).input_ids
    assert learnt == "Four.<|im_end|>\n"


@pytest.mark.parametrize("row", test_chats.CALLS)
def test_a_template_with_no_tools_says_so(tokenizer, row):
    with pytest.raises(DataError, match=f"template of {CHAT_MODEL} has none"):
        passage(tokenizer, row)


def test_dollys_columns_with_an_answer_in_json_and_an_empty_one():
    answer = {"smoker": False, "ward": None}
    row = {"instruction": "Bed?", "context": "Ward 4", "response": answer, "category": "qa"}
    study = study_of(SMALLEST, [row, row | {"response": ""}])
    text = json.dumps(answer)
    assert shown(study) == [(f"Bed?\nWard 4\n{text}", f"{text}<|endoftext|>")]
    assert list(study.schema.unused) == ["category"]


def test_similarity_scores_are_learnt_as_a_quantity():
    pairs = [("A cat sits.", "A cat is sitting.", 4.8), ("A cat sits.", "Shares fell.", 0.2)]
    rows = pd.DataFrame(pairs, columns=["sentence1", "sentence2", "score"])
    settings = tiny.settings("sentence-transformers/all-MiniLM-L6-v2", "lora", "none", rounds=1)
    summary = sealfed.run(settings, sites=dict.fromkeys(tiny.COLOURS, (rows, rows))).summary
    assert summary["global"]["rmse"] < summary["base"]["rmse"]


def test_a_four_bit_base_with_dropout_is_tuned_and_exported(tokenizer, tmp_path):
    model = NF4 | {"lora_dropout": 0.1, "revision": "main"}
    settings = tiny.settings(CHAT_MODEL, rounds=1, model_=model, eval={"rows": 0})
    settings["train"] = {"steps": 1, "lr": 0.005}
    sites = dict.fromkeys(tiny.COLOURS, ([{"messages": CHAT}],) * 2)
    summary = sealfed.run(settings, sites=sites, out=tmp_path / "run").summary
    assert summary["personal"]["loss"] < summary["base"]["loss"]

    folder = tmp_path / "run/sites/west"
    saved = peft.PeftConfig.from_pretrained(folder)
    assert (saved.r, saved.lora_dropout, len(saved.revision)) == (6, 0.1, 40)
    kept = transformers.AutoTokenizer.from_pretrained(folder)
    assert kept.apply_chat_template(CHAT) == tokenizer.apply_chat_template(CHAT)

    sealfed.export(tmp_path / "run", tmp_path / "out")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    asked = kept.apply_chat_template(CHAT[:1], add_generation_prompt=True).input_ids
    tokens = torch.tensor([kept.apply_chat_template(CHAT).input_ids])
    labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < len(asked), -100)
    with torch.no_grad():
        loss = merged(tokens, labels=labels).loss.item()
    assert loss == pytest.approx(summary["global"]["loss"], rel=0.01)


def test_bin_weights_give_greedy_answers_that_stop(tokenizer, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    question = said("What is the capital of France?")
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True).input_ids
    written = model.generate(torch.tensor([prompt]), max_new_tokens=16)[0, len(prompt) :]
    assert written[-1] == tokenizer.eos_token_id

    torch.save(model.bfloat16().state_dict(), tmp_path / "pytorch_model.bin")
    model.config.save_pretrained(tmp_path)
    transformers.GenerationConfig(num_beams=3, repetition_penalty=5.0).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    study = study_of(str(tmp_path), [{"messages": CHAT}], eval={"max_new_tokens": 16})
    assert study.trainer.generate([prompt]) == [tokenizer.decode(written[:-1])]


def test_slora_resumes_across_its_change_of_stage(tmp_path):
    def run(rounds, **more):
        settings = tiny.settings(SMALLEST, "slora", rounds=rounds, eval={"rows": 0})
        settings["method"] |= {"sparse_rounds": 1, "density": 0.01}
        settings["train"] = {"steps": 1, "lr": 0.002}
        return sealfed.run(settings, sites=tiny.colour_sites(), **more)

    run(1, out=tmp_path)
    resumed = run(2, out=tmp_path, resume=True)
    assert same(resumed.tensors(), run(2).tensors())
    assert resumed.summary["global"]["loss"] < resumed.summary["base"]["loss"]


@pytest.mark.parametrize(
    ("name", "method", "tune"),
    [("facebook/dinov2-small", "fedper", "all"), ("microsoft/resnet-50", "ditto", "head")],
)
def test_an_image_model_is_tuned_without_an_adapter(scans, tmp_path, name, method, tune):  # noqa: F811
    settings = test_vision.settings(name, scans, method, tune, data={"image_size": 28})
    settings |= {"rounds": 1, "train": {"steps": 2, "augment": "flip"}}
    result = sealfed.run(settings, out=tmp_path / "run")
    assert result.summary["personal"]["loss"] < result.summary["base"]["loss"]

    sealfed.export(tmp_path / "run", tmp_path / "out", site="west")
    file = scans / "west/light/0.png"
    served = transformers.pipeline("image-classification", str(tmp_path / "out"))
    found = {each["label"]: each["score"] for each in served(str(file))}
    expected = sealfed.predict(tmp_path / "run", file, site="west")["probability_light"][0]
    assert found["light"] == pytest.approx(expected, abs=1e-3)
    before = transformers.AutoModel.from_pretrained(name).state_dict()
    assert same(before, served.model.base_model.state_dict()) == (tune == "head")
