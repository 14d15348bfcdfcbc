"""Real federations on loopback with TLS. Training is a random change.

python benchmarks/deployment.py [rounds] [comeback] [upload]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import numpy as np
from ports import free_ports

import sealfed.flower

LARGE = 25_000_000
STUDY = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros({values}))

    def forward(self, inputs):
        return inputs + self.w[:2]

def changed(site):
    w = site.shared["w"]
    site.shared = yield from site.average({{"w": w + 0.05 * torch.randn_like(w)}})
"""


def provision(folder, sites, settings):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    return sealfed.provision(settings, [f"s{n}" for n in range(sites)], address, folder / "kits")


def start(*arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **quiet)


def peak_of(process):
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{process.args} failed.")
    return usage.ru_maxrss / 1024


def study(folder, values, sites, protection, rounds):
    (folder / "study.py").write_text(STUDY.format(values=values))
    (folder / "rows.csv").write_text("x,label\n" + "0,a\n1,b\n" * 10)
    settings = {"rounds": rounds, "protection": {"name": protection}}
    settings["model"] = {"name": f"{folder}/study.py:Model"}
    settings["method"] = {"name": f"{folder}/study.py:changed"}
    return provision(folder, sites, settings)


def join(folder, site):
    data = "--data", folder / "rows.csv", "--allow-readable-updates"
    return start("-m", "sealfed", "join", folder / "kits" / site, *data, "--out", folder / site)


def federation(values, sites, protection, rounds):
    """The median round's seconds and bytes a value, and the peaks of the server and a site."""
    with tempfile.TemporaryDirectory() as place:
        kits = study(folder := Path(place), values, sites, protection, rounds)
        server = start("-m", "sealfed", "serve", kits.pop("server"), "--out", folder / "server")
        members = [join(folder, site) for site in kits]
        peaks = peak_of(server), max(map(peak_of, members))
        lines = list(map(json.loads, (folder / "server/rounds.jsonl").read_text().splitlines()))
    seconds, up, down = (
        np.median([x[k] for x in lines]) for k in ("seconds", "bytes_up", "bytes_down")
    )
    return seconds, up / sites / values, down / sites / values, *peaks


def rounds():
    print("| | An empty round, s | A large round, s | Up | Down | Server, MB | A site, MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for protection in ("ckks", "secagg", "none"):
        empty, large = federation(2, 4, protection, 20)[0], federation(LARGE, 4, protection, 2)
        row = "| `{}` | {:.2f} | {:.1f} | {:.2f} | {:.2f} | {:.0f} | {:.0f} |"
        print(row.format(protection, empty, *large), flush=True)


def comeback():
    """A site is killed in mid-run. It logs its start once it has its imports and its data."""
    with tempfile.TemporaryDirectory() as place:
        kits = study(folder := Path(place), 2, 4, "ckks", 12)
        server = start("-m", "sealfed", "serve", kits.pop("server"), "--out", folder / "server")
        members = {site: join(folder, site) for site in kits}
        while (
            not (folder / "server/run.log").exists()
            or sealfed.status(folder / "server")["round"] < 3
        ):
            time.sleep(0.05)
        members["s0"].kill()
        members["s0"].wait()
        launched, members["s0"] = time.time(), join(folder, "s0")
        for process in (server, *members.values()):
            peak_of(process)
        lines = (folder / "s0/run.log").read_text().splitlines()
    started, back = (
        datetime.fromisoformat([line for line in lines if words in line][-1].split()[0]).timestamp()
        for words in ("starts as", "Joined as")
    )
    print("\n| A killed site | Seconds |\n|---|--:|")
    print(f"| Starts again | {started - launched:.1f} |")
    print(f"| Is then back in the run | {back - started:.2f} |", flush=True)


def upload():
    from sealfed.runtime.deploy import fleet
    from sealfed.runtime.deploy.connection import Connection
    from sealfed.runtime.deploy.kits import Kit
    from sealfed.runtime.deploy.mailbox import Mailbox

    def answer(node):
        with node.connected(15):
            node.reply(node.receive()[0], data)

    data = np.random.default_rng(0).bytes(600 * 2**20)
    with tempfile.TemporaryDirectory() as place, ThreadPoolExecutor() as threads:
        kits = provision(Path(place), 2, {})
        kit = Kit.open(kits["server"], "server")
        post = Mailbox(kit.sites, sealfed.Config().deploy)
        with fleet.serving(kit, post, kit.address):
            threads.submit(answer, Connection(Kit.open(kits["s0"], "site")))
            while not post.present():
                time.sleep(0.05)
            began = time.perf_counter()
            [whole] = [reply == data for _, reply in post(b"go", ["s0"])]
            print("\n| Upload | Arrives whole | Seconds |\n|---|---|--:|")
            print(f"| 600 MiB | {whole} | {time.perf_counter() - began:.1f} |")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["rounds", "comeback"]:
        globals()[part]()
