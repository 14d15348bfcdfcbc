"""Serves Flower's Fleet API on top of the mailbox, with no other part of a SuperLink.

A stock SuperLink lets anyone start a run, and sends code to its nodes. Here those routes do not
exist.
"""

import logging
import socket
import ssl
import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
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
from sealfed.runtime.deploy.kits import Kit
from sealfed.runtime.deploy.mailbox import (
    CHUNK,
    ROSTER_HEADER,
    SESSION_HEADER,
    Mailbox,
    RequestExpired,
)

# isort: split
from flwr.app import Message, Metadata, RecordDict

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
def serving(kit: Kit, mailbox: Mailbox, address: str) -> Iterator[None]:
    """A caller needs a key on the roster before it can send a byte of HTTP."""
    host, port = kits.host_and_port(address)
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
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {address}: {error.strerror}. If this machine has another "
            f"address, name that, as in --listen 0.0.0.0:{port}."
        ) from None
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

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.linkstate_factory = SimpleNamespace(state=lambda: link)
    app.include_router(flower.fleet_router, dependencies=[Depends(authenticate)])
    app.add_middleware(flower.ProtobufTranslationMiddleware)
    app.middleware("http")(flower.http_error_translator)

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

    A message's id is its token and length. An object is a chunk, named by where it starts.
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
        metadata = Metadata(0, "{}/{}".format(*found), 1, node_id, "", "", 0.0, 1.0, "query")
        return [flower.make_message(metadata, RecordDict())]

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
