"""The real server and sites, with any party dropped, delayed or restarted at any message."""

import json
import random
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from helpers import exact_mean, relative_error, same
from test_deployment import SITES, write_tables

import sealfed
from sealfed import FederationError
from sealfed.base import wire
from sealfed.config import compatibility
from sealfed.output.run_folder import claimed
from sealfed.output.run_log import RunLog
from sealfed.protection import masked, masks, secagg
from sealfed.protection.encoding.coder import Coder
from sealfed.runtime.deploy import attendance, server_run
from sealfed.runtime.deploy.deployed_site import CHECKPOINTS, DeployedSite
from sealfed.runtime.deploy.kits import Kit
from sealfed.runtime.site_host import deterministic

NAMES = sorted([*SITES, "east"])
FAULTS = [(what, when) for what in ("drop", "restart", "crash") for when in ("before", "after")]


class Crash(BaseException):
    pass


class Federation:
    """A mailbox in memory. `fate(name, message)` gives one of FAULTS, or None."""

    def __init__(self, fate, absence="wait", protection="secagg", **deploy):
        self.fate, self.overrides = fate, []
        waits = {"absence": absence, "return_wait": 0, "start_wait": 60} | deploy
        self.settings = {"rounds": 3, "protection": {"name": protection}, "deploy": waits}
        sealfed.provision(self.settings, NAMES, "localhost:1", "kits")
        self.sites, self.folders, self.sessions = {}, {}, defaultdict(int)
        self.away, self.roll_calls, self.stage = {}, [], None
        for name in NAMES:
            self.start(name)

    def start(self, name):
        self.folders.pop(name, ExitStack()).close()
        stack = self.folders[name] = ExitStack()
        folder = stack.enter_context(claimed(Path.cwd() / "out" / name, False, True, CHECKPOINTS))
        kit = Kit.open(f"kits/{name}", "site")
        self.sites[name] = DeployedSite(kit, f"data/{name}.csv", None, self.overrides, folder)
        self.sessions[name] += 1

    def present(self):
        self.away = {name: polls - 1 for name, polls in self.away.items() if polls > 1}
        running = (name for name in NAMES if name not in self.away and not self.sites[name].result)
        return {name: str(self.sessions[name]) for name in running}

    def __call__(self, data, names):
        message = wire.unpack(data)
        if message.kind == "round":
            self.stage = message.header["stage"], message.header["round"]
        if message.kind == "members" and self.stage[0] != "check":
            self.roll_calls.append((self.stage, tuple(names)))
        for name in names:
            if name in self.away or self.sites[name].result:
                continue
            what, when = self.fate(self, name, message) or (None, None)
            reply = None if when == "before" else self.sites[name].handle(data)
            if what == "crash":
                raise Crash
            if what is None:
                yield name, reply
            elif what == "drop":
                self.away.setdefault(name, 6)
            elif not self.sites[name].result:
                self.start(name)

    def serve(self):
        kit = Kit.open("kits/server", "server")
        with claimed(Path("out/server"), resume=True) as folder, deterministic():
            config = compatibility.for_server(kit.config(None, self.overrides, folder))
            return server_run.ServerRun(config, kit.roster, self, RunLog(folder)).run()

    def run(self):
        while True:
            try:
                summary = self.serve()
            except Crash:
                continue
            if all(site.result for site in self.sites.values()):
                return summary


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(attendance, "_PAUSE", 0)
    monkeypatch.setattr(server_run.run_report, "write", lambda path: None)
    write_tables(tmp_path)
    Path("data/east.csv").write_text(Path("data/south.csv").read_text().replace("well", "ill", 9))


@pytest.fixture
def watched(monkeypatch):
    """Every stream that an upload was masked with, and every mean with what went into it."""
    streams, requests, means, mean_of = [], defaultdict(list), [], Coder.mean

    def recorded(is_used):
        def keystream(keys):
            keys = list(keys)
            streams.extend(filter(is_used, keys))
            return masks.Keystream(keys)

        return keystream

    def mean(self, request, context):
        which = context.masks.roll_call, context.masks.sum_index
        requests[which].append(request)
        found = yield from mean_of(self, request, context)
        means.append((request, found, requests[which], context.sites))
        return found

    monkeypatch.setattr(masked, "Keystream", recorded(lambda key: True))
    monkeypatch.setattr(secagg, "Keystream", recorded(lambda key: key[0] > 0))
    monkeypatch.setattr(Coder, "mean", mean)
    return streams, means


def flat(tensors):
    return np.concatenate([np.ravel(tensors[name]) for name in sorted(tensors)])


def check_run(federation, watched, absence):
    streams, means = watched
    assert streams and len(set(streams)) == len(streams)
    assert means
    for own, found, requests, sites in means:
        assert len(requests) == sites >= 3
        exact = exact_mean([flat(r.changes()) for r in requests], [r.weight for r in requests])
        assert relative_error(flat(found) - flat(own.origin), exact) < 0.01
    results = [site.result for site in federation.sites.values()]
    assert all(same(result.state_dict(), results[0].state_dict()) for result in results)
    assert len({names for (stage, _), names in federation.roll_calls if stage == "open"}) == 1
    if absence == "wait":
        assert {names for _, names in federation.roll_calls} == {tuple(NAMES)}
        clean = sealfed.run(federation.settings | {"data": {"path": "data"}})
        for name, result in zip(NAMES, results, strict=True):
            assert same(result.state_dict(), clean.state_dict())
            assert same(result.state_dict(name), clean.state_dict(name))
            assert [line["round"] for line in result.rounds] == [1, 2, 3]


@pytest.mark.parametrize(
    ("seed", "absence", "protection"),
    [
        *((seed, "wait", "secagg") for seed in range(3)),
        *((seed, "continue", "secagg") for seed in range(3, 6)),
        (6, "wait", "ckks"),
    ],
)
def test_whatever_fails_each_round_that_stands_is_exact(
    watched, monkeypatch, seed, absence, protection
):
    dice = random.Random(seed)
    for limit in ("_MOST_ATTEMPTS", "_MOST_FAILURES"):
        monkeypatch.setattr(server_run, limit, 1000)

    def fate(federation, name, message):
        stage = federation.stage[0] if federation.stage else "check"
        # The opening has many sums, and would never end at the others' rate.
        return dice.choice(FAULTS) if dice.random() < (0.01 if stage == "open" else 0.07) else None

    federation = Federation(fate, absence, protection, return_wait=1)
    federation.run()
    check_run(federation, watched, absence)


def once(victim, stage, kind, fault, skip=0, away=None):
    """A fate for one message."""
    seen = []

    def fate(federation, name, message):
        if (name, federation.stage, message.kind) == (victim, stage, kind):
            seen.append(message)
            if len(seen) == skip + 1:
                federation.away |= {victim: away} if away else {}
                return fault
        return None

    return fate


def rounds_of(party):
    return list(map(json.loads, Path(f"out/{party}/rounds.jsonl").read_text().splitlines()))


def test_a_run_waits_for_a_member_and_goes_on_without_it_only_if_all_agree():
    gone = once("west", ("train", 2), "members", ("drop", "before"), away=10**9)
    federation = Federation(gone, start_wait=0.2)
    with pytest.raises(FederationError, match=r"without west.*absence=continue.*work out"):
        federation.serve()
    assert {names for _, names in federation.roll_calls} == {tuple(NAMES)}

    federation.overrides = ["deploy.absence=continue"]
    with pytest.raises(sealfed.ConfigError, match="'wait' here and 'continue' at the server"):
        federation.serve()
    for name in NAMES:
        federation.start(name)
    summary = federation.serve()
    assert [line["absent"] for line in rounds_of("server")] == [[], ["west"], ["west"]]
    assert "work out" in summary["changing_members"]
    assert summary["unreached"] == ["west"]

    # The others have left, and west still gets the model, which the server cannot read.
    federation.away = {}
    assert federation.serve()["unreached"] == []
    final, late = (federation.sites[name].result.state_dict() for name in ("east", "west"))
    assert same(final, late)
    assert flat(final)[:8].tobytes() not in Path("out/server/final-state.sfed").read_bytes()


@pytest.mark.parametrize(
    ("kind", "skip", "redos", "has_scores"),
    [("round", 0, 0, True), ("members", 0, 1, True), ("total", 0, 1, True), ("total", 1, 0, False)],
)
def test_a_drop_costs_a_redo_or_only_the_scores(kind, skip, redos, has_scores):
    """Round 1 sums the ranges, the model and the scores."""
    federation = Federation(once("west", ("train", 1), kind, ("drop", "before"), skip), "continue")
    federation.run()
    for party in ("server", "east"):
        assert rounds_of(party)[0]["redos"] == redos
    assert (rounds_of("east")[0]["global"] is not None) == has_scores


def test_a_round_that_a_site_finished_before_a_crash_stands():
    crash = once("north", ("train", 1), "total", ("crash", "before"), skip=2)

    def fate(federation, name, message):
        if fault := crash(federation, name, message):
            federation.away["west"] = 10**9
        return fault

    federation = Federation(fate, "continue")
    with pytest.raises(Crash):
        federation.serve()
    federation.serve()
    assert [names for stage, names in federation.roll_calls if stage == ("train", 1)] == [
        tuple(NAMES)
    ]


def test_the_final_model_is_kept_even_if_its_holders_drop_when_first_asked():
    asked = set()

    def fate(federation, name, message):
        if (name, federation.stage) == ("west", ("close", 4)) and not asked:
            federation.away["west"] = 10**9
            return "drop", "before"
        if message.kind == "fetch-final-state" and name not in asked:
            asked.add(name)
            return "drop", "before"
        return None

    federation = Federation(fate, "continue", return_wait=0.5)
    assert federation.serve()["unreached"] == ["west"]
    federation.away = {}
    federation.serve()
    assert same(*(federation.sites[name].result.state_dict() for name in ("east", "west")))


def test_a_site_that_comes_after_the_opening_is_told_why_it_cannot_join():
    def fate(federation, name, message):
        if federation.stage == ("train", 1):
            federation.away = {}

    federation = Federation(fate, start_wait=0)
    federation.away["west"] = 10**9
    with pytest.raises(FederationError, match=r"fixed before this site joined.*absence=continue"):
        federation.serve()


@pytest.mark.parametrize("absence", ["wait", "continue"])
def test_the_opening_is_never_summed_again_among_fewer(absence):
    gone = once("west", ("open", 0), "total", ("crash", "before"), skip=1, away=10**9)
    federation = Federation(gone, absence, start_wait=0)
    with pytest.raises(Crash):
        federation.serve()
    for name in NAMES:
        federation.start(name)
    federation.away["west"] = 20
    federation.run()
    assert {names for stage, names in federation.roll_calls if stage[0] == "open"} == {tuple(NAMES)}


def test_sampling_needs_the_sites_to_accept_changing_members():
    with pytest.raises(sealfed.ConfigError, match=r'work out.*deploy.absence = "continue"'):
        sealfed.provision({"fraction": 0.5}, NAMES, "localhost:1", "kits")
