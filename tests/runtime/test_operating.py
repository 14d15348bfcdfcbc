"""The status, the log, and a command that is repeated."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import pytest
from helpers import same
from test_deployment import SITES, free_address, until, write_tables
from typer.testing import CliRunner

import sealfed
from sealfed import ConfigError, DataError
from sealfed.base import wire
from sealfed.cli import app
from sealfed.runtime.deploy.event_log import EventLog


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def status(folder):
    done = CliRunner().invoke(app, ["status", folder, "--json"])
    return done.exit_code, json.loads(done.stdout or "{}")


def test_a_killed_servers_status_says_so_and_its_command_can_be_repeated():
    sealfed.provision({}, SITES, free_address(), "kits")
    for _ in range(2):
        command = [sys.executable, "-m", "sealfed", "serve", "kits/server", "--out", "out"]
        with subprocess.Popen(command) as server:
            try:
                until(lambda: status("out")[1].get("state") == "waiting")
                until(lambda: status("out")[1]["waiting_for"] == SITES)
                assert status("out")[0] == 0
            finally:
                server.kill()
        code, found = status("out")
        assert (code, found["state"], "killed" in found["error"]) == (1, "stopped", True)


def test_the_logs_agree_and_a_finished_folder_is_only_for_its_own_study(tmp_path):
    write_tables(tmp_path)
    settings, address = {"rounds": 2, "protection": {"name": "secagg"}}, free_address()
    sealfed.provision(settings, SITES, address, "kits")

    def join(site, **options):
        return sealfed.join(f"kits/{site}", f"data/{site}.csv", f"out/{site}", **options)

    with ThreadPoolExecutor(3) as threads:
        joined = [threads.submit(join, site, policy={"min_sites": 3}) for site in SITES]
        until(lambda: all(status(f"out/{s}")[1].get("waiting_for") == ["server"] for s in SITES))
        sealfed.serve("kits/server", "out/server", record=True)
    first, again = joined[0].result(), join("north")
    assert same(first.state_dict("north"), again.state_dict("north"))
    assert (again.summary["global"], again.rounds) == (first.summary["global"], first.rounds)

    own, servers = (Path(f"out/{party}/run.log").read_text() for party in ("north", "server"))
    assert all(datetime.fromisoformat(line.split()[0]).tzinfo for line in own.splitlines())
    assert f"{sealfed.__version__} starts as north" in own and "as south" not in own
    sent = re.findall(r"sent '(.+)', (\d+) bytes, to server", own)
    assert sent == re.findall(r"received '(.+)', (\d+) bytes, from north", servers)
    recorded = sorted(Path("out/server/transcript").glob("*-up-north.sfed"))
    assert [int(size) for _, size in sent] == [file.stat().st_size for file in recorded]

    with pytest.raises(ConfigError, match="already holds a run"):
        join("north", overrides=["train.lr=0.5"])
    sealfed.provision(settings | {"train": {"lr": 0.5}}, SITES, address, "kits")
    with pytest.raises(ConfigError, match="already holds a run"):
        join("north")
    with pytest.raises(ConfigError, match="already holds a run"):
        sealfed.serve("kits/server", "out/server")
    assert sealfed.status("out/server")["state"] == "finished"


def test_a_stricter_site_skips_small_rounds_and_stays_in_the_run(tmp_path):
    write_tables(tmp_path)
    Path("own.py").write_text(
        "def method(site):\n"
        "    if (site.name, site.round) == ('east', 2): raise ValueError\n"
        "    site.shared = yield from site.average(site.train(site.shared))\n"
    )
    settings = {"rounds": 3, "min_sites": 2, "deploy": {"absence": "continue"}}
    settings |= {"method": {"name": "own.py:method"}, "protection": {"name": "secagg"}}
    sealfed.provision(settings, [*SITES, "east"], free_address(), "kits")
    policies = {"north": {"min_sites": 4}, "south": {}, "west": {}, "east": {}}
    with ThreadPoolExecutor(4) as threads:
        joined = [
            threads.submit(sealfed.join, f"kits/{s}", "data/west.csv", f"out/{s}", policy=policy)
            for s, policy in policies.items()
        ]
        sealfed.serve("kits/server", "out/server")
    strict, other = joined[0].result(), joined[1].result()
    assert [line["smallest_sum"] for line in other.rounds] == [4, 2, 4]
    assert [line["round"] for line in strict.rounds] == [1, 3]
    assert same(strict.state_dict(), other.state_dict())


def test_a_simulations_status():
    with pytest.raises(DataError, match="holds no run"):
        sealfed.status("out")
    seen = []

    def note(line):
        seen.append(sealfed.status("out"))
        if line["round"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sealfed.run(sealfed.Config.load(None, ["protection.name=none"]), out="out", on_round=note)
    seen.append(sealfed.status("out"))
    assert [(each["state"], each["round"], each["rounds"]) for each in seen] == [
        ("running", 1, 20),
        ("running", 2, 20),
        ("stopped", 2, 20),
    ]


def test_another_partys_text_cannot_forge_a_line_of_the_log():
    events = EventLog(Path())
    events.received(wire.pack("a\n2030 sent\x1b[2J", {}), "server")
    events.write("The server stopped: b\n2030 Finished.\u2028c")
    text = Path("run.log").read_text(encoding="utf-8")
    assert (len(text.splitlines()), "\x1b" in text) == (2, False)
