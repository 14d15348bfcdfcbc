"""A site's side of the protocol: bytes in, bytes out, with no network in it."""

import logging
import weakref
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any

from sealfed.base import wire
from sealfed.base.errors import (
    ConfigError,
    FederationError,
    MessageError,
    WriteError,
    explain,
    release_locals,
)
from sealfed.base.timing import Timer
from sealfed.config.settings import Config
from sealfed.protection.description import SiteSide
from sealfed.protection.encoding.lanes import CheckError
from sealfed.protection.requests import ClearRequest
from sealfed.protection.secret import SiteKeys
from sealfed.protocol.identity import Identity
from sealfed.protocol.keyring import Keyring
from sealfed.protocol.membership import Membership
from sealfed.protocol.site_round import Interrupted, Program, SiteRound
from sealfed.protocol.state import State

log = logging.getLogger(__name__)

_OPENING = ("check", "open")


class _Behind(Exception):
    """The site has restarted or missed a message, and the server will bring it up to date."""


class Site:
    """`state` changes only at a round's end or by relay, so a broken round does no harm."""

    def __init__(
        self,
        identity: Identity,
        config: Config,
        membership: Membership,
        side_for: Callable[[SiteKeys], SiteSide],
        program: Program,
        timer: Timer,
    ) -> None:
        self.name, self.state = identity.name, State({})
        self.keyring: Keyring | None = None
        self.keys: SiteKeys | None = None
        self.failure: Exception | None = None
        self.is_fatal = False  # The failure would recur.
        self.shared_values = self.clear_values = 0
        self._identity, self._config, self._membership = identity, config, membership
        self._side_for, self._program, self._timer = side_for, program, timer
        self._digested: tuple[weakref.ref[State], SiteKeys, str] | None = None
        self._round: tuple[SiteRound, Generator[bytes, bytes, State]] | None = None
        self._stage = ""

    @property
    def digest(self) -> str | None:
        if self.keys is None:
            return None
        known = self._digested
        if known is None or known[0]() is not self.state or known[1] is not self.keys:
            known = weakref.ref(self.state), self.keys, self.state.digest(self.keys)
        self._digested = known
        return known[2]

    @property
    def holds(self) -> int:
        """The round that its state is from. Before the opening, -1."""
        return self.state.round if self.state.schema else -1

    def handle(self, data: bytes) -> bytes:
        """Answer the server. An error is logged locally, and the server hears only "out"."""
        reply_id = kind = ""
        try:
            message = wire.unpack(data)
            reply_id, kind = message.id, message.kind
            return self._answer(message, data)
        except _Behind:
            return self._status("behind", reply_id)
        except Exception as error:
            self._fail(error, kind)
        return self._status("out", reply_id)

    def _fail(self, error: Exception, kind: str) -> None:
        self._round, self.failure = None, error
        release_locals(error)
        if isinstance(error, CheckError) and self.keys:
            retired, self.keys = self.keys.id, None
            try:
                self._membership.retire(retired)
            except (FederationError, WriteError) as worse:
                self.failure = worse
        in_opening = self._stage in _OPENING and kind in ("round", "members", "total")
        is_final = isinstance(self.failure, FederationError | WriteError)
        self.is_fatal = kind == "hello" or in_opening or is_final
        if not self.is_fatal:
            log.warning("%s abstains from this round. %s", self.name, explain(error))

    def _answer(self, message: wire.Message, data: bytes) -> bytes:
        if message.kind == "hello":
            return self._greet(message)
        if self.keyring is None:
            raise _Behind
        match message.kind:
            case "make-keys":
                self._adopt(SiteKeys(keys=self._config.protection.chosen.new_keys()))
            case "keys":
                self._adopt(self.keyring.open_bundle(b"".join(message.parts)))
            case "final-state":
                bundle, state = _parts(message, 2)
                keys = self.keyring.open_bundle(bundle, to_cards=True)
                self.state = self.state.caught_up(keys, wire.unpack(state, "state"))
            case _:
                if self.keys is None:
                    raise _Behind
                return self._answer_with_keys(message, data, self.keyring, self.keys)
        return self._status("done", message.id)

    def _answer_with_keys(
        self, message: wire.Message, data: bytes, keyring: Keyring, keys: SiteKeys
    ) -> bytes:
        match message.kind:
            case "round":
                return self._begin(message, keyring, keys)
            case "members" | "total":
                if self._round is None:
                    raise _Behind
                return self._advance(lambda steps: steps.send(data))
            case "state":
                self.state = self.state.caught_up(keys, message)
                return self._status("done", message.id)
            case "fetch-keys":
                names = _names(message)
                bundle = keyring.bundle(
                    keys, dict(zip(names, _parts(message, len(names)), strict=True))
                )
                return wire.pack("keys", {"topic": message.id}, [bundle])
            case "fetch":
                self._require_state(message)
                return self.state.seal(keys, message.id)
            case "fetch-final-state":
                self._require_state(message)
                # A long-term key must never open the run's own keys, or its recorded uploads.
                once = SiteKeys()
                parts = [keyring.bundle_for_cards(once, _names(message)), self.state.seal(once, "")]
                return wire.pack("final-state", {"topic": message.id}, parts)
        raise MessageError(f'There is no message of kind "{message.kind}".')

    def require_compatible(self, hello: wire.Message) -> None:
        membership, library = self._membership, self._config.protection.chosen.library
        membership.require_trust()
        if hello.field("roster", str) != membership.roster.digest:
            raise ConfigError(
                "The server's roster of sites is not the one in this site's kit. When a site is "
                "added or removed, every party needs its new kit."
            )
        if hello.field("may_change", bool) != membership.may_change:
            own, other = ("continue", "wait") if membership.may_change else ("wait", "continue")
            raise ConfigError(
                f"This site obeys its own config, and the server's differs: deploy.absence is "
                f"'{own}' here and '{other}' at the server."
            )
        if (other := hello.field("library", str)) != library:
            raise ConfigError(
                f"This site has {library}, and the server {other!r}, which cannot read each "
                "other's ciphertexts. Install the same release of sealfed everywhere."
            )

    def _greet(self, hello: wire.Message) -> bytes:
        self.require_compatible(hello)
        run, membership = hello.field("run", str), self._membership
        if self.keyring is None or self.keyring.run != run:
            self.keyring = Keyring(self._identity, membership.roster, run)
            self.keys = self._round = None
        members = membership.required(has_opened=self.holds >= 0)
        return self._status(
            "done", hello.id, [self.keyring.signed_encryption_key()], members=members
        )

    def _adopt(self, keys: SiteKeys) -> None:
        if keys.id in self._membership.retired_keys:
            raise MessageError("The server passed on a key that this site has retired.")
        self._side, self.keys, self._round = self._side_for(keys), keys, None

    def _begin(self, message: wire.Message, keyring: Keyring, keys: SiteKeys) -> bytes:
        stage, number = message.field("stage", str), message.field("round", int)
        self._stage, self.failure, last = stage, None, self._config.rounds
        if stage not in _OPENING:
            self._require_state(message)
        due = {"train": range(self.state.round + 1, last + 1), "close": [last + 1]}
        if number not in due.get(stage, [0] if stage in _OPENING and not self.state.round else []):
            raise MessageError(f"Round {number} is not due under this site's own config.")
        if self._round:
            begun, _ = self._round
            if (begun.stage, begun.number) == (stage, number) and begun.start is self.state:
                begun.reply_id = message.id
                with suppress(Interrupted):
                    return self._advance(lambda steps: steps.throw(Interrupted()))
        round = SiteRound(
            name=self.name,
            stage=stage,
            number=number,
            start=self.state,
            keys=keys,
            keyring=keyring,
            side=self._side,
            membership=self._membership,
            timer=self._timer,
            reply_id=message.id,
        )
        self._round = round, round.play(self._program)
        return self._advance(next)

    def _advance(self, step: Callable[[Generator[bytes, bytes, State]], bytes]) -> bytes:
        assert self._round is not None
        round, steps = self._round
        try:
            return step(steps)
        except StopIteration as end:
            self._round = None
            if round.stage != "check":
                self.state = end.value
        self.shared_values = max(self.shared_values, round.values.total())
        self.clear_values = max(self.clear_values, round.values[ClearRequest])
        return self._status("done", round.reply_id, has_summed=bool(round.totals))

    def _require_state(self, message: wire.Message) -> None:
        if message.field("digest", str) != self.digest:
            raise _Behind

    def _status(
        self, kind: str, reply_id: str, parts: list[bytes] | None = None, **more: Any
    ) -> bytes:
        """A reply that tells the server which keys and which state this site holds."""
        header = {
            "topic": reply_id,
            "key": self.keys and self.keys.id,
            "retired": self._membership.retired_keys,
            "holds": self.holds,
            "digest": self.digest,
        }
        return wire.pack(kind, header | more, parts or ())


def _names(message: wire.Message) -> list[str]:
    return list(map(str, message.field("to", list)))


def _parts(message: wire.Message, count: int) -> list[bytes]:
    if len(message.parts) != count:
        raise MessageError(f"The {message.kind} message is malformed.")
    return list(map(bytes, message.parts))
