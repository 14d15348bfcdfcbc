"""What the command prints and writes, and the labels that prediction gives back."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import sealfed
from sealfed.cli import app
from sealfed.output import console, terminal

ESCAPES, SPELT = "a\x1b]0;b\x07\x9b2J\u202e", r"a\x1b]0;b\x07\x9b2J\u202e"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def python(code, **options):
    """In a process of its own, with its own log and limits."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.run([sys.executable, "-B", "-c", code], **options)


def study(labels=("0", "1"), column="x"):
    rows = [f"{n % 2 * 10 + n % 7 / 7},{labels[n % 2]}\n" for n in range(80)]
    Path("rows.csv").write_text(f"{column},label\n" + "".join(rows), encoding="utf-8")
    Path("study.toml").write_text(
        'rounds = 3\nmethod.name = "fedavg"\nprotection.name = "none"\n'
        'data = {path = "rows.csv", split = "iid", sites = 2}'
    )
    return "study.toml"


def test_escape_codes_in_a_columns_name_stay_text():
    path = study(column=ESCAPES)
    assert SPELT in command("run", path, "--set", "data.label=absent").stderr
    assert "\x1b" not in command("run", path, "--out", "out").output
    assert command("predict", "out", "rows.csv").stdout.startswith(r"a\x1b]0;b")


def test_escape_codes_stay_text_in_tables_and_in_data_on_a_terminal(monkeypatch):
    screen = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", screen)
    terminal.console().print(console.listing([(ESCAPES, ESCAPES)]))
    terminal.console().print(console.grid([{ESCAPES: ESCAPES}]))
    terminal.write_data(ESCAPES)
    assert screen.buffer.getvalue().decode().count(SPELT) == 5


@pytest.mark.parametrize("on_terminal", ["0", "1"])
def test_escape_codes_stay_text_in_the_log_and_in_a_traceback(on_terminal):
    done = python(
        "import logging; from sealfed import cli; from sealfed.output import terminal; "
        "cli.main(); terminal.show_log(); "
        f"logging.getLogger('sealfed').info('%s', {ESCAPES!a}); raise OSError({ESCAPES!a})",
        env=os.environ | {"TTY_COMPATIBLE": on_terminal, "NO_COLOR": "1", "TERM": "dumb"},
    )
    assert f"OSError: {SPELT}" in done.stderr
    assert done.stderr.count(SPELT) >= 2
    assert not {"\x07", "\x9b", "\u202e"} & set(done.stderr)


LIMITED = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); "
needs_limits = pytest.mark.skipif(os.name != "posix", reason="It needs a limit on a file's size.")


@needs_limits
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_is_cut_short_is_an_error(unbuffered):
    code = "from sealfed import cli\nwith cli._plain_errors(): cli.terminal.write_data('x' * 999)"
    with Path("out.csv").open("w") as file:
        done = python(
            LIMITED + code, stdout=file, env=os.environ | {"PYTHONUNBUFFERED": unbuffered}
        )
    assert done.returncode == 1
    assert done.stderr.startswith("Error: Standard output: File too large. Raise the limit")


@needs_limits
def test_a_key_that_cannot_be_written_whole_is_not_left_behind():
    code = (
        "from sealfed import SecretKey, cli; key = SecretKey.generate(); content = key.to_bytes(); "
        "SecretKey.generate = lambda: key; SecretKey.to_bytes = lambda _: content; "
    )
    done = python(code + LIMITED + "cli.app(['key', 'my.key'])")
    assert done.stderr.startswith("Error: Cannot write my.key: File too large. Raise the limit")
    assert not Path("my.key").exists()
    Path("my.key").write_text("mine")
    assert "my.key exists" in command("key", "my.key").stderr
    assert Path("my.key").read_text() == "mine"


def test_a_full_disk_under_a_sweep_names_the_place_and_the_remedy(monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    done = command("sweep", study(), "--out", "results")
    assert done.exit_code == 1
    assert all(part in done.stderr for part in ("results", "No space left on device", "Free "))


@pytest.mark.parametrize(
    ("spelt", "typed"),
    [
        (("0", "1"), [0, 1]),
        (("FALSE", "TRUE"), [False, True]),
        (("-1.0", "1.0"), [-1.0, 1.0]),
        (("007", "12"), ["007", "12"]),
        (("no", "yes"), ["no", "yes"]),
    ],
)
def test_labels_come_back_in_their_own_type(spelt, typed):
    sealfed.run(study(spelt), out="out")
    frame = pd.DataFrame({"x": [0.5, 10.5], "label": typed})
    for rows in (frame, frame[["x"]], "rows.csv"):
        found = sealfed.predict("out", rows).head(2)
        assert list(map(repr, found["prediction"].tolist())) == list(map(repr, typed))
        assert "label" not in found or (found["prediction"] == found["label"]).all()
    as_text = sealfed.predict("out", frame.assign(label=spelt))
    assert as_text["prediction"].tolist() == list(spelt)
    written = pd.read_csv(io.StringIO(command("predict", "out", "rows.csv").stdout), dtype=str)
    assert written["prediction"].head(2).tolist() == list(spelt)


def test_a_class_with_a_fraction_is_a_code_unless_the_rows_hold_it_as_a_number():
    settings = sealfed.Config.load(study(("250.1", "401.9")), ["data.task=classification"])
    sealfed.run(settings, out="out")
    frame = pd.DataFrame({"x": [0.5, 10.5], "label": [250.1, 401.9]})
    assert sealfed.predict("out", frame)["prediction"].tolist() == [250.1, 401.9]
    assert sealfed.predict("out", frame[["x"]])["prediction"].tolist() == ["250.1", "401.9"]
