"""A site's connection to the server: Flower's fleet client, in a loop that never fetches code."""

import base64
import logging
import secrets
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import httpx
from cryptography.hazmat.primitives import serialization

from sealfed.base.errors import ConfigError, FederationError
from sealfed.runtime.deploy import certificates, kits
from sealfed.runtime.deploy import flwr_internals as flower
from sealfed.runtime.deploy.kits import Kit
from sealfed.runtime.deploy.mailbox import CHUNK, LARGEST_REPLY, SESSION_HEADER, RequestExpired

log = logging.getLogger(__name__)

# Flower accepts timestamps from 300 s old to 5 s ahead. Backdating allows 150 s of skew either way.
_BACKDATED = timedelta(seconds=150)
_SMALL_REPLY = 2**18


class Connection:
    def __init__(self, kit: Kit) -> None:
        self._address, self._session = kit.card.address, secrets.token_hex(16)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.minimum_version = ssl.TLSVersion.TLSv1_3
        try:
            self._tls.load_verify_locations(kit.folder / kits.AUTHORITY)
            self._tls.load_cert_chain(kit.folder / kits.TLS)
            key = serialization.load_pem_private_key(kit.read(kits.IDENTITY), None)
            if not isinstance(key, certificates.Key):
                raise ValueError("the identity is not an elliptic-curve key")
        except (OSError, ValueError) as error:
            raise ConfigError(f"The keys in {kit.folder} cannot be used: {error}") from None
        self._key, self._public = key, certificates.public_pem(key)
        self._client = flower.FleetHttpClient(
            f"https://{self._address}", interceptors=[self], verify=self._tls, timeout=60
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
            hello = flower.ActivateNodeRequest(public_key=self._public, heartbeat_interval=interval)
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

    def intercept(self, context: Any, call_next: Any) -> Any:
        """Signs each request as a SuperNode does."""
        now = (datetime.now(UTC) - _BACKDATED).isoformat()
        signature = flower.sign_message(self._key, now.encode())
        context.request.headers.update(
            {
                flower.FLEET_HTTP_PUBLIC_KEY_HEADER: base64.b64encode(self._public).decode(),
                flower.FLEET_HTTP_SIGNATURE_HEADER: base64.b64encode(signature).decode(),
                flower.TIMESTAMP_HEADER: now,
                SESSION_HEADER: self._session,
            }
        )
        return call_next(context)

    def _download(self, token: str, size: int) -> bytes:
        message = bytearray()
        for start in range(0, size, CHUNK):
            request = flower.PullObjectRequest(node=self._node, object_id=f"{token}/{start}")
            message += self._call(self._client.PullObject, request).object_content
        return message  # type: ignore[return-value]

    def _call(self, method: Callable[[Any], Any], request: Any, retry: bool = True) -> Any:
        """With `retry`, repeat the call until the server can be reached."""
        while True:
            try:
                response = method(request)
            except httpx.HTTPError as error:
                self._raise_if_permanent(error)
                if not retry:
                    raise RequestExpired from None
                if not self._server_is_down:
                    log.info("Waiting for the server at %s.", self._address)
                self._server_is_down = True
                time.sleep(0.5)
            else:
                self._server_is_down = False
                return response

    def _raise_if_permanent(self, error: httpx.HTTPError) -> None:
        status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
        if status == 410:
            raise RequestExpired
        if status == 401:
            raise FederationError(
                f"The server at {self._address} does not accept this site's identity. Its kit may "
                "be older than this one, the site may have been removed, or this machine's clock "
                "may be over two minutes out."
            )
        if status == 409:
            raise FederationError(
                "Another process has joined with this site's kit, so this one stops."
            )
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise FederationError(
                f"The server at {self._address} is not that of this kit's federation, or its "
                f"certificate has expired: {error}"
            )
