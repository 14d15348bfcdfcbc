"""Real PEFT adapters, going in and coming out."""

import csv
import io
import json
import subprocess
import sys
from itertools import cycle

import pandas as pd
import peft
import pytest
import tiny
import torch
import transformers
from methods.test_lora import METHODS, Federation
from safetensors.torch import load_file
from typer.testing import CliRunner

import sealfed
from sealfed import ConfigError
from sealfed.cli import app
from sealfed.output import spreadsheet

RELOAD = """
import sys, torch, transformers, peft, safetensors.torch
base, out, *folders = sys.argv[1:]
tokens, found = torch.tensor([list(b"north 1:\\nred")]), {}
for folder in folders:
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    found[folder] = peft.PeftModel.from_pretrained(model, folder)(tokens).logits.detach()
safetensors.torch.save_file(found, out)
"""


def saved_adapter(base, folder, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"], **options)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("rslora", [False, True])
@pytest.mark.parametrize(
    "patterns", [{}, {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"v_proj": 3}}]
)
def test_identical_sites_leave_the_logits_as_they_were(llama, tmp_path, method, rslora, patterns):
    before = saved_adapter(llama, tmp_path, use_rslora=rslora, **patterns)
    settings = tiny.settings(llama, method)
    settings["model"]["adapter"] = str(tmp_path)
    settings["method"] |= {"ranks": None, "alpha": 8, "rslora": rslora}
    result = Federation(settings, fake=lambda site, start: start).run(0)
    assert set(result.summary["ranks"].values()) == {4}
    for site in (None, "north"):
        torch.testing.assert_close(
            tiny.logits(result.model(site)), tiny.logits(before), atol=1e-3, rtol=0
        )


def test_a_saved_adapter_keeps_a_rank_that_no_site_has(llama, tmp_path):
    before = saved_adapter(llama, tmp_path)
    settings = tiny.settings(llama)
    settings["model"]["adapter"], settings["method"]["ranks"] = str(tmp_path), 1
    result = Federation(settings, fake=lambda site, start: start).run(0)
    torch.testing.assert_close(tiny.logits(result.model()), tiny.logits(before), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"init_lora_weights": "olora"}, {"bias": "all"}], ids=str
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_is_not_plain_lora_is_refused(llama, tmp_path, options):
    saved_adapter(llama, tmp_path, **options)
    with pytest.raises(ConfigError, match=f"{next(iter(options))} = .* not plain LoRA"):
        sealfed.run(tiny.settings(llama, model_={"adapter": tmp_path}), sites=tiny.colour_sites())


def test_an_adapter_of_another_model_is_refused(llama, tmp_path):
    saved_adapter(tiny.save(tmp_path / "other", num_hidden_layers=2), tmp_path)
    with pytest.raises(ConfigError, match=r"do not fit the model.*layers\.2"):
        sealfed.run(tiny.settings(llama, model_={"adapter": tmp_path}), sites=tiny.colour_sites())


def test_peft_alone_loads_the_exports_in_a_new_process(llama, tmp_path):
    settings = tiny.settings(llama)
    # v_proj has 8 outputs, so rank 12 is more than it can hold.
    settings["method"] |= {"ranks": [2, 4, 12], "alpha": 5, "rslora": True}
    result = sealfed.run(settings, sites=tiny.colour_sites(), out=tmp_path)
    folders = {None: tmp_path / "global"} | {s: tmp_path / "sites" / s for s in tiny.COLOURS}
    command = [sys.executable, "-c", RELOAD, llama, tmp_path / "logits", *folders.values()]
    subprocess.run(command, check=True)
    found = load_file(tmp_path / "logits")
    base = tiny.logits(transformers.AutoModelForCausalLM.from_pretrained(llama))
    for (site, folder), rank in zip(folders.items(), [12, 2, 4, 12], strict=True):
        result.weights.load(result.tensors(site))
        torch.testing.assert_close(
            found[str(folder)], tiny.logits(result.weights.model), atol=1e-4, rtol=0
        )
        assert (found[str(folder)] - base).abs().max() > 0.1
        assert json.loads((folder / "adapter_config.json").read_text())["r"] == rank


def test_a_run_from_files_learns_its_answers_and_predicts_them(llama, tmp_path):
    rows = [row for train, _ in tiny.colour_sites(10).values() for row in train]
    rows = [row | {"who": who} for row, who in zip(rows, cycle(tiny.COLOURS))]
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    data = {"path": tmp_path / "rows.csv", "site": "who"}
    settings = tiny.settings(
        llama, rounds=12, data=data, model_={"targets": ["all-linear", "lm_head"]}
    )
    settings |= {"eval": {"rows": 0, "max_new_tokens": 8}, "train": {"steps": 4, "lr": 0.005}}
    summary = sealfed.run(settings, out=tmp_path / "run").summary
    assert summary["global"]["rouge_l"] == 1 > summary["base"]["rouge_l"]

    (tmp_path / "new.jsonl").write_text('{"prompt": "west 3:"}\n{"prompt": "north 11:"}\n')
    arguments = ["predict", str(tmp_path / "run"), str(tmp_path / "new.jsonl")]
    assert (
        CliRunner().invoke(app, arguments).stdout
        == "prompt,prediction\nwest 3:,green\nnorth 11:,red\n"
    )
    own = sealfed.predict(tmp_path / "run", [{"prompt": "west 1:"}], site="west")
    assert own["prediction"].tolist() == ["green"]
    assert 'Did you mean "west"' in CliRunner().invoke(app, [*arguments, "--site", "wset"]).stderr


@pytest.mark.parametrize(("kind", "method"), [("bert", "lora"), ("gpt2", "cka-lora")])
def test_a_classifier_trains_its_head_and_exports_it(tmp_path, kind, method):
    from sklearn.metrics import matthews_corrcoef

    model = tiny.save(tmp_path / "base", kind, initializer_range=0.02)
    rows = [{"a": "x" * n, "b": end, "label": end} for n in range(1, 7) for end in ("ooo", "kk")]
    tests = [rows[:5], [*rows[5:], rows[0] | {"label": "kk"}]]
    sites = {"one": (rows, tests[0]), "two": (rows, tests[1])}
    settings = tiny.settings(model, method, rounds=6, data={"text": ["a", "b"], "label": "label"})
    settings["method"]["ranks"], settings["train"]["steps"] = [2, 4], 6
    result = sealfed.run(settings, sites=sites, out=tmp_path / "run")

    table = pd.DataFrame(tests[0] + tests[1])
    found = sealfed.predict(tmp_path / "run", table)
    assert found["prediction"].tolist() == table["b"].tolist()
    assert result.summary["global"]["accuracy"] == pytest.approx(12 / 13)
    expected = matthews_corrcoef(table["label"], found["prediction"])
    assert result.summary["global"]["matthews"] == pytest.approx(expected)

    base = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    alone = peft.PeftModel.from_pretrained(base, tmp_path / "run/global")
    inputs = transformers.AutoTokenizer.from_pretrained(model)("x", "ooo", return_tensors="pt")
    assert alone(**inputs).logits.softmax(1)[0, 1].item() == pytest.approx(
        found["probability_ooo"][0], abs=1e-4
    )


def test_written_text_is_no_formula_in_a_spreadsheet():
    texts = ["=1+1", " @x", "-1", "- a", "a,\n=b", ""]
    written = spreadsheet.to_csv(pd.DataFrame({"prediction": texts, "p": -0.5}))
    expected = ["'=1+1", "' @x", "-1", "'- a", "a,\n=b", ""]
    assert list(csv.reader(io.StringIO(written)))[1:] == [[text, "-0.5"] for text in expected]
