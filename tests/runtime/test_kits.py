"""Kits, and whom a server lets in. Here the parties are threads, on loopback with TLS."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from helpers import same
from test_deployment import SITES, free_address, until, write_tables
from typer.testing import CliRunner

import sealfed
from sealfed import Config, ConfigError, FederationError
from sealfed.base import wire
from sealfed.cli import app
from sealfed.output.run_folder import claimed
from sealfed.protection.ckks import seal
from sealfed.runtime.deploy import client, fleet
from sealfed.runtime.deploy.connection import Connection
from sealfed.runtime.deploy.kits import Kit
from sealfed.runtime.deploy.mailbox import Mailbox

ANY_STUDY = {"allow_readable_updates": True, "min_rows": 1}
QUICK = {"rounds": 2, "deploy": {"return_wait": 0, "silence": 2, "start_wait": 60}}


@pytest.fixture(autouse=True)
def kits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tables(tmp_path)
    return sealfed.provision(QUICK, SITES, free_address(), "kits")


@contextmanager
def post_room(kit="kits/server"):
    opened = Kit.open(kit, "server")
    post = Mailbox(opened.sites, Config().deploy)
    with fleet.serving(opened, post, opened.address):
        yield post


def node(site, folder="kits"):
    return Connection(Kit.open(f"{folder}/{site}", "site"))


def federate(overrides=None, server=(), sites=SITES, **options):
    """Each party's future, once all have ended."""
    with ThreadPoolExecutor(1 + len(sites)) as threads:
        return {
            "server": threads.submit(
                sealfed.serve, "kits/server", "out/server", overrides=server, **options
            )
        } | {
            site: threads.submit(
                sealfed.join,
                f"kits/{site}",
                f"data/{site}.csv",
                f"out/{site}",
                overrides=(overrides or {}).get(site, server),
                policy=ANY_STUDY,
            )
            for site in sites
        }


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lr=0.5", "train.lr is 0.5 here and 0.05 at other sites"),
        ("method.name=fedavg", "method.name is 'fedavg' here and 'finetune-cv' at other sites"),
        ("data.ignore=ward", """the column "ward" is 'absent' here"""),
        ("protection.name=none", "protection.name is 'none' here and 'ckks' at the server"),
    ],
)
def test_a_site_with_an_altered_config_is_told_what_differs(override, message):
    common = ["min_sites=2", *(["deploy.start_wait=2"] if "server" in message else [])]
    ended = federate({"west": [override, "min_sites=2"]}, common)
    with pytest.raises(ConfigError, match=message):
        ended["west"].result()
    assert ended["server"].result()["unscored"] == ["west"]
    assert same(ended["north"].result().state_dict(), ended["south"].result().state_dict())


def test_a_server_cannot_switch_encryption_off():
    with post_room() as post, ThreadPoolExecutor(1) as threads:
        joined = threads.submit(sealfed.join, "kits/north", "data/north.csv", "out")
        until(post.present)
        terms = sealfed.config.compatibility.of_server(Config(**QUICK, protection={"name": "none"}))
        [(_, reply)] = post(
            wire.pack("hello", {"run": "1", "round": -1, "terms": terms}), ["north"]
        )
    assert (wire.unpack(reply).kind, wire.unpack(reply).parts) == ("out", [])
    with pytest.raises(ConfigError, match="obeys its own config"):
        joined.result()


@pytest.mark.parametrize(
    "study",
    [
        "protection.name=ckks-classic",
        "protection.name=none",
        *(f"method.name={name}" for name in ("local", "fedavg", "finetune", "fedper")),
    ],
)
def test_a_new_study_needs_no_new_keys_and_a_site_has_its_own_columns(study):
    table = pd.read_csv("data/west.csv").rename(columns={"age": "Alter", "ward": "WARD"})
    table.iloc[:, ::-1].to_csv("data/west.csv", sep=";", index=False)
    ended = federate({"west": [study, "data.rename.Alter=age"]}, [study])
    assert ended["server"].result()["absences"] == 0
    summaries = [ended[site].result().summary for site in SITES]
    scores = [[summary["global"], summary["personal"]] for summary in summaries]
    assert scores[0] == scores[2] != [None, None]
    assert len(sealfed.predict("out/west", "data/west.csv", site="west")) == len(table)


def federate_pretrained(overrides=None):
    """With the kits in kits2."""
    shutil.rmtree("kits")
    Path("kits2").rename("kits")
    # transformers loads one model at a time.
    settle, turn = sealfed.runtime.study.StudyDraft.settle, threading.Lock()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            sealfed.runtime.study.StudyDraft,
            "settle",
            lambda *both: turn.acquire() and [settle(*both), turn.release()][0],
        )
        return federate(overrides)


@pytest.mark.parametrize("method", ["cka-lora", "she-lora", "maskcrypt"])
def test_a_selective_method_takes_its_steps_at_a_real_server(llama, method):
    import tiny

    for site, (rows, _) in tiny.colour_sites().items():
        pd.DataFrame(rows).to_csv(f"data/{site}.csv", index=False)
    sealfed.provision(tiny.settings(llama, method, rounds=1), SITES, free_address(), "kits2")
    ended = federate_pretrained()
    assert ended["server"].result()["bytes_up_split"]["clear"] > 0
    summary = ended["north"].result().summary
    assert summary["global"]["loss"] < summary["base"]["loss"]


def test_slora_changes_stage_among_sites_that_differ_in_quantization(llama):
    import tiny

    for site, (rows, _) in tiny.colour_sites().items():
        pd.DataFrame(rows).to_csv(f"data/{site}.csv", index=False)
    settings = tiny.settings(llama, "slora")
    settings["method"]["sparse_rounds"] = 1
    sealfed.provision(settings, SITES, free_address(), "kits2")
    ended = federate_pretrained({"west": ["model.quantization=nf4"]})
    west, north = ended["west"].result(), ended["north"].result()
    assert west.weights.unquantized() and not north.weights.unquantized()
    assert same(west.tensors(), north.tensors())
    assert north.summary["global"]["loss"] < north.summary["base"]["loss"]


def test_a_deployed_site_keeps_its_own_account_of_privacy():
    ended = federate({"west": ["privacy.epsilon=4.0"]}, ["privacy.epsilon=4.0"])
    spent = ended["north"].result().summary["privacy"]
    assert spent["sites"] == {"north": pytest.approx(4, rel=0.01)}
    assert "privacy" not in ended["server"].result()
    assert "What the server could read" in Path("out/server/report.html").read_text("utf-8")


def test_check_needs_no_server_and_writes_nothing():
    before = set(Path().rglob("*"))
    arguments = ["join", "kits/north", "--check", "--data"]
    done = CliRunner().invoke(app, [*arguments, "data/north.csv"])
    assert (done.exit_code, set(Path().rglob("*"))) == (0, before)
    assert client.check("kits/north", "data/north.csv")["used"] == {
        "age": "number",
        "ward": "2 categories",
    }
    assert "disclosed" in client.check("kits/north", "data/north.csv")
    assert "Values that leave a site" in done.stdout
    wrong = CliRunner().invoke(app, [*arguments, "data/north.csv", "--set", "data.label=lable"])
    assert 'Did you mean "label"' in wrong.stderr


def greeting(facts, number):
    roster = Kit.open("kits/server", "server").roster.digest
    hello = {"run": facts["run"], "round": number, "terms": facts["server"], "roster": roster}
    return hello | {"library": seal.VERSION, "may_change": False, "is_recovering": False}


@pytest.mark.parametrize("run", ["another", "the same, from an old copy"])
def test_a_site_keeps_its_rounds_from_a_server_that_has_lost_them(run):
    federate()
    Path("out/north/summary.json").unlink()
    before = {file: file.read_bytes() for file in Path("out/north/checkpoint").iterdir()}
    facts = json.loads(Path("out/server/checkpoint/round-000003.json").read_text())["facts"]
    hello = greeting(facts, 0) | ({"run": "0"} if run == "another" else {})
    with post_room() as post, ThreadPoolExecutor(1) as threads:
        joined = threads.submit(sealfed.join, "kits/north", "data/north.csv", "out/north")
        until(post.present)
        list(post(wire.pack("hello", hello), ["north"]))
    with pytest.raises(sealfed.SealfedError, match=r"another run|would lose"):
        joined.result()
    assert before == {file: file.read_bytes() for file in Path("out/north/checkpoint").iterdir()}


# FedAvg, in which a file named like "north-2-spoil" says what a site does to that round.
FATED = """
from pathlib import Path

def fated(site):
    trained = site.train(site.shared)
    if Path(f"{site.name}-{site.round}-leave").exists():
        raise SystemExit
    if Path(f"{site.name}-{site.round}-spoil").exists():
        trained = {name: 1e30 * tensor for name, tensor in trained.items()}
    mean = yield from site.average(trained)
    site.shared = trained if Path(f"{site.name}-{site.round}-forget").exists() else mean
"""


@pytest.fixture
def fated(kits):
    Path("fated.py").write_text(FATED)
    return ["method.name=fated.py:fated", "protection.name=none", "rounds=3"]


def test_two_of_four_sites_wait_for_a_third_and_say_who_took_part(kits, fated, caplog):
    caplog.set_level("INFO", "sealfed")
    fated = [*fated, "deploy.absence=continue"]
    sites, address = [*SITES, "east"], Kit.open(kits["server"], "server").address
    sealfed.provision(QUICK, sites, address, "kits")
    shutil.copy("data/south.csv", "data/east.csv")
    for site in ("west", "east"):
        Path(f"{site}-2-leave").touch()
    with ThreadPoolExecutor(1) as threads:
        federation = threads.submit(federate, None, fated, sites)
        until(lambda: "Waiting for east, west." in caplog.text.partition("Round 2 stopped")[2])
        assert len(Path("out/north/rounds.jsonl").read_text().splitlines()) == 1
        Path("west-2-leave").unlink()
        west = sealfed.join(
            "kits/west", "data/west.csv", "out/west", overrides=fated, policy=ANY_STUDY
        )
    ended = federation.result()
    for summary in (ended["server"].result(), ended["north"].result().summary, west.summary):
        assert [summary[key] for key in ("sites", "smallest_sum", "absences")] == [4, 3, 2]
        assert "disclosed" not in json.dumps(summary)
    counts = [(line["smallest_sum"], line["absences"]) for line in ended["north"].result().rounds]
    assert counts == [(4, 0), (3, 1), (3, 1)]


def test_a_resumed_server_goes_back_to_before_a_spoilt_round(fated):
    Path("west-2-spoil").touch()
    with pytest.raises(FederationError, match="Round 3 stopped"):
        federate(server=fated)["server"].result()
    Path("west-2-spoil").unlink()
    ended = federate(server=fated, resume=True)
    right = sealfed.run(Config.changed({"data": {"path": "data"}}, fated))
    assert [line["round"] for line in ended["north"].result().rounds] == [1, 2, 3]
    loss = ended["west"].result().summary["global"]["loss"]
    assert loss == pytest.approx(right.summary["global"]["loss"], 0.2)


def test_sites_without_a_majority_keep_the_last_global_model_and_their_rows(fated):
    for site in SITES:
        Path(f"{site}-2-forget").touch()
    for party in federate(server=fated).values():
        with pytest.raises(FederationError, match="no global model"):
            party.result()
    assert len({Path(f"out/{s}/global/model.safetensors").read_bytes() for s in SITES}) == 1

    pd.read_csv("data/west.csv").sort_values("age").to_csv("data/west.csv", index=False)
    facts = json.loads(Path("out/server/checkpoint/round-000001.json").read_text())["facts"]
    hello = greeting(facts, 1) | {"library": ""}
    with post_room() as post, ThreadPoolExecutor(1) as threads:
        joined = threads.submit(
            sealfed.join,
            "kits/west",
            "data/west.csv",
            "out/west",
            overrides=fated,
            policy=ANY_STUDY,
        )
        until(post.present)
        [(_, reply)] = post(wire.pack("hello", hello), ["west"])
    assert wire.unpack(reply).kind == "out"
    with pytest.raises(sealfed.DataError, match='rows of site "west"'):
        joined.result()


def test_neither_a_server_nor_a_site_takes_a_folder_that_is_in_use():
    with claimed(Path("out")):
        with pytest.raises(ConfigError, match="Another run is using"):
            sealfed.serve("kits/server", "out", overwrite=True)
        with pytest.raises(ConfigError, match="Another run is using"):
            sealfed.join("kits/north", "data/north.csv", "out")


def test_privacy_spent_in_an_opening_that_crashed_stays_spent():
    Path("out/north").mkdir(parents=True)
    spent = '\n["north", 0.5, 1.0, 1, 1e-06]'
    Path("out/north/privacy.jsonl").write_text(spent)
    ended = federate(server=["privacy.noise=5.0", "protection.name=none"])
    assert Path("out/north/privacy.jsonl").read_text().startswith(spent)
    north, south = (ended[site].result().summary["privacy"]["epsilon"] for site in SITES[:2])
    assert north > 2 * south
    assert Config.load("out/north/config.toml").data.split_by == "content"
