"""A site's connection to the server: Flower's fleet client, in a loop that never fetches code."""

import logging
import secrets
import socket
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, cast

import httpx

from sealfed.base.errors import ConfigError, FederationError
from sealfed.runtime.deploy import fingerprints
from sealfed.runtime.deploy import flwr_internals as flower
from sealfed.runtime.deploy.event_log import EventLog
from sealfed.runtime.deploy.identities import SERVER
from sealfed.runtime.deploy.kits import Kit
from sealfed.runtime.deploy.mailbox import (
    CHUNK,
    FIRST_CHUNK,
    LARGEST_REPLY,
    ROSTER_HEADER,
    SESSION_HEADER,
    SMALL_REPLY,
    RequestExpired,
)

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
# Under TLS 1.3, a server that refuses a client's key just hangs up after the handshake.
_HANG_UPS = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
_HANG_UPS_IN_A_REFUSAL = 5


class Connection:
    def __init__(self, kit: Kit, events: EventLog | None = None) -> None:
        self._address, self._name, self._tls = kit.address, kit.name, kit.tls()
        self._events = events or EventLog()
        roster = fingerprints.of_cards(kit.cards.values())
        try:
            self._client = flower.FleetHttpClient(f"https://{self._address}", verify=self._tls)
            # Flower's own would follow a redirect elsewhere, and drop a connection idle for 5 s.
            self._client._client = httpx.Client(
                verify=self._tls,
                timeout=60,
                limits=httpx.Limits(keepalive_expiry=60),
                headers={SESSION_HEADER: secrets.token_hex(16), ROSTER_HEADER: roster},
            )
        except (ImportError, ValueError, httpx.InvalidURL):
            raise ConfigError(
                "HTTPS_PROXY, HTTP_PROXY or ALL_PROXY names a proxy that cannot be used. Give an "
                "HTTP proxy, as in HTTPS_PROXY=http://proxy.example.org:3128, or unset it."
            ) from None
        self._node, self._hang_ups = flower.Node(), 0
        self._early_poll: Future[Any] | None = None

    @contextmanager
    def connected(self, silence: float) -> Iterator[None]:
        """Wait for the server, then send heartbeats in the background, also during training."""
        interval, stop = flower.HEARTBEAT_MIN_INTERVAL, threading.Event()

        def send_heartbeats() -> None:
            request = flower.SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=interval)
            while not stop.wait(min(2, silence / 5)):
                with suppress(httpx.HTTPError):
                    self._client.SendNodeHeartbeat(request)
                    self._hang_ups = 0

        with self._client:
            hello = flower.ActivateNodeRequest(
                public_key=self._name.encode(), heartbeat_interval=interval
            )
            self._node = flower.Node(node_id=self._call(self._client.ActivateNode, hello).node_id)
            heartbeats = threading.Thread(target=send_heartbeats, daemon=True)
            heartbeats.start()
            try:
                yield
            finally:
                stop.set()
                heartbeats.join(1)

    def receive(self) -> tuple[str, bytes]:
        """The next message, and the token with which to answer it."""
        while True:
            early, self._early_poll = self._early_poll, None
            request = flower.PullMessagesRequest(node=self._node)
            pulled = (early and early.result()) or self._call(self._client.PullMessages, request)
            for message in map(flower.message_from_proto, pulled.messages_list):
                token, _, size = message.metadata.message_id.partition("/")
                first = cast(bytes, message.content[FIRST_CHUNK][FIRST_CHUNK])
                with suppress(RequestExpired):
                    data = self._download(token, first, min(int(size), LARGEST_REPLY))
                    self._events.received(data, SERVER)
                    return token, data

    def reply(self, token: str, data: bytes, *, retry: bool = True) -> None:
        """A large reply first asks for room with an empty chunk, so that waiting costs no bytes."""
        self._events.sent(data, [SERVER])
        spans = [(start, start + CHUNK) for start in range(0, len(data), CHUNK)]
        if len(data) > SMALL_REPLY:
            spans.insert(0, (0, 0))
        with suppress(RequestExpired):
            for start, end in spans:
                name = f"{token}/{len(data)}/{start}"
                request = flower.PushObjectRequest(
                    node=self._node, object_id=name, object_content=data[start:end]
                )
                if retry and end >= len(data):
                    self._early_poll = self._poll_for_next(token)
                while not self._call(self._client.PushObject, request, retry).stored:
                    pass

    def _poll_for_next(self, token: str) -> Future[Any]:
        """Asking for the next message while the reply is on its way saves a round trip."""
        pulled: Future[Any] = Future()

        def poll() -> None:
            response = None
            with suppress(Exception):  # An ordinary poll follows, and meets the same error.
                request = flower.PullMessagesRequest(node=self._node, message_ids=[token])
                response = self._client.PullMessages(request)
            pulled.set_result(response)

        threading.Thread(target=poll, daemon=True).start()
        return pulled

    def _download(self, token: str, first: bytes, size: int) -> bytes:
        message = bytearray(first)
        for start in range(CHUNK, size, CHUNK):
            request = flower.PullObjectRequest(node=self._node, object_id=f"{token}/{start}")
            message += self._call(self._client.PullObject, request).object_content
        return message  # type: ignore[return-value]

    def _call(self, method: Callable[[Any], Any], request: Any, retry: bool = True) -> Any:
        """With `retry`, repeat the call until the server can be reached."""
        logged = None
        while True:
            handshakes = self._handshakes()
            try:
                response = method(request)
            except httpx.HTTPError as error:
                hung_up = isinstance(error, _HANG_UPS) and self._handshakes() > handshakes
                self._hang_ups = self._hang_ups + 1 if hung_up else 0
                self._raise_if_permanent(error)
                if not retry:
                    raise RequestExpired from None
                if (cause := _cause(error)) != logged:
                    route = f"{self._address}{_proxy_for(self._address)}"
                    log.warning("Waiting for the server at %s: %s", route, logged := cause)
                    self._events.waiting([SERVER])
                time.sleep(_RETRY_SECONDS)
            else:
                self._hang_ups = 0
                if logged:
                    log.info("The server answers.")
                    self._events.waiting([])
                return response

    def _handshakes(self) -> int:
        """Those completed with the real server. A proxy that hangs up adds none."""
        return self._tls.session_stats()["connect_good"]

    def _raise_if_permanent(self, error: httpx.HTTPError) -> None:
        status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
        if status == 410:
            raise RequestExpired
        if status == 401 or self._hang_ups >= _HANG_UPS_IN_A_REFUSAL:
            raise FederationError(
                f"The server at {self._address} does not accept this site's identity. The site may "
                "have been removed, or the server may still have a kit from before it was added. "
                "Compare fingerprints with the server's operator."
            )
        if status == 412:
            raise FederationError(
                f"The server at {self._address} has another roster than this site's kit. When a "
                "site is added or removed, every party needs its new kit from the organiser."
            )
        if status == 409:
            raise FederationError(
                "Another process has joined with this site's kit, so this one stops."
            )
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise FederationError(
                f"The server at {self._address} is not that of this kit's federation: it does not "
                "hold the key on the roster. Check the kit, and that no proxy or firewall between "
                "the two inspects TLS."
            )


def _cause(error: httpx.HTTPError) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        return f"it answers with status {error.response.status_code}."
    if isinstance(error, httpx.TimeoutException):
        return "there is no answer in time. A firewall may be dropping the connection."
    if isinstance(error, httpx.ProxyError):
        return f"the proxy answers {error}."
    reason: BaseException | None = error
    while reason and not isinstance(reason, socket.gaierror):
        reason = reason.__cause__ or reason.__context__
    if reason:
        return f"the name does not resolve ({error})."
    return f"{str(error).rstrip('.') or 'the connection was closed'}."


def _proxy_for(address: str) -> str:
    """Words that name the proxy in use, without its password, or none."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get("https") or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(address):
        return ""
    return f", through the proxy {proxy.rpartition('@')[2]} (HTTPS_PROXY)"
