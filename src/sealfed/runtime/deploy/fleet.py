"""Serves Flower's Fleet API on top of the mailbox, with no other part of a SuperLink.

A stock SuperLink lets anyone start a run, and sends code to its nodes. Here those routes do not
exist.
"""

import errno
import ipaddress
import logging
import socket
import ssl
import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import anyio.to_thread
import uvicorn
import xxhash
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from sealfed.base.errors import ConfigError
from sealfed.runtime.deploy import fingerprints, kits
from sealfed.runtime.deploy import flwr_internals as flower
from sealfed.runtime.deploy import flwr_server_internals as superlink
from sealfed.runtime.deploy.kits import Kit
from sealfed.runtime.deploy.mailbox import (
    CHUNK,
    FIRST_CHUNK,
    ROSTER_HEADER,
    SESSION_HEADER,
    Mailbox,
    RequestExpired,
)

# isort: split
from flwr.app import ConfigRecord, Message, Metadata, RecordDict

log = logging.getLogger(__name__)

_ROUTES = {
    f"/v1/fleet/{name}"
    for name in (
        "activate-node",
        "send-node-heartbeat",
        "pull-messages",
        "pull-object",
        "push-object",
    )
}
_LARGEST_REQUEST = CHUNK + 4096


@contextmanager
def serving(kit: Kit, mailbox: Mailbox, listen: str | None = None) -> Iterator[None]:
    """A caller needs a key on the roster before it can send a byte of HTTP."""
    tls = kit.tls()
    config = uvicorn.Config(
        _app(mailbox, kit),
        http=_Protocol,
        ssl_context_factory=lambda *defaults: tls,
        limit_concurrency=64 + 8 * len(kit.sites),
        timeout_keep_alive=600,
        timeout_graceful_shutdown=2,
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        ws="none",
    )
    listener = _listener(*(kits.host_and_port(listen) if listen else _reachable(kit.address)))
    logging.getLogger("flwr").setLevel(logging.ERROR)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        mailbox.close()
        server.should_exit = True
        thread.join()
        listener.close()


def _reachable(address: str) -> tuple[str, int]:
    """Debian and others resolve a machine's own name to loopback, where no site could connect."""
    host, port = kits.host_and_port(address)
    with suppress(OSError):
        found = socket.gethostbyname(host)
        is_meant = found == host or host.lower().rpartition(".")[2] == "localhost"
        if ipaddress.ip_address(found).is_loopback and not is_meant:
            log.info("%s is %s here, so the server listens on every interface.", host, found)
            return "0.0.0.0", port
    return host, port


def _listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        remedy = f"If this machine has another address, name that, as in --listen 0.0.0.0:{port}."
        if error.errno == errno.EADDRINUSE:
            remedy = "Stop the program that has this port, or provision with another."
        raise ConfigError(f"Cannot listen on {host}:{port}: {error.strerror}. {remedy}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    bound = listener.getsockname()[0]
    note = (
        " Only sites on this machine can connect."
        if ipaddress.ip_address(bound).is_loopback
        else ""
    )
    log.info("Listening on %s, port %d.%s", bound, port, note)
    return listener


class _Protocol(H11Protocol):
    """Tells each request the certificate with which its connection was made."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        certificate = transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
        self.app_state = {"certificate": certificate}


def _app(mailbox: Mailbox, kit: Kit) -> ASGIApp:
    link, roster = _LinkState(mailbox, kit.sites), fingerprints.of_cards(kit.cards.values())
    callers = {ssl.PEM_cert_to_DER_cert(kit.cards[name].certificate): name for name in kit.sites}

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        # Each site's long poll holds a thread, and its heartbeat needs another.
        anyio.to_thread.current_default_thread_limiter().total_tokens = 40 + 3 * len(callers)
        yield

    async def authenticate(request: Request) -> None:
        """A request speaks only for the site whose key made the connection. It is a heartbeat."""
        name, body = callers[request.state.certificate], request.state.protobuf_request
        is_new = isinstance(body, flower.ActivateNodeRequest)
        claimed = node_id(body.public_key) if is_new else body.node.node_id
        if claimed != node_id(name.encode()) or SESSION_HEADER not in request.headers:
            raise HTTPException(401)
        if request.headers.get(ROSTER_HEADER) != roster:
            raise HTTPException(412)
        if not mailbox.heartbeat(name, request.headers[SESSION_HEADER], is_new):
            raise HTTPException(409)
        for token in getattr(body, "message_ids", ()):
            mailbox.mark_read(token)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.linkstate_factory = SimpleNamespace(state=lambda: link)
    app.include_router(superlink.fleet_router, dependencies=[Depends(authenticate)])
    app.add_middleware(superlink.ProtobufTranslationMiddleware)
    app.middleware("http")(superlink.http_error_translator)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        """Flower reads a whole body into memory, however large."""
        if scope["type"] == "http":
            length = dict(scope["headers"]).get(b"content-length", b"")
            if scope["method"] != "POST" or scope["path"] not in _ROUTES:
                return await Response(status_code=404)(scope, receive, send)
            if not length.isdigit() or int(length) > _LARGEST_REQUEST:
                return await Response(None, 413, {"connection": "close"})(scope, receive, send)
        return await app(scope, receive, send)

    return guarded


class _LinkState:
    """The parts of Flower's LinkState and ObjectStore that the five routes call.

    A message's id is its token and length, and it carries its first chunk, which saves a round
    trip. An object is a later chunk, named by where it starts.
    """

    def __init__(self, mailbox: Mailbox, sites: Sequence[str]) -> None:
        self._mailbox, self.object_store = mailbox, self
        self._sites = {node_id(name.encode()): name for name in sites}

    def get_node_id_by_public_key(self, name: bytes) -> int:
        """TLS has proved the key, so a site gives its name in that field."""
        return node_id(name)

    def get_message_ins(self, node_id: int, limit: int) -> list[Message]:
        if (found := self._mailbox.poll(self._sites[node_id])) is None:
            return []
        token, data = found
        metadata = Metadata(0, f"{token}/{len(data)}", 1, node_id, "", "", 0.0, 1.0, "query")
        first = ConfigRecord({FIRST_CHUNK: bytes(data[:CHUNK])})
        return [superlink.make_message(metadata, RecordDict({FIRST_CHUNK: first}))]

    def get_object_tree(self, object_id: str) -> Any:
        return flower.ObjectTree(object_id=object_id)

    def get_object(self, run_id: int, object_id: str) -> bytes:
        with _expired_as_410():
            token, start = object_id.split("/")
            return self._mailbox.read(token, int(start))

    def store_object(self, run_id: int, session_id: str, object_id: str, content: bytes) -> bool:
        with _expired_as_410():
            token, size, start = object_id.split("/")
            return self._mailbox.write(token, int(size), int(start), content)

    def get_run_status(self, run_ids: set[int]) -> dict[int, Any]:
        return dict.fromkeys(run_ids, SimpleNamespace(status=flower.Status.RUNNING))

    def _no_op(self, *arguments: Any, **options: Any) -> bool:
        return True

    activate_node = acknowledge_node_heartbeat = store_traffic = _no_op


def node_id(name: bytes) -> int:
    """From the name, so that a restart of the server changes no site's id."""
    return xxhash.xxh3_64_intdigest(name)


@contextmanager
def _expired_as_410() -> Iterator[None]:
    try:
        yield
    except (RequestExpired, ValueError):
        raise HTTPException(410) from None
