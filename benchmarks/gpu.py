"""Tests and times training on a GPU, with no network: every model is built from a config.

python benchmarks/gpu.py [--device cuda:1] [--toy]

Each case must learn, and most must start from the loss that the CPU finds in float32. The last is a
round at OpenLLaMA-3B's shape, on 7 GB of temporary disk. The exit status is the number of
cases that failed. With --toy every model is tiny, so that a CPU can run it.
"""

import argparse
import math
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import sealfed
from sealfed.data import scaling
from sealfed.runtime.simulation.federation import Simulation
from sealfed.runtime.study import prepare

SITES = ["a", "b", "c", "d"]
WORDS = [f"w{number}" for number in range(61)]
# Width, feed-forward width, blocks, heads and vocabulary.
TOY, SMALL, OPENLLAMA_3B = (64, 64, 1, 2, 64), (512, 1408, 8, 8, 8000), (3200, 8640, 26, 32, 32000)
random = np.random.default_rng(0)


def table(folder, rows):
    inputs = random.normal(size=(rows, 8))
    frame = pd.DataFrame(inputs).add_prefix("x").assign(label=(inputs.sum(1) > 0).astype(int))
    frame.to_csv(folder / "table.csv", index=False)
    return {"path": folder / "table.csv", "split": "iid", "sites": len(SITES)}


def images(folder, rows, side):
    for number in range(rows):
        pixels = random.integers(0, 100, (side, side), np.uint8) + 150 * (number % 2)
        (folder / f"images/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"images/{number % 2}/{number}.png")
    return {"path": folder / "images", "split": "iid", "sites": len(SITES)}


def prompts(folder, length):
    rows = [{"prompt": " ".join(random.choice(WORDS, length - n % 8))} for n in range(40)]
    pd.DataFrame(rows).assign(response="w1 w2 w3").to_csv(folder / "prompts.csv", index=False)
    return {"path": folder / "prompts.csv", "split": "iid", "sites": len(SITES)}


def llama(folder, shape, device):
    vocabulary = {word: index for index, word in enumerate(["<unk>", "<s>", "</s>", *WORDS])}
    core = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    tokenizer.save_pretrained(folder)
    keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads vocab_size"
    settings = transformers.LlamaConfig(**dict(zip(keys.split(), shape, strict=True)))
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return str(folder)


def vit(folder, shape, side):
    keys = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    sizes = dict(zip(keys, shape, strict=False), image_size=side, patch_size=8)
    transformers.ViTModel(transformers.ViTConfig(**sizes)).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": side, "width": side}).save_pretrained(folder)
    return str(folder)


def cases(folder, device, toy):
    """Each case's title and settings, and how far its first loss may be from the CPU's."""
    side, shape = (16, TOY) if toy else (64, SMALL)
    rows, scans = table(folder, 400 if toy else 8000), images(folder, 40 if toy else 400, side)
    fedavg = {"method": {"name": "fedavg"}, "eval": {"alone": False}}
    yield "A table", {"data": rows} | fedavg, 0.01
    yield "A CNN", {"data": scans, "train": {"augment": ["flip", "crop"]}} | fedavg, 0.01
    yield (
        "DP-SGD",
        {
            "data": rows,
            "privacy": {"noise": 0.5},
            "train": {"batch_size": 40, "steps": 8, "lr": 0.5},
        }
        | fedavg,
        None,
    )
    backbone = {"name": vit(folder / "vit", shape, side), "dtype": "bfloat16"}
    yield "LoRA on images", {"data": scans, "model": backbone, "train": {"steps": 4}}, 0.05
    model = {"name": llama(folder / "small", shape, device), "dtype": "bfloat16"}
    text = {"data": prompts(folder, 12 if toy else 256), "train": {"steps": 2 if toy else 10}}
    text |= {"eval": {"answers": 1, "max_new_tokens": 4}, "method": {"ranks": [2, 8, 16, 32]}}
    yield "LoRA in bfloat16", text | {"model": model}, 0.02
    yield "LoRA in 4 bits", text | {"model": model | {"quantization": "nf4"}}, 0.1
    large = {"name": llama(folder / "large", TOY if toy else OPENLLAMA_3B, device)}
    large_text = text | {"rounds": 1, "train": text["train"] | {"lr": 2e-4}}
    yield "A round of OpenLLaMA-3B", large_text | {"model": model | large}, None


def loss_of(simulation, state):
    """On the first site's training rows."""
    study, (name, site) = simulation.study, min(simulation.sites.items())
    rows = scaling.applied(site.state.scaling, study.sites[name].train)
    sums = study.trainer.score(state, rows, 64, False)
    return sums["loss"] / sums["count"]


def check(settings, device, tolerance):
    config = sealfed.Config(**{"rounds": 2} | settings).updated("train", device=device, workers=1)
    simulation = Simulation(prepare(config))
    study = simulation.study
    assert study.trainer.device.type == torch.device(device).type, "It ran on another device."
    before = loss_of(simulation, study.start.shared)
    if tolerance:
        plain = config.updated("model", dtype="float32", quantization="none")
        reference = Simulation(prepare(plain.updated("train", device="cpu")))
        expected = loss_of(reference, study.start.shared)
        assert math.isclose(before, expected, rel_tol=tolerance), f"{before}, not {expected}"
    result = simulation.run(time.perf_counter())
    after = loss_of(simulation, result.tensors())
    assert after < before, f"The loss rose from {before} to {after}."
    return result.summary["seconds"], before, after


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--toy", action="store_true")
    given, failures = parser.parse_args(arguments), 0
    is_cuda = torch.device(given.device).type == "cuda"
    if is_cuda and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. For a trial, add: --device cpu --toy")
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
    name = torch.cuda.get_device_name(given.device) if is_cuda else given.device
    print(f"{name}, torch {torch.__version__}\n")
    print("| | Loss | Seconds | Of them training | Peak GPU memory, GB |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for title, settings, tolerance in cases(Path(folder), given.device, given.toy):
            if is_cuda:
                torch.cuda.reset_peak_memory_stats(given.device)
            try:
                seconds, before, after = check(settings, given.device, tolerance)
            except Exception:
                traceback.print_exc()
                print(f"| {title} | failed | | | |", flush=True)
                failures += 1
                continue
            peak = f"{torch.cuda.max_memory_allocated(given.device) / 1e9:.1f}" if is_cuda else ""
            print(
                f"| {title} | {before:.3f} to {after:.3f} | {seconds['total']:.1f} "
                f"| {seconds['train']:.1f} | {peak} |",
                flush=True,
            )
    return failures


if __name__ == "__main__":
    sys.exit(main())
