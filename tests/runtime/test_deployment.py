"""A real server and real sites, each its own process, on loopback with TLS."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
from helpers import same
from safetensors.torch import load_file

import sealfed

SITES = ["north", "south", "west"]

# Ditto, in which a file named like "north-2-die" says what befalls a site in mid-round.
FATED = """
import os, time
from pathlib import Path
from sealfed.methods import ditto

def fated(site):
    steps = ditto.ditto(site)
    mean = yield next(steps)
    for fate in Path().glob(f"{site.name}-{site.round}-*"):
        fate.unlink()
        if fate.name.endswith("die"):
            os._exit(9)
        if fate.name.endswith("fail"):
            raise ValueError("patient 4711")
        while not Path("go").exists():
            time.sleep(0.05)
        Path("go").unlink()
    try:
        steps.send(mean)
    except StopIteration:
        pass
"""
DIES_IN_CHECKPOINT = """
import os, pathlib
from sealfed.cli import app
replace = pathlib.Path.replace
pathlib.Path.replace = lambda a, b: os._exit(9) if b.name == "round-000003.json" else replace(a, b)
app()
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "It never happened."
        time.sleep(0.05)


def write_tables(folder):
    """The sites lack each other's categories, and one lacks a class."""
    random = np.random.default_rng(0)
    (folder / "data").mkdir()
    for index, site in enumerate(SITES):
        age = random.integers(20, 90, 40 + 10 * index)
        table = {"age": age, "ward": random.choice(["day", site], len(age))}
        table["label"] = np.where(age > 55, "ill", "well" if index else "ill")
        pd.DataFrame(table).to_csv(folder / f"data/{site}.csv", index=False)


class Cluster:
    def __init__(self):
        self.running = {}

    def start(self, name, *arguments, program=("-m", "sealfed")):
        with Path(f"{name}.log").open("a") as log:
            self.running[name] = subprocess.Popen(
                [sys.executable, *program, *arguments],
                stdout=log,
                stderr=log,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )

    def serve(self, *more, **options):
        self.start("server", "serve", "kits/server", "--out", "out/server", *more, **options)

    def join(self, *sites, more=()):
        for site in sites:
            self.start(
                site,
                "join",
                f"kits/{site}",
                "--data",
                f"data/{site}.csv",
                "--out",
                f"out/{site}",
                *more,
            )

    def kill(self, name):
        self.running[name].kill()
        self.running[name].wait()

    def wait(self, name):
        return self.running[name].wait(120)

    def assert_all_end_well(self):
        for name in self.running:
            assert self.wait(name) == 0, Path(f"{name}.log").read_text()


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fated.py").write_text(FATED)
    cluster = Cluster()
    yield cluster
    for name in cluster.running:
        cluster.kill(name)


def lines(party):
    return list(map(json.loads, Path(f"out/{party}/rounds.jsonl").read_text().splitlines()))


def assert_as_simulated(file):
    for site in SITES:
        for model in ("global", f"sites/{site}"):
            assert same(
                *(load_file(f"{run}/{model}/{file}") for run in ("simulated", f"out/{site}"))
            )
        ours, theirs = (
            json.loads(Path(run, "summary.json").read_text())
            for run in ("simulated", f"out/{site}")
        )
        assert [ours[kind] for kind in ("base", "global", "personal")] == [
            theirs[kind] for kind in ("base", "global", "personal")
        ]


def test_a_server_that_is_killed_twice_ends_where_the_simulation_does(cluster, tmp_path):
    write_tables(tmp_path)
    settings = {"rounds": 4, "data": {"path": "data"}, "method": {"name": "fated.py:fated"}}
    sealfed.run(settings, out="simulated")
    sealfed.provision(settings, SITES, free_address(), "kits")
    Path("west-2-stall").touch()
    cluster.join(*SITES)
    cluster.serve("--record")
    until(lambda: not Path("west-2-stall").exists())
    cluster.kill("server")
    Path("go").touch()
    cluster.serve("--record", "--resume", program=("-c", DIES_IN_CHECKPOINT))
    assert cluster.wait("server") == 9
    # The sites have all finished round 3, which the server never recorded. One restarts as well.
    cluster.kill("north")
    cluster.join("north")
    cluster.serve("--record", "--resume")
    cluster.assert_all_end_well()

    assert_as_simulated("model.safetensors")
    for party in ("server", *SITES):
        assert [line["round"] for line in lines(party)] == [1, 2, 3, 4]
    held = [*Path("out/server").rglob("*.*"), *Path("kits/server").iterdir(), Path("server.log")]
    everything = b"".join(file.read_bytes() for file in held)
    for private in (b'"ward', b"fated", b"accuracy"):
        assert private not in everything
    assert not list(Path("out/server").rglob("*.safetensors"))


def test_sites_that_are_late_killed_slow_or_failing_catch_up(cluster, tmp_path):
    write_tables(tmp_path)
    deploy = {"absence": "continue", "start_wait": 0, "return_wait": 3, "silence": 3, "deadline": 8}
    settings = {"rounds": 6, "method": {"name": "fated.py:fated"}, "deploy": deploy}
    settings["min_sites"] = 2
    sealfed.provision(settings, SITES, free_address(), "kits")
    for fate in ("north-1-stall", "west-3-die", "north-4-stall", "south-5-fail", "south-6-stall"):
        Path(fate).touch()
    cluster.serve("--record")
    cluster.join("north", "south")

    def release(stall):
        until(lambda: not Path(stall).exists())
        Path("west.log").write_text("")
        cluster.join("west")
        until(lambda: "Joined" in Path("west.log").read_text())
        Path("go").touch()

    # North stalls past the deadline after the model's sum, so those rounds lose only their scores.
    release("north-1-stall")
    assert cluster.wait("west") == 9
    release("north-4-stall")
    until(lambda: len(lines("server")) == 6)
    Path("go").touch()
    cluster.assert_all_end_well()

    absent = {line["round"]: line["absent"] for line in lines("server")}
    # North may still be on its way back from a stall.
    assert [set(absent[n]) - {"north"} for n in (3, 5, 6)] == [{"west"}, {"south"}, {"south"}]
    models = [load_file(f"out/{site}/global/model.safetensors") for site in SITES]
    assert same(models[0], models[1]) and same(models[0], models[2])
    assert {2, 5, 6} <= {line["round"] for line in lines("west")}
    assert "patient 4711" in Path("south.log").read_text()
    seen = [Path("server.log"), *Path("out/server").rglob("*.*")]
    assert not any(b"patient" in file.read_bytes() for file in seen)


def test_lora_ends_where_the_simulation_does(cluster, llama):
    Path("data").mkdir()
    for site, (rows, _) in tiny.colour_sites().items():
        pd.DataFrame(rows).to_csv(f"data/{site}.csv", index=False)
    settings = tiny.settings(llama, data={"path": "data"})
    sealfed.provision(settings, SITES, free_address(), "kits")
    cluster.serve()
    cluster.join(*SITES, more=["--allow-few-rows"])
    sealfed.run(settings, out="simulated")
    cluster.assert_all_end_well()
    assert_as_simulated("adapter_model.safetensors")
