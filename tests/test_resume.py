"""A simulation that is stopped, in any way and at any point, goes on as if it had not been."""

import errno
import json
import os
from pathlib import Path

import pytest
import tiny
from helpers import blobs, config, same, small_net
from pinned import FIXTURES
from typer.testing import CliRunner

import sealfed
from sealfed import ConfigError
from sealfed.cli import app
from sealfed.site import Site


def assert_alike(first, second):
    assert all(same(first.tensors(site), second.tensors(site)) for site in first.states)
    for kind in ("base", "global", "personal", "shared_values"):
        assert first.summary[kind] == second.summary[kind]
    assert [line["personal"] for line in first.rounds] == [
        line["personal"] for line in second.rounds
    ]


def failing(patch, owner, name, at, error):
    real, calls = getattr(owner, name), iter(range(10**9))

    def fails(*arguments):
        if next(calls) >= at:
            raise error
        return real(*arguments)

    patch.setattr(owner, name, fails)


@pytest.mark.parametrize("method", ["ditto", "fedper", "finetune", "local"])
@pytest.mark.parametrize("message", [4, 13, 20])
def test_ctrl_c_in_mid_round(tmp_path, method, message):
    def run(**more):
        return sealfed.run(
            config(method, rounds=4, fraction=0.7, min_sites=2),
            model=small_net,
            sites=blobs(),
            **more,
        )

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        failing(patch, Site, "handle", message, KeyboardInterrupt)
        run(out=tmp_path, record=True)
    resumed = run(out=tmp_path, record=True, resume=True)
    assert_alike(resumed, run())
    recorded = sum(file.stat().st_size for file in tmp_path.glob("transcript/*-up-*"))
    assert recorded == resumed.summary["bytes_up"]


@pytest.mark.parametrize("write", range(2, 24, 3))
def test_a_full_disk_loses_no_finished_round(tmp_path, write):
    def run(**more):
        return sealfed.run(config("ditto", "none", 3), model=small_net, sites=blobs(), **more)

    finished, redone = [], []
    with pytest.MonkeyPatch.context() as patch, pytest.raises((OSError, ConfigError)):
        failing(patch, os, "fsync", write, OSError(errno.ENOSPC, "No space left on device"))
        run(out=tmp_path, on_round=finished.append)
    with (tmp_path / "rounds.jsonl").open("a") as file:
        file.write('{"round": ' * bool(finished))
    assert_alike(run(out=tmp_path, resume=True, on_round=redone.append), run())
    assert [line["round"] for line in finished][:1] in ([], [1])
    assert not {line["round"] for line in finished} & {line["round"] for line in redone}
    assert len((tmp_path / "rounds.jsonl").read_text().splitlines()) == 3


def test_a_language_model_gets_more_rounds(llama, tmp_path):
    def run(rounds, **more):
        settings = tiny.settings(llama, rounds=rounds, train={"warmup_steps": 5})
        return sealfed.run(settings, sites=tiny.colour_sites(), **more)

    run(1, out=tmp_path)
    assert_alike(run(3, out=tmp_path, resume=True), run(3))
    llama = tiny.save(tmp_path / "another", initializer_range=0.1)
    with pytest.raises(ConfigError, match="frozen weights"):
        run(4, out=tmp_path, resume=True)


def test_the_command_goes_on_with_the_folders_own_config_and_no_other(tmp_path):
    def run(*more):
        return CliRunner().invoke(app, ["run", "--out", str(tmp_path), *more])

    assert run("--set", "rounds=1", "--set", "method.name=fedavg").exit_code == 0
    before = (tmp_path / "summary.json").read_text()
    assert (
        "train.lr is 0.5 here and 0.05 in the run"
        in run("--resume", "--set", "train.lr=0.5").stderr
    )
    assert (tmp_path / "summary.json").read_text() == before
    assert run("--resume", "--set", "rounds=2").exit_code == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["method"], summary["rounds"]) == ("fedavg", 2)


def test_a_run_with_no_checkpoint_is_not_cleared():
    with pytest.raises(ConfigError, match="no checkpoint"):
        sealfed.run(config(), sites=blobs(), out=FIXTURES / "v1/run", resume=True)
    assert Path(FIXTURES / "v1/run/summary.json").exists()


def test_a_setting_that_a_stored_run_never_had_must_stay_at_its_default():
    stored = sealfed.terms.of_run(sealfed.Config())
    del stored["privacy.noise"]
    for privacy, differs in (({}, False), ({"noise": 1.0}, True)):
        own = sealfed.terms.known_to(stored, sealfed.terms.of_run(sealfed.Config(privacy=privacy)))
        assert bool(sealfed.terms.differences(own, stored, "in the run")) == differs


def test_terms_that_only_one_of_two_releases_has_block_no_resume():
    stored = {"seed": 0, "data.labels": {"ill": [1]}, 'the column "age"': "present"}
    own = {"seed": 0, "data.split_by": "position", 'the column "age"': "present"}
    own |= {"the tokenizer": "12ab", "data.min_category_rows": 5}
    assert not sealfed.terms.changes(own, stored, "there")
    for key, value in {
        "seed": 1,
        "data.split_by": "content",
        'the column "sex"': "present",
    }.items():
        assert sealfed.terms.changes(own | {key: value}, stored, "there").startswith(key)
