"""Text on its way to a loss or a score, against what transformers computes alone."""

import json
import math

import numpy as np
import pandas as pd
import peft
import pytest
import tiny
import torch
import transformers
from helpers import settled
from hypothesis import given
from hypothesis import strategies as st

import sealfed
from sealfed import Config, ConfigError, DataError
from sealfed.learning.language import passages
from sealfed.learning.language.rouge import rouge_l

LONG = [
    {"prompt": "Say what comes after this number, in words.\n" + "9" * n, "response": "ten" * n}
    for n in (4, 5, 5, 6, 30)
]


def study_of(model, rows, **sections):
    sites = dict.fromkeys(tiny.COLOURS, (rows, rows))
    return settled(Config(**tiny.settings(model, **sections)), sites=sites)


def shown(study, site="north"):
    """Each passage as (all that the model reads, all that it is to write)."""
    decode = study.trainer.base.tokenizer.decode
    rows = study.sites[site].train.rows
    return [(decode(row.tokens), decode(row.targets[row.targets >= 0])) for row in rows]


def gradients(study):
    trainer, data = study.trainer, study.sites["north"].train
    trainer.weights.load({name: t + 0.02 for name, t in study.start.shared.items()})
    trainer.model.train()
    for loss in trainer.losses(data, torch.arange(len(data))):
        loss.backward()
    return torch.cat([p.grad.flatten() for p in trainer.weights.parameters.values()])


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("opt", {"word_embed_proj_dim": 32, "ffn_dim": 32}),
        ("bloom", {}),
        ("mistral", {"sliding_window": 8}),
        ("gemma2", {"head_dim": 8}),
        ("mamba", {}),
    ],
)
def test_perplexity_is_that_of_the_responses_alone(tmp_path, kind, more):
    folder = tiny.save(tmp_path, kind, **more)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for row in LONG:
        tokens = tokenizer(f"{row['prompt']}\n{row['response']}</s>", return_tensors="pt").input_ids
        labels, size = tokens.clone(), len(row["response"]) + 1
        labels[:, :-size] = -100
        total, count = total + size * model(tokens, labels=labels).loss.item(), count + size
    sites = {"north": (LONG, LONG[:4]), "south": (LONG, LONG[4:]), "west": (LONG, None)}
    summary = sealfed.run(tiny.settings(folder, "cka-lora", rounds=1), sites=sites).summary
    assert summary["base"]["perplexity"] == pytest.approx(math.exp(total / count), rel=1e-4)
    assert summary["global"]["loss"] < summary["base"]["loss"]


def test_ways_to_save_memory_or_time_leave_the_gradient_as_it_is(llama):
    one_by_one = gradients(study_of(llama, LONG, train={"micro_batch_size": 1}))
    whole, lengths = study_of(llama, LONG), []
    embedding = whole.trainer.network.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape))
    torch.testing.assert_close(gradients(whole), one_by_one, atol=1e-4, rtol=1e-3)
    assert (1, 49) in lengths  # The start that the rows have in common ran once.
    checkpointed = gradients(study_of(llama, LONG, train={"gradient_checkpointing": True}))
    torch.testing.assert_close(checkpointed, one_by_one, atol=1e-4, rtol=1e-3)
    narrow = study_of(llama, LONG, model_={"dtype": "bfloat16"})
    assert narrow.trainer.network.get_input_embeddings().weight.dtype == torch.bfloat16
    assert torch.cosine_similarity(gradients(narrow), one_by_one, 0) > 0.95
    assert {tensor.dtype for tensor in narrow.start.shared.values()} == {torch.float32}


def test_batched_answers_are_those_written_one_by_one(llama):
    study = study_of(llama, LONG, eval={"max_new_tokens": 6})
    tokenizer, model = study.trainer.base.tokenizer, study.trainer.network
    prompts = [tokenizer(text).input_ids for text in ("a", "a longer one", "middle")]
    alone = [model.generate(torch.tensor([p]), max_new_tokens=6)[0, len(p) :] for p in prompts]
    expected = [tokenizer.decode(tokens, skip_special_tokens=True).strip() for tokens in alone]
    assert study.trainer.generate(prompts) == expected


@pytest.mark.parametrize(
    ("data", "passage"),
    [
        ({"prompt": "q", "response": "a"}, ("<s>{a}?\n007", "007</s>")),
        (
            {"prompt": "Q: {q} {{{n.o}}}\nA: ", "response": "{a}!"},
            ("<s>Q: {a}? {}\nA: 007!", " 007!</s>"),
        ),
        ({"text": "q"}, ("<s>{a}?", "{a}?</s>")),
    ],
)
def test_templates(llama, data, passage):
    assert shown(study_of(llama, [{"q": "{a}?", "a": "007", "n.o": None}], data=data)) == [passage]


def test_a_long_prompt_gives_way_to_its_response_and_the_run_says_so(llama, caplog):
    rows = [
        {"prompt": "Do:" + "x" * 99 + "now", "response": "yes"},
        {"prompt": "Do:" + "x" * 99, "response": "abcdefghijklmnopq"},
    ]
    assert shown(study_of(llama, rows, model_={"max_length": 12})) == [
        ("<s>Do:now\nyes", "yes</s>"),
        ("<s>Doxx\nabcde", "abcdef"),
    ]
    assert "4 of 4 examples were cut" in caplog.text


def test_a_long_text_is_learnt_whole(llama):
    found = shown(study_of(llama, [{"text": "abcdefghijk"}], model_={"max_length": 8}))
    assert found == [("<s>abcdefg", "abcdefgh"), ("hijk", "ijk</s>")]


def test_a_chat_teaches_the_assistants_turns_alone(llama, tmp_path):
    turns = zip(["system", *["user", "assistant"] * 2], "SqArB", strict=True)
    rows = [{"messages": [{"role": role, "content": text} for role, text in turns]}]
    first = "<system>S</s><user>q</s><assistant>"
    assert shown(study_of(llama, rows)) == [(f"{first}A</s><user>r</s><assistant>B", "A</s>B</s>")]
    # This template shows earlier answers otherwise than the last, so each is learnt apart.
    forgetful = tiny.CHAT.replace(
        "m.content", "m.content if loop.last or m.role != 'assistant' else ''"
    )
    found = shown(study_of(tiny.save(tmp_path, chat=forgetful), rows))
    assert [written for _, written in found] == ["A</s>", "B</s>"]


def test_natural_instructions_task_files(llama, tmp_path):
    for task in tiny.COLOURS:
        instances = [{"id": "1", "input": "in", "output": [task, "other"]}]
        content = {"Definition": ["Do it."], "Instances": instances}
        (tmp_path / f"{task}.json").write_text(json.dumps(content), encoding="utf-8-sig")
    study = settled(Config(**tiny.settings(llama, data={"path": tmp_path})))
    assert shown(study, "west") == [("<s>Do it.\nin\nwest", "west</s>")]
    assert study.sites["west"].train.rows[0].answers == ["west", "other"]


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("csv", 'prompt,response\r\n"""Hi"" 007",NA\r\n\r\n', None),
        ("tsv", '"Hi" 007\tNA\n', ["prompt", "response"]),
        ("jsonl", '{"prompt": "\\"Hi\\" 007", "response": "NA"}\n\n', None),
    ],
)
def test_text_in_a_file_stays_as_it_was_written(llama, tmp_path, name, content, columns):
    for site in tiny.COLOURS:
        (tmp_path / f"{site}.{name}").write_text(content, encoding="utf-8-sig", newline="")
    study = settled(Config(**tiny.settings(llama, data={"path": tmp_path, "columns": columns})))
    assert shown(study) == [('<s>"Hi" 007\nNA', "NA</s>")]


@pytest.mark.parametrize(
    ("row", "data", "message"),
    [
        ({"q": "a"}, {}, "Say which text"),
        (
            {"q": "a", "b": "b"},
            {"prompt": "{bb}", "response": "b"},
            'no column "bb". Did you mean "b"',
        ),
        ({"prompt": "a", "response": " "}, {}, "has no response, starting with .*row 1"),
        ({"prompt": None, "response": "a"}, {}, "has no prompt, starting with .*row 1"),
        ({"messages": "hello"}, {}, "a list of messages"),
        ({"messages": [{"role": "user", "content": "a"}]}, {}, "has no answer"),
    ],
)
def test_rows_that_cannot_be_learnt_are_named(llama, row, data, message):
    with pytest.raises((ConfigError, DataError), match=message):
        study_of(llama, [row], data=data)


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4}
EXPERTS |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}


@pytest.mark.parametrize(
    ("kind", "more", "targets"),
    [
        ("mamba", {}, None),
        ("mamba", {}, "all-linear"),
        ("qwen2_moe", EXPERTS, "all-linear"),
        ("qwen2_moe", EXPERTS, ["q_proj", "up_proj"]),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_every_adapted_layer_of_an_unusual_model_learns(tmp_path, kind, more, targets):
    folder = tiny.save(tmp_path / "base", kind, **more)
    settings = tiny.settings(folder, rounds=1, model_={"targets": targets}, eval={"answers": 1})
    result = sealfed.run(settings, sites=tiny.colour_sites(), out=tmp_path / "run")
    assert all(np.abs(change).max() > 1e-4 for change in tiny.dense(result.tensors()).values())
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    saved = peft.PeftModel.from_pretrained(base, tmp_path / "run/global")
    torch.testing.assert_close(tiny.logits(saved), tiny.logits(result.model()))


def test_models_that_cannot_be_tuned_are_named(llama, tmp_path):
    with pytest.raises(ConfigError, match='Did you mean "q_proj"'):
        study_of(llama, LONG, model_={"targets": ["v_proj", "qproj"]})
    with pytest.raises(ConfigError, match=r"not a causal|has no weights"):
        study_of(tiny.save(tmp_path / "bert", "bert"), LONG)


def test_rouge_l_by_hand():
    # Three of five words in order, against three of four.
    assert rouge_l(["the cat sat down", "no"], "The cats then sat up") == pytest.approx(2 / 3)
    assert rouge_l(["да нет"], "да") == rouge_l(["你好"], "你") == pytest.approx(2 / 3)


@pytest.mark.parametrize("hub", [False, True])
def test_mmlu_picks_the_likeliest_letter_after_the_shots(llama, tmp_path, monkeypatch, hub):
    import datasets

    model = transformers.AutoModelForCausalLM.from_pretrained(llama).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    choices, rows = ["1", "None", "x, y", "4"], []
    shot = "Q0\nA. 1\nB. None\nC. x, y\nD. 4\nAnswer:"
    title = "The following are multiple choice questions (with answers) about old art.\n\n"
    for n in range(8):
        text = f"{title}{shot} C\n\n" + shot.replace("Q0", "Q" * (n + 1))
        last = model(tokenizer(text, return_tensors="pt").input_ids).logits[0, -1]
        best = int(last[tokenizer.convert_tokens_to_ids(list("ABCD"))].argmax())
        rows.append(("Q" * (n + 1), (best + (n < 2)) % 4))
    for split, pairs in {"dev": [("Q0", 2), ("unused", 0)], "test": rows}.items():
        (tmp_path / split).mkdir()
        table = pd.DataFrame([[question, *choices, "ABCD"[answer]] for question, answer in pairs])
        table.to_csv(tmp_path / split / f"old_art_{split}.csv", header=False, index=False)
        table = pd.DataFrame(pairs, columns=["question", "answer"]).assign(subject="old_art")
        table.assign(choices=[choices] * len(pairs)).to_parquet(tmp_path / f"{split}.parquet")
    files = "".join(f"  - split: {split}\n    path: {split}.parquet\n" for split in ("dev", "test"))
    card = f"---\nconfigs:\n- config_name: all\n  data_files:\n{files}---\n"
    (tmp_path / "README.md").write_text(card)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    public_evaluation = {"mmlu": f"{'hf://' * hub}{tmp_path}", "shots": 1}
    result = sealfed.run(
        tiny.settings(llama, rounds=1, eval=public_evaluation), sites=tiny.colour_sites()
    )
    assert result.summary["base"]["mmlu"] == 6 / 8
    assert 0 <= result.summary["global"]["mmlu"] <= 1


@given(st.lists(st.integers(1, 50), max_size=20), st.integers(1, 5), st.integers(1, 100))
def test_groups_hold_every_row_once_and_keep_their_limits(lengths, rows, tokens):
    found = list(passages.groups(lengths, rows, tokens, 0.7))
    assert sorted(row for group in found for row in group) == list(range(len(lengths)))
    for group in found:
        sizes = np.array(lengths)[group]
        assert len(group) == 1 or (len(group) <= rows and len(group) * sizes.max() <= tokens)
        assert sizes.min() >= 0.7 * sizes.max()
