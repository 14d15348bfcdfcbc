"""A site's connection to the server: Flower's fleet client, in a loop that never fetches code."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from sealfed.base.errors import FederationError
from sealfed.runtime.deploy import fingerprints
from sealfed.runtime.deploy import flwr_internals as flower
from sealfed.runtime.deploy.kits import Kit
from sealfed.runtime.deploy.mailbox import (
    CHUNK,
    LARGEST_REPLY,
    ROSTER_HEADER,
    SESSION_HEADER,
    RequestExpired,
)

log = logging.getLogger(__name__)

_SMALL_REPLY = 2**18
# Under TLS 1.3, a server that refuses a client's key just hangs up after the handshake.
_HANG_UPS = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
_HANG_UPS_IN_A_REFUSAL = 5


class Connection:
    def __init__(self, kit: Kit) -> None:
        self._address, self._name = kit.address, kit.name
        self._client = flower.FleetHttpClient(
            f"https://{self._address}", verify=kit.tls(), timeout=60
        )
        self._client._client.headers.update(
            {
                SESSION_HEADER: secrets.token_hex(16),
                ROSTER_HEADER: fingerprints.of_cards(kit.cards.values()),
            }
        )
        # A server must not be able to send this site's requests elsewhere.
        self._client._client.follow_redirects = False
        self._node, self._server_is_down = flower.Node(), False

    @contextmanager
    def connected(self, silence: float) -> Iterator[None]:
        """Wait for the server, then send heartbeats in the background, also during training."""
        interval, stop = flower.HEARTBEAT_MIN_INTERVAL, threading.Event()

        def send_heartbeats() -> None:
            request = flower.SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=interval)
            while not stop.wait(min(2, silence / 5)):
                with suppress(httpx.HTTPError):
                    self._client.SendNodeHeartbeat(request)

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
            pulled = self._call(
                self._client.PullMessages, flower.PullMessagesRequest(node=self._node)
            )
            for tree in pulled.message_object_trees:
                token, _, size = tree.object_id.partition("/")
                with suppress(RequestExpired):
                    return token, self._download(token, min(int(size), LARGEST_REPLY))

    def reply(self, token: str, data: bytes, *, retry: bool = True) -> None:
        """A large reply first asks for room with an empty chunk, so that waiting costs no bytes."""
        spans = [(start, start + CHUNK) for start in range(0, len(data), CHUNK)]
        if len(data) > _SMALL_REPLY:
            spans.insert(0, (0, 0))
        with suppress(RequestExpired):
            for start, end in spans:
                name = f"{token}/{len(data)}/{start}"
                request = flower.PushObjectRequest(
                    node=self._node, object_id=name, object_content=data[start:end]
                )
                while not self._call(self._client.PushObject, request, retry).stored:
                    pass

    def _download(self, token: str, size: int) -> bytes:
        message = bytearray()
        for start in range(0, size, CHUNK):
            request = flower.PullObjectRequest(node=self._node, object_id=f"{token}/{start}")
            message += self._call(self._client.PullObject, request).object_content
        return message  # type: ignore[return-value]

    def _call(self, method: Callable[[Any], Any], request: Any, retry: bool = True) -> Any:
        """With `retry`, repeat the call until the server can be reached."""
        hang_ups = 0
        while True:
            try:
                response = method(request)
            except httpx.HTTPError as error:
                hang_ups = hang_ups + 1 if isinstance(error, _HANG_UPS) else 0
                self._raise_if_permanent(error, hang_ups)
                if not retry:
                    raise RequestExpired from None
                if not self._server_is_down:
                    log.info("Waiting for the server at %s.", self._address)
                self._server_is_down = True
                time.sleep(0.5)
            else:
                self._server_is_down = False
                return response

    def _raise_if_permanent(self, error: httpx.HTTPError, hang_ups: int) -> None:
        status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
        if status == 410:
            raise RequestExpired
        if status == 401 or hang_ups == _HANG_UPS_IN_A_REFUSAL:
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
