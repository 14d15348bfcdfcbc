"""Runs and sweeps on a real Dask scheduler with worker processes, on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import same
from test_deployment import free_address, write_tables
from typer.testing import CliRunner

import sealfed
from sealfed.base import cluster
from sealfed.cli import app

# Ditto, whose process dies in round 2 if it is the one that removes the file "die".
FATED = """
import os
from contextlib import suppress
from sealfed.methods import ditto

def fated(site):
    yield from ditto.ditto(site)
    site.figures["process"] = os.getpid()
    if site.round == 2 and site.name == "west":
        with suppress(FileNotFoundError):
            os.unlink("die")
            os._exit(9)
"""
STUDY = {"rounds": 3, "data": {"path": "data"}, "method": {"name": "fated.py:fated"}}


@pytest.fixture
def scheduler(tmp_path, monkeypatch):
    address, here = free_address(), ["--host", "127.0.0.1", "--no-dashboard"]
    dask = [sys.executable, "-m", "dask"]
    own = ["--port", address.partition(":")[2], "--dashboard-address", "127.0.0.1:0"]
    worker = [*dask, "worker", f"tcp://{address}", *here, "--no-nanny", "--nthreads", "1"]
    worker += ["--dashboard-address", "127.0.0.1:0", "--memory-limit", "0"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(command, stderr=subprocess.DEVNULL, env=environment)
        for command in ([*dask, "scheduler", *here, *own], worker, worker)
    ]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 120)
    write_tables(tmp_path)
    Path("fated.py").write_text(FATED)
    try:
        with cluster.connected(address) as found:
            found._client.wait_for_workers(2, timeout=120)
        yield address
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_run_that_loses_a_worker_ends_as_it_does_locally(scheduler, caplog):
    local = sealfed.run(STUDY)
    Path("die").touch()
    spread = sealfed.run(STUDY, cluster=scheduler, out="run")
    assert not Path("die").exists() and "A worker was lost" in caplog.text
    assert os.getpid() not in {line["figures"]["process"] for line in spread.rounds}
    assert all(same(local.tensors(site), spread.tensors(site)) for site in local.states)
    assert (spread.site_scores, spread.summary["absences"]) == (local.site_scores, 0)


def test_a_sweep_that_loses_a_worker_ends_as_it_does_locally(scheduler):
    Path("study.toml").write_text(sealfed.Config(**STUDY).to_toml())
    Path("die").touch()
    done = CliRunner().invoke(app, ["sweep", "study.toml", "--out", "out", "--cluster", scheduler])
    assert "2 of 2 runs finished" in done.stdout and not Path("die").exists()
    [row] = (row for row in sealfed.sweep("study.toml", "out") if row["protection"] == "ckks")
    assert row["personal.loss"] == sealfed.run(STUDY).summary["personal"]["loss"]
    assert row["process"] != os.getpid()


@pytest.mark.parametrize("address", ["", None])
def test_a_scheduler_that_is_not_there_is_named(address, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.2)
    with pytest.raises(sealfed.ConfigError, match="No Dask scheduler answers at"):
        sealfed.run(cluster=free_address() if address is None else address)
