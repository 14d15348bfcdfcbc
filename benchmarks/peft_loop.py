"""A site's training step beside a bare PEFT loop, and `predict` beside batched `generate`.

python benchmarks/peft_loop.py natural_instructions.jsonl [--model NAME] [--repeats 3]
"""

import argparse
import tempfile
import time
from itertools import islice

import pandas as pd
import peft
import torch
import transformers

import sealfed
from sealfed.learning.training import TrainingOptions
from sealfed.runtime.simulation.federation import Simulation
from sealfed.runtime.study import prepare

STEPS, BATCH, LENGTH, PROMPTS, NEW_TOKENS = 3, 4, 96, 16, 12


def settings(model):
    return {
        "rounds": 1,
        "model": {"name": model, "max_length": LENGTH},
        "train": {"steps": STEPS, "batch_size": BATCH, "device": "cpu"},
        "eval": {"rows": 0, "answers": 0, "max_new_tokens": NEW_TOKENS},
    }


def fastest(ours, theirs, repeats):
    """The least processor time of each, taken in turns."""
    seconds = []
    for work in [ours, theirs] * repeats:
        started = time.process_time()
        work()
        seconds.append(time.process_time() - started)
    return min(seconds[::2]), min(seconds[1::2])


def training(name, rows, repeats):
    sites = dict.fromkeys("abc", (rows, None))
    study = Simulation(prepare(sealfed.Config(**settings(name)), sites=sites)).study
    trainer, data = study.trainer, study.sites["a"].train
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16)).train()
    torch.manual_seed(0)
    batches = [data.batch(rows) for rows in islice(trainer.batches(data), STEPS)]

    def ours():
        torch.manual_seed(0)
        trainer.train(study.start.shared, data, TrainingOptions())

    def bare():
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
        for tokens, targets in batches:
            logits = model(input_ids=tokens.clamp(min=0), attention_mask=tokens >= 0).logits
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()

    return [seconds / STEPS for seconds in fastest(ours, bare, repeats)]


def answering(name, rows, repeats):
    """Both sides load the model and its adapter."""
    prompts = [row["prompt"] + "\n" for row in rows]

    def bare():
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model = peft.PeftModel.from_pretrained(base, f"{folder}/global")
        inputs = tokenizer(
            prompts, padding=True, truncation=True, max_length=LENGTH, return_tensors="pt"
        )
        model.generate(**inputs, max_new_tokens=NEW_TOKENS, pad_token_id=tokenizer.pad_token_id)

    with tempfile.TemporaryDirectory() as folder:
        sites = dict.fromkeys("abc", ([{"prompt": "a", "response": "b"}], None))
        sealfed.run(settings(name), sites=sites, out=folder)
        return fastest(lambda: sealfed.predict(folder, rows), bare, repeats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    table = pd.read_json(given.path, lines=True).sample(200, random_state=0)
    mixed = table.assign(prompt=table["input"], response=table["output"])
    mixed = mixed[["prompt", "response"]].to_dict("records")
    # The worst case for sealfed: no padding to avoid, and a loss on every token.
    even = [{"text": " ".join(table["input"][start : start + 40])} for start in range(0, 160, 40)]
    cases = {
        "A step on prompts and responses": (training, mixed),
        "A step on plain text of one length": (training, even),
        f"Answers to {PROMPTS} prompts": (answering, mixed[:PROMPTS]),
    }
    print("| | sealfed, s | PEFT alone, s | Ratio |\n|---|--:|--:|--:|")
    for title, (measure, rows) in cases.items():
        ours, theirs = measure(given.model, rows, given.repeats)
        print(f"| {title} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
