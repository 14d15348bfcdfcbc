"""A run has its folder to itself, and says why if it cannot write there."""

import multiprocessing
import os
import socket
import subprocess
import sys

import pytest
from helpers import blobs, config, same, small_net
from safetensors.torch import load_file

import sealfed
from sealfed import ConfigError
from sealfed.output.run_folder import claimed

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and resource limits")

DIES_WITH_A_WORKER = """
import os, sys
from pathlib import Path
from sealfed.output.run_folder import claimed

with claimed(Path(sys.argv[1])):
    if not os.fork():
        print("forked", flush=True)
        sys.stdin.read()
    os._exit(9)
"""


def run(out, rounds=2, settings=None, protection="none", **more):
    settings = config("fedavg", protection, rounds, **settings or {})
    return sealfed.run(settings, model=small_net, sites=blobs(), out=out, **more)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("how", [{}, {"overwrite": True}, {"resume": True}])
def test_a_second_run_is_refused_and_touches_nothing(tmp_path, how):
    def second(line):
        before = contents(tmp_path)
        with pytest.raises(ConfigError, match="Another run is using"):
            run(tmp_path, 5, **how)
        assert contents(tmp_path) == before

    assert len(run(tmp_path, on_round=second).rounds) == 2
    assert len(run(tmp_path, 3, resume=True).rounds) == 3


def test_a_run_holds_its_folder_before_it_has_written_anything(tmp_path):
    with claimed(tmp_path / "new/run"), pytest.raises(ConfigError, match="Another run"):
        run(tmp_path / "new/run")
    assert not contents(tmp_path)


@posix
def test_a_worker_does_not_keep_a_dead_runs_lock(tmp_path):
    command = [sys.executable, "-c", DIES_WITH_A_WORKER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert (parent.stdout.readline(), parent.wait()) == (b"forked\n", 9)
        assert len(run(tmp_path).rounds) == 2


def error_with_small_files(limit, work, *arguments, **options):
    """In a fork, since the limit would hit the test runner's own files."""
    import resource

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        try:
            work(*arguments, **options)
        except sealfed.SealfedError as error:
            told.send(str(error))

    context = multiprocessing.get_context("fork")
    heard, told = context.Pipe()
    process = context.Process(target=limited)
    process.start()
    process.join()
    assert heard.poll()
    return heard.recv()


@posix
def test_a_limit_too_low_for_a_ciphertext_is_refused_at_the_start(tmp_path):
    message = error_with_small_files(102_400, run, tmp_path, protection="ckks")
    assert "only 102,400 bytes" in message and "ulimit -f" in message
    assert not contents(tmp_path)


@posix
def test_a_server_refuses_such_a_limit_before_it_listens(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        kits = sealfed.provision({}, ["a", "b", "c"], address, tmp_path / "kits")
        message = error_with_small_files(102_400, sealfed.serve, kits["server"], tmp_path / "out")
    assert "only 102,400 bytes" in message


@posix
@pytest.mark.parametrize(
    ("limit", "options", "file", "remedy"),
    [
        (200, {}, "rounds.jsonl", "--resume"),
        (1500, {"record": True}, "rounds.jsonl|round-|transcript", "--resume"),
        (20_000, {}, "report.html", "sealfed report"),
    ],
)
def test_a_limit_on_file_size_is_named_and_loses_nothing(tmp_path, limit, options, file, remedy):
    run(tmp_path, 1)
    message = error_with_small_files(limit, run, tmp_path, 8, resume=True, **options)
    assert any(part in message for part in file.split("|"))
    assert all(part in message for part in (str(tmp_path), "File too large", "ulimit -f", remedy))
    assert load_file(tmp_path / "global/model.safetensors")
    assert not list(tmp_path.rglob("*.part"))
    assert same(run(tmp_path, 8, resume=True).tensors(), run(None, 8).tensors())


def test_an_account_of_privacy_that_cannot_be_written_stops_the_run(tmp_path):
    def block(line):
        (tmp_path / "privacy.jsonl").unlink()
        (tmp_path / "privacy.jsonl").mkdir()

    with pytest.raises(OSError, match=r"Cannot write .*privacy\.jsonl: .*--resume"):
        run(tmp_path, settings={"privacy": {"noise": 1.0}}, on_round=block)
