"""One round's bytes and work on factors of OpenLLaMA-3B's shape, through the whole protocol.

The network is a stand-in of 26 square layers, and training is replaced by a random change: the
costs depend on the shapes alone. CKA sees that stand-in, so its quotas are not the real model's.
"""

import time

import numpy as np
import peft
import torch
from torch import nn

from sealfed import Config, methods
from sealfed.base import lowrank
from sealfed.data.examples import SiteData
from sealfed.data.python_data import PythonData
from sealfed.data.schema import Schema
from sealfed.learning.language.base_model import BaseModelInfo
from sealfed.learning.language.generator import TextGenerator
from sealfed.learning.language.passages import Passage, Passages
from sealfed.learning.pretrained import lora_state
from sealfed.learning.pretrained.adapter import Adapter
from sealfed.learning.pretrained.source import ModelSource
from sealfed.methods.cka_lora import server_svd
from sealfed.runtime.simulation.federation import Simulation
from sealfed.runtime.study import Setup, StudyDraft

BLOCKS, WIDTH, RANKS = 26, 3200, {"a": 2, "b": 8, "c": 16, "d": 32}
CASES = {
    "lora": {"name": "lora"},
    "cka-lora": {"name": "cka-lora"},
    "cka-lora, uniform quotas": {"name": "cka-lora", "quotas": False},
    "cka-lora, union": {"name": "cka-lora", "negotiation": False},
}
random = np.random.default_rng(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, states):
        return states + self.proj(states).tanh()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.base_model = nn.Sequential(nn.Embedding(100, WIDTH), *(Block() for _ in range(BLOCKS)))


class Tokens(PythonData):
    def __init__(self):
        super().__init__({name: ((torch.ones(1), torch.ones(1)), None) for name in RANKS}, False)

    def examples(self, schema):
        texts = {name: random.integers(100, size=64, dtype=np.int32) for name in RANKS}
        return {
            name: SiteData(Passages([Passage(t, t)]), Passages([])) for name, t in texts.items()
        }


class Shapes(TextGenerator):
    def check_examples(self, examples):
        pass

    def train(self, start, *options):
        return {name: t + 0.1 * t.std() * torch.randn_like(t) for name, t in start.items()}


def factors(rank):
    b, a = random.normal(size=(2, WIDTH, rank)).astype(np.float32) / WIDTH**0.5
    return lowrank.Factors(b * 0.9 ** np.arange(rank, dtype=np.float32), a.T.copy())


def stand_in():
    torch.manual_seed(0)
    return peft.get_peft_model(Network(), peft.LoraConfig(target_modules=["proj"]))


def one_round(model, method, protection="ckks"):
    settings = {"model": {"name": "stand/in"}, "protection": {"name": protection}}
    config = Config(rounds=1, method=method, eval={"rows": 0}, **settings)
    base = BaseModelInfo(
        ModelSource("", None, torch.float32, "none", torch.device("cpu")), None, 0, 0
    )
    adapter = Adapter(model, config, base, None)
    adapter.load(
        lora_state.tensors({name: lowrank.truncated(factors(32), 32, 0) for name in adapter.layers})
    )
    trainer = Shapes(adapter, base, config, Schema((), None))
    setup = Setup(config, trainer, RANKS)
    draft = StudyDraft(config, Tokens(), methods.resolve(config.method.name), lambda schema: setup)
    return Simulation(draft).run(time.perf_counter())


def fastest(work, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    model = stand_in()
    print(f"The plain factors: {4 * BLOCKS * 2 * WIDTH * sum(RANKS.values()) / 1e6:.1f} MB\n")
    print("| | Encrypted | Up, ciphertext | Up, clear | Down | A site's seconds | The server's |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, method in CASES.items():
        summary = one_round(model, method).summary
        up, seconds = summary["bytes_up_split"], summary["seconds"]
        site = sum(seconds[phase] for phase in ("factor", "encrypt", "decrypt")) / len(RANKS)
        print(
            f"| {name} | {summary['figures'].get('actual_ratio', 1):.2%} "
            f"| {up['ciphertext'] / 1e6:.1f} | {up['clear'] / 1e6:.1f} "
            f"| {summary['bytes_down'] / 1e6:.1f} | {site:.2f} | {seconds['aggregate']:.2f} |"
        )

    uploads = [lowrank.as_arrays({"proj": factors(r)}) | {"rank": 32} for r in RANKS.values()]
    times = {}
    for rsvd, repeats in ((True, 20), (False, 2)):
        settings = Config(method={"rsvd": rsvd}).method
        times[rsvd] = fastest(lambda s=settings: server_svd(s, uploads, [1] * 4), repeats)
    print(
        f"\nOne matrix: factored RSVD {times[True] * 1e3:.1f} ms, dense SVD {times[False]:.1f} s, "
        f"{times[False] / times[True]:.0f} times as long"
    )


if __name__ == "__main__":
    main()
