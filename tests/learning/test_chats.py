"""Chats and answers as people's files hold them, against the model's own chat template."""

import json
import re

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tiny
import torch
import transformers
from helpers import settled
from learning.test_language import shown, study_of

import sealfed
from sealfed import Config, ConfigError, DataError

WITH_TOOLS = (
    "{% if tools %}<tools>{{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role }}>"
    "{{ '' + m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
TOOL = {"name": "find", "description": "Finds a bed"}
CALL = {"name": "find", "arguments": {"ward": 4}}


def said(*contents, roles=("user", "assistant"), keys=("role", "content")):
    turns = zip(roles * len(contents), contents, strict=False)
    return [dict(zip(keys, turn, strict=True)) for turn in turns]


def from_file(model, rows, path, **data):
    """The study of three sites that each have these rows."""
    table = pd.DataFrame([row | {"who": who} for who in tiny.COLOURS for row in rows], dtype=object)
    if path.suffix == ".parquet":
        table.to_parquet(path)
    elif path.suffix == ".csv":
        table.map(lambda c: c if isinstance(c, str) else json.dumps(c)).to_csv(path, index=False)
    else:
        table.to_json(path, orient="records", lines=True)
    data = {"path": path, "site": "who", "test_share": 0, **data}
    return settled(Config(**tiny.settings(model, data=data)))


@pytest.fixture(scope="module")
def tool_user(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("tools"), chat=WITH_TOOLS)


LAYOUTS = [
    {"prompt": said("Bed?"), "completion": [{"role": "assistant", "content": "Four."}]},
    {"prompt": said("Bed?"), "completion": "Four."},
    {"prompt": "Bed?", "completion": [{"role": "assistant", "content": "Four."}]},
    {"conversations": said("Bed?", "Four.", roles=("human", "gpt"), keys=("from", "value"))},
    {"messages": said("Bed?", "Four.", roles=("User", "Assistant"))},
    {"messages": said(*([{"type": "text", "text": t} for t in p] for p in ("Bed?", ["Four."])))},
]


@pytest.mark.parametrize("row", LAYOUTS)
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_every_layout_gives_the_same_chat(llama, tmp_path, row, suffix):
    study = from_file(llama, [row], tmp_path / f"rows.{suffix}")
    assert shown(study) == [("<user>Bed?</s><assistant>Four.", "Four.</s>")]


def test_only_the_answers_that_are_meant_to_be_are_learnt(llama):
    first, last = said("a", "A", "b", "B")[:3], said("b", "B")[1:]
    unweighted = [first[0], first[1] | {"weight": 0}, first[2], *last]
    for row in ({"prompt": first, "completion": last}, {"messages": unweighted}):
        text = "<system>S</s><user>a</s><assistant>A</s><user>b</s><assistant>B"
        assert shown(study_of(llama, [row | {"system": "S"}])) == [(text, "B</s>")]


def test_a_template_that_rewrites_the_question_does_not_make_it_the_answer(tmp_path):
    """As Mistral's does, it writes the system's message only before a last message of the user."""
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[Q]{% if loop.last %}"
        "{{ messages[0].content }}{% endif %}{{ m.content }}[/Q]{% else %} {{ m.content }}</s>"
        "{% endif %}{% endfor %}"
    )
    rows = [{"system": "Be brief.", "messages": said("Bed?", "Four.")}]
    study = study_of(tiny.save(tmp_path, chat=template), rows)
    assert shown(study) == [("[Q]Be brief.Bed?[/Q] Four.", " Four.</s>")]


def test_a_question_that_opens_a_thought_splits_no_token_of_the_answer(tmp_path):
    template = tiny.CHAT.replace("<assistant>", "<assistant><pad>")
    study = study_of(tiny.save(tmp_path, chat=template), [{"messages": said("a", "<s>b")}])
    [row] = study.sites["north"].train.rows
    assert row.targets[row.targets >= 0][0] == study.trainer.base.tokenizer.bos_token_id


def test_plain_pairs_can_go_through_the_template_and_predict_follows(llama, tmp_path):
    settings = tiny.settings(llama, rounds=1, data={"chat": True}, eval={"max_new_tokens": 5})
    result = sealfed.run(settings, sites=tiny.colour_sites(), out=tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    inputs = tokenizer.apply_chat_template(
        said("west 1:"), add_generation_prompt=True, return_tensors="pt"
    )
    tokens = result.model().generate(**inputs, max_new_tokens=5)[0, inputs.input_ids.shape[1] :]
    found = sealfed.predict(tmp_path, [{"prompt": "west 1:"}, {"prompt": said("west 1:")}])
    assert set(found["prediction"]) == {tokenizer.decode(tokens, skip_special_tokens=True).strip()}


def calling(call, **more):
    asked, answer = said("Bed?", "Nine.")
    messages = [asked, {"role": "assistant"} | call, {"role": "tool", "content": "9"}, answer]
    return {"messages": messages} | more


CALLS = [
    calling(
        {"content": None, "tool_calls": [{"type": "function", "function": CALL}]},
        tools=[{"type": "function", "function": TOOL}],
    ),
    calling({"function_call": CALL | {"arguments": '{"ward": 4}'}}, tools=[TOOL]),
    {
        "conversations": said(
            *("Bed?", json.dumps(CALL), "9", "Nine."),
            roles=("human", "function_call", "observation", "gpt"),
            keys=("from", "value"),
        ),
        "tools": json.dumps([TOOL]),
    },
]


@pytest.mark.parametrize("row", CALLS)
def test_tools_and_their_calls_reach_the_template(tool_user, row):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tool_user)
    messages = [m | {"content": m["content"] or ""} for m in CALLS[0]["messages"]]
    expected = tokenizer.apply_chat_template(messages, CALLS[0]["tools"], tokenize=False)
    [(read, learnt)] = shown(study_of(tool_user, [row]))
    assert read + "</s>" == expected
    assert learnt == json.dumps(CALL) + "</s>Nine.</s>"


@pytest.mark.parametrize("source", ["python", "parquet", "hub"])
@pytest.mark.parametrize("stored", ["struct", "json"])
def test_arrow_changes_no_calls_arguments(tool_user, tmp_path, monkeypatch, source, stored):
    calls = [CALL, {"name": "pay", "arguments": {"sum": 2.0}}]
    rows = [calling({"tool_calls": [{"function": call}]}) for call in calls]
    kinds = {"messages": datasets.List(datasets.Json())}
    rows = datasets.Dataset.from_list(rows, datasets.Features(kinds) if stored == "json" else None)
    if source == "python":
        study = study_of(tool_user, rows)
    else:
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
        file = tmp_path / "rows/train.parquet"
        sites = [rows.add_column("who", [name] * 2) for name in tiny.COLOURS]
        datasets.concatenate_datasets(sites).to_parquet(file)
        path = f"hf://{file.parent}" if source == "hub" else file
        data = {"path": path, "site": "who", "test_share": 0}
        study = settled(Config(**tiny.settings(tool_user, data=data)))
    assert {learnt for _, learnt in shown(study)} == {
        json.dumps(call) + "</s>Nine.</s>" for call in calls
    }


def test_arrow_changes_no_value_of_an_answer(llama, caplog):
    columns = {
        "a": [7, None],
        "b": pa.array([[0.1], [2.5]], pa.list_(pa.float32())),
        "c": pa.array([{"x": 1}, {"y": 2}], pa.map_(pa.string(), pa.int64())),
        "d": [{"bed": 4}, {"bed": None}],
    }
    study = study_of(llama, pa.table(columns), data={"prompt": "{a} {b} {c}", "response": "d"})
    assert [read for read, _ in shown(study)] == [
        '<s>7 [0.1] {"x": 1}\n{"bed": 4}',
        '<s> [2.5] {"y": 2}\n{"bed": null}',
    ]
    assert 'row 2: column "d" has an object with a null' in caplog.text


def test_an_argument_that_is_declared_an_integer_is_written_as_one(tool_user):
    kinds = {"ward": {"type": "integer"}, "beds": {"items": {"type": "integer"}}}
    call = CALL | {"arguments": {"ward": 4.0, "dose": 2.0, "beds": [1.0]}}
    row = calling({"function_call": call}, tools=[TOOL | {"parameters": {"properties": kinds}}])
    _, learnt = shown(study_of(tool_user, [row]))[0]
    assert '{"ward": 4, "dose": 2.0, "beds": [1]}' in learnt


def writing_calls(text, condition="m.tool_calls", result="m.content"):
    """A template that writes `text` for each call of a message that meets `condition`."""
    return (
        f"{{% for m in messages %}}<{{{{ m.role }}}}>{{% if {condition} %}}"
        f"{{% for call in m.tool_calls %}}{{{{ {text} }}}}{{% endfor %}}"
        f"{{% elif m.role == 'tool' %}}{{{{ {result} }}}}{{% else %}}{{{{ m.content }}}}"
        "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    )


@pytest.mark.parametrize("join", ["+", "~"])
def test_a_template_that_takes_arguments_as_text_gets_json(tmp_path, join):
    """Given an object, DeepSeek's + fails, and ~ writes it as Python does."""
    template = writing_calls(f"call.function.name {join} call.function.arguments")
    study = study_of(tiny.save(tmp_path, chat=template), [calling({"function_call": CALL})])
    assert shown(study)[0][1] == 'find{"ward": 4}</s>Nine.</s>'


def test_a_call_that_is_lost_only_beside_text_stops_the_run(tmp_path):
    template = writing_calls("call.function | tojson", "m.tool_calls and not m.content")
    rows = [calling({"function_call": CALL, "content": text}) for text in (None, "One moment.")]
    with pytest.raises(DataError, match="row 2: the chat has tool calls beside text"):
        study_of(tiny.save(tmp_path, chat=template), rows)


@pytest.mark.parametrize("ids", [(None, None), ("call_of_another_length", "abcdef123")])
def test_a_template_that_needs_ids_of_nine_characters_gets_them(tmp_path, ids):
    checked = "{0} + '[' + {1} + ']' if {1} | length == 9 else raise_exception('A bad id')"
    template = writing_calls(
        checked.format("call.function | tojson", "call.id"),
        result=checked.format("m.content", "m.tool_call_id"),
    )
    asked, answer = said("Bed?", "Nine.")
    calls = {"role": "assistant", "tool_calls": [{"id": each, "function": CALL} for each in ids]}
    results = [{"role": "tool", "content": "9", "tool_call_id": each} for each in reversed(ids)]
    rows = [{"messages": [asked, calls, *results, answer]}]
    [(read, _)] = shown(study_of(tiny.save(tmp_path, chat=template), rows))
    first, second, *answered = re.findall(r"\[(\w{9})\]", read)
    assert first != second
    assert answered == (["abcdef123", first] if ids[0] else [first, second])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (CALLS[0], "has tool calls, and the chat template of .* has none"),
        ({"messages": said("a", "b"), "tools": [TOOL]}, "has tools, .* has none.*data.ignore"),
        ({"messages": said("a", "b"), "system": "S"}, 'the role "system", .* has none'),
        ({"messages": said([{"type": "image_url"}], "b")}, 'the type "image_url"'),
        (calling({"tool_calls": ["find"]}), 'a tool call that is not an object with a "name"'),
        ({"text": said("a", "b")}, "Name it in data.messages"),
    ],
)
def test_what_would_be_lost_stops_the_run(tmp_path, row, message):
    no_system = tiny.CHAT.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(DataError, match=f"row 1: .*{message}"):
        study_of(tiny.save(tmp_path, chat=no_system), [row])


def test_chats_need_a_template(tmp_path):
    with pytest.raises(ConfigError, match="has no chat template"):
        study_of(tiny.save(tmp_path, chat=None), LAYOUTS[:1])


@pytest.mark.parametrize(
    "answer", [{"bed": 1, "smoker": False, "ward": None, "in": ["é"]}, [{"a": 1}], [1, 2], True]
)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_structured_value_is_written_as_json(llama, tmp_path, answer, suffix):
    rows = [{"instruction": "Copy", "input": answer, "output": answer}]
    text = json.dumps(answer, ensure_ascii=False)
    study = from_file(llama, rows, tmp_path / f"rows.{suffix}")
    assert shown(study) == [(f"<s>Copy\n{text}\n{text}", f"{text}</s>")]


def test_empty_rows_are_counted_and_unused_columns_listed(llama):
    row = {"instruction": "Bed?", "context": "Ward 4", "response": "Four.", "category": "qa"}
    rows = [row, row | {"response": " "}, row | {"response": None}, dict.fromkeys(row, "")]
    sites = dict.fromkeys(tiny.COLOURS, (rows, None))
    assert shown(study_of(llama, rows)) == [("<s>Bed?\nWard 4\nFour.", "Four.</s>")]
    data = sealfed.run(tiny.settings(llama, rounds=1), sites=sites).summary["data"]
    assert data["left_out"] == {"no prompt": 3, "no response": 6}
    assert data["unused"] == {"category": "not in data.prompt or data.response"}
    chats = [{"messages": each} for each in (said("a", "A"), said("a", ""), said("a"), [], None)]
    assert len(study_of(llama, chats).sites["north"].train) == 1


def test_scores_are_a_quantity_to_predict(tmp_path):
    model = tiny.save(tmp_path / "base", "bert", initializer_range=0.02)
    rows = [
        {"sentence1": "x" * n, "sentence2": word, "label": score}
        for n in range(1, 5)
        for word, score in (("ooo", 0.4), ("kk", 4.6))
    ]
    settings = tiny.settings(model, rounds=5, train={"steps": 8})
    sites = dict.fromkeys(tiny.COLOURS, (rows, rows[:5]))
    summary = sealfed.run(settings, sites=sites, out=tmp_path / "run").summary
    found = sealfed.predict(tmp_path / "run", rows[:5])
    rmse = np.sqrt(np.mean((found["prediction"] - found["label"]).astype(float) ** 2))
    assert summary["global"]["rmse"] == pytest.approx(rmse, abs=1e-3)
    assert rmse < 0.7


def test_answers_are_greedy_whatever_the_model_prefers(tmp_path):
    folder = tiny.save(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = [1, 70, 71]
    for _ in range(24):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    tastes = {"num_beams": 3, "repetition_penalty": 5.0, "suppress_tokens": tokens[3:4]}
    transformers.GenerationConfig(**tastes).save_pretrained(folder)
    trainer = study_of(folder, LAYOUTS[:1], eval={"max_new_tokens": 24}).trainer
    expected = trainer.base.tokenizer.decode(tokens[3:], skip_special_tokens=True)
    assert trainer.generate([tokens[:3]]) == [expected.strip()]


@pytest.mark.parametrize("ending", ["<pad>", "|end|", "\n"])
def test_answers_stop_where_the_template_ends_a_turn(tmp_path, ending):
    template = tiny.CHAT.replace("</s>", "{{ " + json.dumps(ending) + " }}")
    model = tiny.save(tmp_path / "base", chat=template, pad_token_id=None)
    rows = [{"messages": said("a", "red")}]
    settings = tiny.settings(
        model, "local", rounds=1, model_={"targets": ["all-linear", "lm_head"]}
    )
    settings |= {"eval": {"max_new_tokens": 20}, "train": {"steps": 30, "lr": 0.01}}
    sealfed.run(settings, sites=dict.fromkeys(tiny.COLOURS, (rows, None)), out=tmp_path / "run")
    assert sealfed.predict(tmp_path / "run", rows, site="west")["prediction"].tolist() == ["red"]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"])
def test_the_tokens_are_those_of_a_real_tokenizers_template(name):
    """T5's is SentencePiece, which would start an answer that it got alone with a space."""
    from sealfed.config.settings import DataConfig
    from sealfed.learning.language.tokens import Encoder

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = tokenizer.chat_template or tiny.CHAT
    chat = said("Where is bed 4?", "Ward four.", "And 5?", "There too.")
    encoder = Encoder(tokenizer, DataConfig(messages="messages"), 512)
    [row] = encoder.passages(pd.DataFrame({"messages": [chat]}), None).rows
    assert [*row.tokens, row.targets[-1]] == tokenizer.apply_chat_template(chat).input_ids
    learnt = tokenizer.decode(row.targets[row.targets >= 0], skip_special_tokens=True)
    assert learnt.replace("\n", "") == "Ward four.There too."
