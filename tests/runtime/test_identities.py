"""Identities, the kits made from their cards, and whom a server lets in."""

import json
import shutil
import ssl
import stat
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from test_deployment import SITES, free_address
from typer.testing import CliRunner

import sealfed
from sealfed import Config, ConfigError, FederationError
from sealfed.cli import app
from sealfed.protocol.identity import seal_to
from sealfed.runtime.deploy import fleet, flwr_internals, identities
from sealfed.runtime.deploy.connection import Connection
from sealfed.runtime.deploy.kits import Kit
from sealfed.runtime.deploy.mailbox import Mailbox

RELEASED_KIT = Path(__file__).parents[1] / "fixtures/v1/kit"


@pytest.fixture(autouse=True)
def address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (*SITES, "server"):
        sealfed.identity(name, f"ids/{name}")
    provision(address := free_address())
    return address


def provision(address, sites=SITES, out="kits", settings=None):
    cards = [f"ids/{name}/{name}.card" for name in (*sites, "server")]
    return sealfed.provision(settings or {}, cards=cards, address=address, out=out)


def opened(name, folder="kits"):
    return Kit.open(f"{folder}/{name}", "server" if name == "server" else "site", f"ids/{name}")


@contextmanager
def server(folder="kits"):
    kit = opened("server", folder)
    mailbox = Mailbox(kit.sites, Config().deploy)
    with fleet.serving(kit, mailbox, kit.address):
        yield mailbox


def connect(kit):
    with Connection(kit).connected(15):
        pass


def test_a_kit_holds_no_secret_and_its_roster_has_each_sites_own_keys():
    assert {file.name for file in Path("kits").glob("*/*")} == {"kit.json", "config.toml"}
    assert not any(b"PRIVATE" in file.read_bytes() for file in Path("kits").glob("*/*"))
    assert stat.S_IMODE(Path("ids/north/north.key").stat().st_mode) == 0o600
    north, roster = opened("north"), opened("server").roster
    assert (north.name, north.sites, north.roster) == ("north", SITES, roster)
    roster.verify("north", b"text", north.identity.sign(b"text"))
    sealed = seal_to(roster.sites["north"].encryption_key, b"secret", b"")
    assert north.identity.decryption_key.open(sealed, b"") == b"secret"


def test_a_kit_opens_only_for_its_own_party(address):
    with pytest.raises(ConfigError, match="a site's kit"):
        Kit.open("kits/north", "server", "ids/north")
    with pytest.raises(ConfigError, match="the server's kit"):
        Kit.open("kits/server", "site", "ids/server")
    with pytest.raises(ConfigError, match="With --identity"):
        Kit.open("kits/north", "site")
    sealfed.provision({}, SITES, address, "forged")
    with pytest.raises(ConfigError, match="could pose as you"):
        opened("north", "forged")
    with pytest.raises(ConfigError, match="may be a key in use"):
        sealfed.identity("north", "ids/north")


def test_the_fingerprint_follows_the_roster_the_settings_and_the_code(address):
    Path("own.py").write_text("def make(): pass")
    Path("study.toml").write_text('model.name = "own.py:make"')
    cards = ",".join(map(str, Path("ids").glob("*/*.card")))
    arguments = ["provision", "study.toml", "--cards", cards, "--address", address, "--out", "own"]
    printed = CliRunner().invoke(app, arguments).stdout
    [agreed] = {opened(name, "own").fingerprint() for name in (*SITES, "server")}
    assert f"Fingerprint: {agreed}" in printed
    Path("own/north/model.py").write_text("def make(): steal()")
    with Path("own/south/config.toml").open("a") as file:
        file.write("[train]\nlr = 1.0")
    provision(address, SITES[:2], "fewer", "study.toml")
    changed = [opened("north", "own"), opened("south", "own"), opened("north", "fewer")]
    assert len({agreed, *(kit.fingerprint() for kit in changed)}) == 4


def test_a_key_with_a_passphrase(address):
    shutil.rmtree("ids/west")
    made = CliRunner().invoke(
        app, ["identity", "west", "--out", "ids/west", "--passphrase"], input="öl\nöl\n"
    )
    assert made.exit_code == 0
    assert Path("ids/west/west.key").read_text().count("BEGIN ENCRYPTED PRIVATE KEY") == 4
    provision(address)
    with pytest.raises(ConfigError, match="--passphrase-file"):
        opened("west")
    with pytest.raises(ConfigError, match="passphrase is wrong"):
        Kit.open("kits/west", "site", "ids/west", "oil")
    with server() as mailbox:
        connect(Kit.open("kits/west", "site", "ids/west", "öl"))
        assert list(mailbox.present()) == ["west"]


@pytest.mark.parametrize(
    ("sites", "address", "settings", "message"),
    [
        (["a"], "h:1", {}, "min_sites is 2"),
        (["a", "a"], "h:1", {}, "different names"),
        (["a", "b\x1b"], "h:1", {}, "unprintable"),
        (["a", "Server"], "h:1", {}, 'named "server"'),
        (["a", "b"], "host", {}, "not HOST:PORT"),
        (["a", "b"], "h:1", {"protection": {"as_published": True}}, "for simulation"),
    ],
)
def test_what_cannot_be_provisioned(sites, address, settings, message):
    with pytest.raises(ConfigError, match=message):
        sealfed.provision(settings, sites, address, "other")
    assert not Path("other").exists()


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("ids/west/west.card", "The server needs one card"),
        ("ids/server/server.key", "a private key, not a card"),
        ("kits/server/kit.json", "not a card"),
        ("renamed.card", "share a key"),
    ],
)
def test_cards_that_are_refused(last, message):
    card = json.loads(Path("ids/north/north.card").read_text())
    Path("renamed.card").write_text(json.dumps(card | {"name": "server"}))
    cards = ["ids/north/north.card", "ids/south/south.card", last]
    with pytest.raises(ConfigError, match=message):
        sealfed.provision({}, cards=cards, address="h:1", out="other")
    assert not Path("other").exists()


def test_a_trials_parties_keep_their_identities_when_the_sites_change(address):
    sealfed.provision({}, SITES, address, "trial")
    before = Kit.open("trial/north", "site").keys.card
    sealfed.provision({}, ["north", "../east"], address, "trial")
    east = Kit.open("trial/..%2Feast", "site")
    assert (east.sites, east.cards["north"]) == (["../east", "north"], before)
    with pytest.raises(ConfigError, match="kits made from cards hold none"):
        provision(address, out="trial")


def test_kits_with_a_shared_key_are_upgraded_and_lose_it():
    for name in ("server", "a", "b", "gone"):
        shutil.copytree(RELEASED_KIT, f"old/{name}")
        for file in ("tls.pem", "secret.sfed", "classic.sfed", "identity.pem"):
            Path("old", name, file).write_text("the shared key")
    with pytest.raises(ConfigError, match="repeat sealfed provision with the same --out"):
        Kit.open("old/server", "server")
    sealfed.provision({"rounds": 7}, ["a", "b"], "localhost:9443", "old")
    assert not any(b"the shared key" in file.read_bytes() for file in Path("old").glob("*/*"))
    kit = Kit.open("old/server", "server")
    assert (kit.sites, kit.config(None).rounds) == (["a", "b"], 7)


def test_a_removed_site_an_old_roster_and_another_server_are_turned_away(address):
    provision(address, SITES[:2], "new")
    sealfed.provision({}, SITES, address, "other")
    with server("new") as mailbox:
        with pytest.raises(FederationError, match="may have been removed"):
            connect(opened("west"))
        with pytest.raises(FederationError, match="needs its new kit"):
            connect(opened("north"))
        with pytest.raises(FederationError, match="not that of this kit's federation"):
            connect(Kit.open("other/north", "site"))
        assert not mailbox.present()


def test_a_caller_needs_a_sites_key_and_speaks_only_for_that_site(address):
    anonymous = ssl.create_default_context(cadata=opened("server").keys.card.certificate)
    anonymous.check_hostname = False
    url, north = f"https://{address}/v1", Connection(opened("north"))._client._client
    as_south = flwr_internals.Node(node_id=fleet.node_id(b"south"))
    claims = {
        "activate-node": flwr_internals.ActivateNodeRequest(public_key=b"south"),
        "pull-messages": flwr_internals.PullMessagesRequest(node=as_south),
        "push-object": flwr_internals.PushObjectRequest(node=as_south),
    }
    with server() as mailbox, north:
        with pytest.raises(httpx.TransportError):
            httpx.post(f"{url}/fleet/pull-messages", verify=anonymous)
        north.headers["content-type"] = "application/protobuf"
        for route, claim in claims.items():
            answer = north.post(f"{url}/fleet/{route}", content=claim.SerializeToString())
            assert answer.status_code == 401
        for route in ("fleet/register-node", "fleet/get-fab", "control/start-run"):
            assert north.post(f"{url}/{route}").status_code == 404
        assert north.post(f"{url}/fleet/push-object", content=iter([b"endless"])).status_code == 413
        assert not mailbox.present()


def test_damage_to_a_card_or_key_is_never_a_traceback():
    for file, read in {
        Path("ids/west/west.card"): identities.Card.read,
        Path("ids/west/west.key"): lambda file: opened("west").tls(),
        Path("kits/west/kit.json"): lambda file: opened("west"),
    }.items():
        whole = file.read_bytes()
        for end in range(0, len(whole) - 2, len(whole) // 20):
            file.write_bytes(whole[:end])
            with pytest.raises(ConfigError):
                read(file)
        file.write_bytes(whole)
