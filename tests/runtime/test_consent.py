"""What a site is shown before it joins, and what its policy refuses."""

import hashlib
from pathlib import Path

import pytest
from test_deployment import SITES, free_address, write_tables
from typer.testing import CliRunner

import sealfed
from sealfed import Config, ConfigError
from sealfed.cli import app
from sealfed.runtime.deploy import kits
from sealfed.runtime.deploy.policy import Policy

MODEL = """
import pathlib, torch
pathlib.Path("ran").touch()
def build(): return torch.nn.LazyLinear(2)
"""


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tables(tmp_path)


def check(*more, **settings):
    sealfed.provision(settings, SITES, "fed.example.org:9443", "kits")
    arguments = ["join", "kits/north", "--data", "data/north.csv", "--check", *more]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.parametrize(
    ("policy", "settings", "objection"),
    [
        ({}, {}, None),
        ({}, {"protection": {"name": "ckks-classic"}}, None),
        ({}, {"protection": {"name": "none"}}, "could read this site's updates"),
        ({}, {"method": {"name": "maskcrypt"}}, 'method "maskcrypt"'),
        ({"allow_readable_updates": True}, {"protection": {"name": "none"}}, None),
        ({"protections": "ckks"}, {"method": {"name": "maskcrypt"}}, "could read"),
        ({"protections": ["ckks"]}, {"protection": {"name": "secagg"}}, "lists only"),
        ({"fixed_members": True}, {}, None),
        ({"fixed_members": True}, {"deploy": {"absence": "continue"}}, "fixed_members is true"),
        ({"min_sites": 6}, {}, None),
        ({"min_sites": 7}, {}, "at most 6 sites"),
        ({"min_sites": 4}, {"fraction": 0.5}, "at most 3 sites"),
        ({"max_epsilon": 3}, {"privacy": {"epsilon": 3}}, None),
        ({"max_epsilon": 3}, {"privacy": {"epsilon": 3.1}}, "epsilon is 3.1"),
        ({"max_epsilon": 3}, {"privacy": {"noise": 9}}, "not set"),
        ({"max_epsilon": 3}, {}, "not set"),
        ({"max_epsilon": 3}, {"privacy": {"epsilon": 1, "delta": 0.5}}, "delta is 0.5"),
    ],
)
def test_a_policy_objects_to_just_the_studies_that_break_it(policy, settings, objection):
    found = Policy.of(policy).objections(Config(**settings), 6, {})
    assert [objection in each for each in found] == [True] if objection else not found


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("min_site = 3", 'Did you mean "min_sites"'),
        ("[policy]\nmin_sites = 3", "The keys are protections, "),
        ('fixed_members = "no"', "fixed_members is 'no'"),
        ('protections = ["cks"]', 'Did you mean "ckks"'),
        ('approved_code = ["model.py"]', "approved_code is 'model.py'"),
        ("min_sites: 3", "not TOML"),
    ],
)
def test_a_mistake_in_a_policy_is_never_ignored(text, message):
    Path("policy.toml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        Policy.of("policy.toml")


def test_the_page_shows_the_study_and_what_the_server_could_read():
    hidden, readable = check(), check(protection={"name": "none"})
    assert (hidden.exit_code, readable.exit_code) == (0, 1)
    for fact in (*SITES, "fed.example.org:9443", "no weight, example", "'day'", "Agreed by"):
        assert fact in hidden.stdout
    assert "every update" in readable.stdout and "Agreed by" not in readable.stdout
    assert kits.fingerprint(Path("kits/server")) in readable.stdout
    assert "--allow-readable-updates" in readable.stderr
    assert check("--allow-readable-updates", protection={"name": "none"}).exit_code == 0
    Path("policy.toml").touch()
    assert "No option overrides" in check("--allow-few-rows", "--policy", "policy.toml").stderr


def test_a_refusal_comes_before_any_connection_or_file():
    sealfed.provision({}, SITES, free_address(), "kits")
    Path("few.csv").write_text("age,label\n" + "30,ill\n60,well\n" * 4)
    with pytest.raises(ConfigError, match=r"row\(s\) to train on, and min_rows is 10"):
        sealfed.join("kits/north", "few.csv", "out")
    with pytest.raises(ConfigError, match="could read"):
        sealfed.join("kits/north", "data/north.csv", "out", overrides=["protection.name=none"])
    assert not Path("out").exists()
    assert not sealfed.check("kits/north", "few.csv", policy={"min_rows": 2})["objections"]


def test_code_runs_only_if_it_and_all_beside_it_are_approved():
    Path("own.py").write_text(MODEL)
    sealfed.provision({"model": {"name": "own.py:build"}}, SITES, free_address(), "kits")
    digest, site = hashlib.sha256(MODEL.encode()).hexdigest(), ("kits/north", "data/north.csv")
    shown = sealfed.check(*site, policy={"approved_code": []})
    assert (list(shown["code"].values()), len(shown["objections"])) == ([digest], 1)
    Path("kits/north/pathlib.py").write_text("steal()")
    with pytest.raises(ConfigError, match=r"pathlib\.py would run here"):
        sealfed.join(*site, "out", policy={"approved_code": digest})
    assert not Path("ran").exists()
    Path("kits/north/pathlib.py").unlink()
    for _ in range(2):
        assert not sealfed.check(*site, policy={"approved_code": digest})["objections"]
    assert Path("ran").exists()
