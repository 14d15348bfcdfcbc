"""A simulation that is stopped, in any way and at any point, goes on as if it had not been."""

import errno
import json
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from helpers import blobs, config, same, small_net
from pinned import FIXTURES, resumable_run
from torch import nn
from typer.testing import CliRunner

import sealfed
from sealfed import ConfigError, DataError, FederationError
from sealfed.cli import app
from sealfed.output.run_folder import read_config
from sealfed.protocol.site import Site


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
    told = f"Cannot write {tmp_path}.*: No space left on device. Free some space"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match=told):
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
    stored = sealfed.config.compatibility.of_run(sealfed.Config())
    del stored["privacy.noise"]
    for privacy, differs in (({}, False), ({"noise": 1.0}, True)):
        own = sealfed.config.compatibility.known_to(
            stored, sealfed.config.compatibility.of_run(sealfed.Config(privacy=privacy))
        )
        assert bool(sealfed.config.compatibility.differences(own, stored, "in the run")) == differs


def test_terms_that_only_one_of_two_releases_has_block_no_resume():
    stored = {"seed": 0, "data.labels": {"ill": [1]}, 'the column "age"': "present"}
    own = {"seed": 0, "data.split_by": "position", 'the column "age"': "present"}
    own |= {"the tokenizer": "12ab", "data.min_category_rows": 5}
    assert not sealfed.config.compatibility.changes(own, stored, "there")
    for key, value in {
        "seed": 1,
        "data.split_by": "content",
        'the column "sex"': "present",
    }.items():
        assert sealfed.config.compatibility.changes(own | {key: value}, stored, "there").startswith(
            key
        )


@pytest.mark.parametrize("change", ["sorted", "one cell", "one label"])
def test_other_rows_are_refused_and_the_same_ones_may_move(tmp_path, change):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": random.normal(size=60), "label": random.integers(0, 2, 60)})
    table["site"] = [*"abc"] * 20

    def run(rounds, rows, file):
        rows.to_csv(tmp_path / file, index=False)
        settings = config("fedavg", "none", rounds, data={"path": tmp_path / file, "site": "site"})
        return sealfed.run(settings, out=tmp_path / "run", resume=True)

    run(1, table, "first.csv")
    other = table.sort_values("x") if change == "sorted" else table.copy()
    if change != "sorted":
        column = "x" if change == "one cell" else "label"
        other.loc[4, column] = 1 - other.loc[4, column]
    with pytest.raises(DataError, match=r'rows of site "[ab]", their order'):
        run(2, other, "first.csv")
    assert len(run(2, table, "moved.csv").rounds) == 2


def smoothed(amount):
    return lambda outputs, y: nn.functional.cross_entropy(outputs, y, label_smoothing=amount)


def tanh_net():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


@pytest.mark.parametrize(
    "other",
    [
        {"method": "local"},
        {"method": None},
        {"loss": smoothed(0.5)},
        {"loss": None},
        {"model": tanh_net},
        {"sites": {name: (b, a) for name, (a, b) in blobs().items()}},
    ],
)
def test_what_came_from_python_must_come_again(tmp_path, other):
    def run(rounds, **changed):
        given = {"model": small_net, "sites": blobs(), "loss": smoothed(0.1), "method": "fedavg"}
        settings = config("ditto", "none", rounds)
        return sealfed.run(settings, out=tmp_path, resume=True, **given | changed)

    run(1)
    with pytest.raises(ConfigError, match="cannot be resumed"):
        run(2, **other)
    assert len(run(2).rounds) == 2


def test_code_is_known_by_its_instructions_and_fixed_values():
    def counting():
        calls, seen = 0, []

        def method(site):
            nonlocal calls
            calls += 1
            seen.append(site)

        return method

    def variants():
        return [
            *(lambda a: a + 1, lambda a: a - 1, lambda a: a + 2, lambda a, b=3: a + 2),
            *(partial(nn.functional.cross_entropy, label_smoothing=s) for s in (0.1, 0.2)),
            *(nn.CrossEntropyLoss(torch.tensor([1.0, w])) for w in (1, 2)),
            *(sealfed.Method(counting(), trainings=n) for n in (1, 2)),
        ]

    first, second = (
        [sealfed.config.compatibility.of_code(loss=v) for v in variants()] for _ in range(2)
    )
    assert first == second
    assert len(set(map(str, first))) == len(first)
    used = counting()
    used("a site")
    assert sealfed.config.compatibility.of_code(
        method=used
    ) == sealfed.config.compatibility.of_code(method=counting())


def test_the_command_cannot_resume_a_stored_run_from_python(tmp_path):
    shutil.copytree(FIXTURES / "v1/resumable", tmp_path / "run")
    done = CliRunner().invoke(app, ["run", "--out", str(tmp_path / "run"), "--resume"])
    assert "from Python it was given model=, sites=, and now nothing" in done.stderr


def test_a_stored_run_keeps_the_defaults_that_it_began_with(tmp_path):
    shutil.copytree(FIXTURES / "v1/resumable", tmp_path / "run")
    for rounds in (2, 3):
        assert resumable_run(rounds, out=tmp_path / "run", resume=True).config.min_sites == 2
    (tmp_path / "config.toml").write_text("min_sites = 2\n[privacy]\nnoise = 1.0")
    assert read_config(tmp_path).data.split_by == "position"
    assert sealfed.Config.load(tmp_path / "config.toml").resolved(3).data.split_by == "content"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("spoilt", [True, False])
def test_a_resume_goes_back_a_round_only_if_the_last_one_spoilt_the_model(
    tmp_path, spoilt, workers
):
    faults, played = [], []

    def method(site):
        trained = site.train(site.shared)
        if faults and spoilt and (site.name, site.round) == ("c", 2):
            trained = {name: 1e30 * tensor for name, tensor in trained.items()}
        if faults and not spoilt and site.round == 3:
            raise MemoryError
        site.shared = yield from site.average(trained)

    def run(**more):
        settings = config("fedavg", "none", 4, train={"workers": workers})
        return sealfed.run(settings, model=small_net, sites=blobs(), method=method, **more)

    faults.append("for now")
    with pytest.raises(FederationError, match="Round 3 stopped"):
        run(out=tmp_path)
    faults.clear()
    assert_alike(run(out=tmp_path, resume=True, on_round=played.append), run())
    assert [line["round"] for line in played] == ([2, 3, 4] if spoilt else [3, 4])


def test_a_run_of_the_first_release_keeps_moving_its_frozen_statistics(tmp_path):
    def frozen_norm():
        norm = torch.nn.BatchNorm1d(4).requires_grad_(False)
        return torch.nn.Sequential(norm, torch.nn.Linear(4, 2))

    def play(rounds, out=None, **train):
        settings = config(protection="none", rounds=rounds, train=train)
        return sealfed.run(settings, model=frozen_norm, sites=blobs(), out=out, resume=bool(out))

    play(1, tmp_path, freeze_statistics=False)
    stored = tmp_path / "config.toml"
    stored.write_text(stored.read_text().replace("freeze_statistics = false\n", ""))
    resumed = play(2, tmp_path).state_dict()
    assert same(resumed, play(2, freeze_statistics=False).state_dict())
    assert resumed["0.running_mean"].any() and not play(2).state_dict()["0.running_mean"].any()
