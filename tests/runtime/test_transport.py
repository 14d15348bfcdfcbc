"""The mailbox, and a site's connection to it, on loopback with TLS."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from test_deployment import SITES, free_address, until

import sealfed
from sealfed import Config, ConfigError, FederationError
from sealfed.runtime.deploy import connection, fleet
from sealfed.runtime.deploy.connection import Connection
from sealfed.runtime.deploy.kits import Kit
from sealfed.runtime.deploy.mailbox import CHUNK, Mailbox, RequestExpired


@pytest.fixture(autouse=True)
def kits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("no_proxy", "NO_PROXY", "https_proxy", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)
    return sealfed.provision({}, SITES, free_address(), "kits")


@contextmanager
def server(**deploy):
    mailbox = Mailbox(SITES, Config(deploy=deploy).deploy)
    with fleet.serving(Kit.open("kits/server", "server"), mailbox):
        yield mailbox


def node(site):
    return Connection(Kit.open(f"kits/{site}", "site"))


def test_large_replies_arrive_whole_within_the_memory_budget_and_only_from_their_own_site():
    message, nodes = np.random.default_rng(0).bytes(2 * CHUNK + 5), {s: node(s) for s in SITES}

    def answer(site):
        with nodes[site].connected(15):
            token, data = nodes[site].receive()
            nodes[site].reply("0" * 32, b"a guess at another site's token")
            nodes[site].reply(token, site.encode() + data)

    with server(upload_memory=10) as mailbox, ThreadPoolExecutor(3) as threads:
        answers = [threads.submit(answer, site) for site in SITES]
        until(lambda: len(mailbox.present()) == 3)
        found = {}
        for site, reply in mailbox(message, SITES):
            found[site] = bytes(reply)
            assert sum(each.reply is not None for each in mailbox._pending.values()) <= 2
    assert [each.result() for each in answers] == [None] * 3
    assert found == {site: site.encode() + message for site in SITES}


@pytest.mark.parametrize(("megabytes", "at_once"), [(512, 8), (1, 2)])
def test_the_wait_for_room_is_not_a_sites_time(megabytes, at_once):
    """Each upload takes a third of the deadline, so four turns would overrun it."""
    names, size, uploading, seen = list("abcdefgh"), 10**6, set(), []
    mailbox = Mailbox(names, Config(deploy={"deadline": 1.5, "upload_memory": megabytes}).deploy)

    def upload(name):
        token, _ = mailbox.poll(name)
        while not mailbox.write(token, size, 0, b""):
            pass
        uploading.add(name)
        time.sleep(0.5)
        seen.append(len(uploading))
        uploading.remove(name)
        mailbox.write(token, size, 0, bytes(size))

    with ThreadPoolExecutor(8) as threads:
        for name in names:
            mailbox.heartbeat(name, "session", starting=True)
            threads.submit(upload, name)
        assert sorted(name for name, _ in mailbox(b"go", names)) == names
    assert max(seen) == at_once


def test_each_message_is_delivered_once_though_the_next_poll_overtakes_the_reply(monkeypatch):
    write, seen = Mailbox.write, []
    monkeypatch.setattr(Mailbox, "write", lambda *given: time.sleep(0.05) or write(*given))

    def echo(site):
        with site.connected(15):
            for last in (False, False, True):
                token, data = site.receive()
                seen.append(data)
                site.reply(token, bytes(data), retry=not last)

    with server() as mailbox, ThreadPoolExecutor(1) as threads:
        echoed = threads.submit(echo, node("north"))
        until(mailbox.present)
        replies = [reply for each in (b"a", b"b", b"c") for _, reply in mailbox(each, ["north"])]
        echoed.result()
    assert replies == seen == [b"a", b"b", b"c"]


def test_of_two_processes_with_one_kit_the_older_stops():
    first, second = node("north"), node("north")
    with (
        server(),
        first.connected(15),
        second.connected(15),
        pytest.raises(FederationError, match="Another process"),
    ):
        first.receive()


def try_for_a_while(monkeypatch):
    """Until it has failed more often than a refusal takes."""
    tries = iter(range(8))

    def pause(seconds):
        if next(tries, None) is None:
            raise RequestExpired

    monkeypatch.setattr(connection, "time", type("Clock", (), {"sleep": pause}))
    with pytest.raises(RequestExpired), node("north").connected(15):
        pass


@pytest.mark.parametrize(
    ("answer", "cause"),
    [(b"HTTP/1.1 403 Forbidden\r\n\r\n", "answers 403 Forbidden"), (b"", "disconnected")],
)
def test_a_proxy_that_refuses_is_named_without_its_password(monkeypatch, caplog, answer, cause):
    def refuse():
        with suppress(OSError):
            while True:
                with proxy.accept()[0] as caller:
                    caller.recv(4096)
                    caller.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        threading.Thread(target=refuse, daemon=True).start()
        place = f"127.0.0.1:{proxy.getsockname()[1]}"
        monkeypatch.setenv("HTTPS_PROXY", f"http://ann:secret@{place}")
        try_for_a_while(monkeypatch)
    [line] = [each for each in caplog.messages if "Waiting" in each]
    assert f"through the proxy {place}" in line and cause in line and "secret" not in line
    monkeypatch.setenv("HTTPS_PROXY", f"ftp://{place}")
    with pytest.raises(ConfigError, match="a proxy that cannot be used"):
        node("north")


def test_a_name_that_does_not_resolve_is_logged(monkeypatch, caplog):
    def unknown(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    try_for_a_while(monkeypatch)
    assert "the name does not resolve" in caplog.text


@pytest.mark.parametrize(
    ("host", "resolved", "listens"),
    [
        ("fed.example.org", "127.0.1.1", "0.0.0.0"),
        ("fed.example.org", "192.0.2.7", "fed.example.org"),
        ("localhost", "127.0.0.1", "localhost"),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1"),
    ],
)
def test_the_server_chooses_an_address_that_sites_can_reach(monkeypatch, host, resolved, listens):
    monkeypatch.setattr(socket, "gethostbyname", {host: resolved}.get)
    assert fleet._reachable(f"{host}:9443") == (listens, 9443)


def test_a_port_that_is_taken():
    with server(), pytest.raises(ConfigError, match="Stop the program that has this"), server():
        pass
