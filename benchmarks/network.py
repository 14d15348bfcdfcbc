"""A server and four sites on the network of links.py, with one site behind an HTTP proxy.

sudo python benchmarks/network.py [rounds] [cubic] [kills]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager
from pathlib import Path
from statistics import mean

import links
import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits

import sealfed

SITES = links.HOSTS[2:]
MODEL = """
from torch import nn

def build():
    return nn.Sequential(nn.Linear(64, {width}), nn.ReLU(), nn.Linear({width}, 10))
"""


def study(protection, width, rounds):
    """The digits, dealt out to the sites, and kits from each party's own card."""
    Path("data").mkdir()
    rows = load_digits(as_frame=True).frame
    for index, site in enumerate(SITES):
        rows[index :: len(SITES)].to_csv(f"data/{site}.csv", index=False)
    Path("model.py").write_text(MODEL.format(width=width))
    settings = {
        "rounds": rounds,
        "data": {"path": "data", "label": "target", "accept_differences": list(rows)},
        "model": {"name": "model.py:build"},
        "method": {"name": "fedavg"},
        "train": {"batch_size": 64, "lr": 0.01, "workers": 1},
        "protection": {"name": protection},
    }
    cards = [sealfed.identity(name, f"ids/{name}") for name in ("server", *SITES)]
    address = f"{links.ADDRESSES['server']}:9443"
    sealfed.provision(settings, cards=cards, address=address, out="kits")
    return settings


class Parties:
    def __init__(self, inside):
        self.inside, self.running = inside, {}

    def start(self, name):
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        if name == links.BEHIND_THE_PROXY:
            environment["HTTPS_PROXY"] = f"http://{links.ADDRESSES['proxy']}:{links.PROXY_PORT}"
        joining = ["join", "--data", f"data/{name}.csv", "--allow-readable-updates"]
        command = [sys.executable, "-m", "sealfed", *(["serve"] if name == "server" else joining)]
        command += [f"kits/{name}", "--identity", f"ids/{name}", "--out", f"runs/{name}"]
        with Path(f"{name}.log").open("a") as log:
            self.running[name] = subprocess.Popen(
                self.inside[name] + command,
                env=environment | {"OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=log,
            )

    def kill(self, name):
        self.running[name].kill()
        self.running[name].wait()

    def wait(self, condition):
        """Until the condition holds or all have finished. No party may fail meanwhile."""
        while True:
            codes = {name: process.poll() for name, process in self.running.items()}
            for name in filter(codes.get, codes):
                sys.exit(f"{name} failed:\n{Path(f'{name}.log').read_text()[-3000:]}")
            if None not in codes.values() or condition():
                return
            time.sleep(0.1)


@contextmanager
def federation(congestion, *study_arguments):
    with tempfile.TemporaryDirectory() as place, chdir(place), links.network(congestion) as inside:
        settings, parties = study(*study_arguments), Parties(inside)
        try:
            for name in ("server", *SITES):
                parties.start(name)
            yield settings, parties
        finally:
            for name in parties.running:
                parties.kill(name)


def server_rounds():
    file = Path("runs/server/rounds.jsonl")
    return list(map(json.loads, file.read_text().split("\n")[:-1])) if file.exists() else []


def rounds(congestion="bbr", width=4000, number=7):
    """The first round is left out, since it pays for imports."""
    print("| TCP | Values | Protection | A round, s | `plan`, s |\n|---|--:|---|--:|--:|")
    link = {"bandwidth": links.MBITS, "latency": 1000 * links.ROUND_TRIP}
    link |= {"loss": 100 * links.LOSS, "tcp": congestion}
    for protection in ("ckks", "secagg", "none"):
        with federation(congestion, protection, width, number) as (settings, parties):
            parties.wait(lambda: False)
            measured = mean(line["seconds"] for line in server_rounds()[1:])
            plan = sealfed.plan(settings, **link)
        [planned] = (row["seconds_a_round"] for row in plan["protections"] if row["configured"])
        print(
            f"| {congestion} | {plan['shared_values']:,} | `{protection}` | {measured:.2f} "
            f"| {planned:.2f} |",
            flush=True,
        )


def cubic():
    rounds("cubic", number=4)


def kills(seed=0):
    """Each party is killed twice, at a random moment, and started again with the same command."""
    chance = random.Random(seed)
    victims = chance.sample(["server", *SITES] * 2, 10)
    with federation("bbr", "ckks", 400, 16) as (settings, parties):
        for number, name in enumerate(victims, 1):
            parties.wait(lambda number=number: len(server_rounds()) >= number)
            time.sleep(chance.uniform(0, 2))
            parties.kill(name)
            parties.start(name)
        parties.wait(lambda: False)
        torch.set_num_threads(1)
        sealfed.run(settings, out="simulated")
        right = load_file("simulated/global/model.safetensors")
        models = [load_file(f"runs/{site}/global/model.safetensors") for site in SITES]
        same = all(torch.equal(model[key], right[key]) for model in models for key in right)
    print(f"After {len(victims)} kills, every site's model equals the simulation's: {same}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["rounds", "cubic", "kills"]:
        globals()[part]()
