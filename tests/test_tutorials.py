"""Each tutorial is followed as a reader would, in an empty folder.

A block that comes after "as `NAME`:" is saved as that file. An `sh` block is run. A `text` block
is what those commands print, where "..." stands for anything and a decimal may be a little off.
"""

import json
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import sealfed
from sealfed.cli import app

TUTORIALS = Path(__file__).parents[1] / "docs/tutorials"
BLOCK = re.compile(r"(?:as\s`([^`]+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")


def run(command):
    """In this process, which has its imports already."""
    program, *arguments = command
    if program == "python":
        return subprocess.check_output([sys.executable, *arguments], text=True)
    assert program == "sealfed"
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return done.stdout


def run_together(commands):
    """Each in a process of its own, as in separate terminals."""
    started = [
        subprocess.Popen([sys.executable, "-m", *command], stdout=subprocess.PIPE, text=True)
        for command in commands
    ]
    try:
        printed = "".join(party.communicate(timeout=180)[0] for party in started)
    finally:
        for party in started:
            party.kill()
    assert [party.returncode for party in started] == [0] * len(started)
    return printed


def assert_printed(expected, printed):
    """The expected lines are among those printed, in this order."""
    printed, decimal = " ".join(printed.split()), r"(\d+\.\d+(?:e-\d+)?)"
    for line in expected.splitlines():
        parts = re.split(decimal, " ".join(line.split()))
        pattern = decimal.join(re.escape(part).replace(r"\.\.\.", ".*?") for part in parts[::2])
        found = re.search(pattern, printed)
        assert found, f"{line!r} is not in {printed!r}"
        numbers = [float(number) for number in found.groups()]
        assert numbers == pytest.approx([float(n) for n in parts[1::2]], rel=0.03, abs=0.01), line
        printed = printed[found.end() :]


def follow(name):
    """Returns each command with what its block printed."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        free = f"127.0.0.1:{listener.getsockname()[1]}"
    text = (TUTORIALS / name).read_text(encoding="utf-8").replace("127.0.0.1:9443", free)
    history, printed = {}, ""
    for file, language, block in BLOCK.findall(text):
        if file:
            Path(file).write_text(block, encoding="utf-8")
        elif language == "sh":
            commands = [tuple(shlex.split(line)) for line in block.replace("\\\n", "").splitlines()]
            is_federation = any(command[1] == "serve" for command in commands)
            printed = run_together(commands) if is_federation else "".join(map(run, commands))
            history |= dict.fromkeys(commands, printed)
        else:
            assert language == "text"
            assert_printed(block, printed)
    return history


def test_from_a_csv_file_to_a_prediction():
    printed = "".join(follow("csv.md").values())
    assert "Personal models" in printed
    assert "ROC" in Path("runs/first/report.html").read_text(encoding="utf-8")
    personal = sealfed.predict("runs/first", "new.csv", site="north")
    assert list(personal["prediction"]) == ["malignant", "benign"]


def test_from_nothing_to_a_federation():
    history = follow("federation.md")
    [fingerprint] = set(re.findall(r"Fingerprint:? +(\S+)", "".join(history.values())))
    for party in ("server", "north", "south", "west"):
        status = json.loads(run(["sealfed", "status", f"runs/{party}", "--json"]))
        assert (status["state"], status["fingerprint"]) == ("finished", fingerprint)
        assert Path(f"runs/{party}/global").exists() == (party != "server")
    assert json.loads(Path("runs/server/summary.json").read_text())["global"] is None
    for command in history:
        if command[1] in ("serve", "join") and "--check" not in command:
            assert "finished" in run(command)


@pytest.mark.hub
def test_tuning_a_chat_model():
    follow("chat.md")
    adapter = json.loads(Path("runs/chat/global/adapter_config.json").read_text())
    assert (adapter["peft_type"], adapter["r"]) == ("LORA", 16)


@pytest.mark.parametrize("promise", ["AUC 0.8 ...", "AUC 0.9, 4 sites", "3 sites\nAUC 0.9"])
def test_a_promise_that_does_not_hold_is_caught(promise):
    assert_printed("AUC  0.9...\n3 sites", "AUC 0.901,\n  3 sites")
    with pytest.raises(AssertionError):
        assert_printed(promise, "AUC 0.901,\n  3 sites")
