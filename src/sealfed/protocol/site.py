"""A site's side of the protocol: bytes in, bytes out, with no network in it."""

import logging
import weakref
from collections import Counter
from collections.abc import Generator
from dataclasses import replace
from typing import Any, Protocol

from sealfed.base import arrays, wire
from sealfed.base.errors import MessageError, explain
from sealfed.base.timing import Timer
from sealfed.config.settings import Config
from sealfed.protection.description import Exchange, RoundContext, SiteSide
from sealfed.protection.requests import ClearRequest, Request, SumRequest, drive
from sealfed.protection.secret import SiteKeys
from sealfed.protection.selective import in_clear
from sealfed.protocol.state import State

log = logging.getLogger(__name__)

Play = Generator[Request, tuple[Any, int], State]
"""Asks for sums, is sent each with the number of sites in it, and returns the next state."""


class Program(Protocol):
    """What a site does in a round. It sees no ciphertext."""

    def play(self, stage: str, number: int, state: State) -> Play: ...


class Site:
    """`state` changes only at a round's end or by relay, so a broken round does no harm."""

    def __init__(
        self,
        name: str,
        config: Config,
        keys: SiteKeys,
        side: SiteSide,
        program: Program,
        timer: Timer,
    ) -> None:
        self.name, self.state, self.keys = name, State({}), keys
        self.failure: Exception | None = None
        self.opening = False
        self.shared_values = self.clear_values = 0
        self._config, self._side, self._program, self._timer = config, side, program, timer
        self._context = RoundContext("")
        self._digested: tuple[weakref.ref[State], str] | None = None
        self._round: Exchange[bytes] | None = None

    @property
    def digest(self) -> str:
        if self._digested is None or self._digested[0]() is not self.state:
            self._digested = weakref.ref(self.state), self.state.digest(self.keys)
        return self._digested[1]

    def handle(self, data: bytes) -> bytes:
        """Answer the server. An error is logged locally, and the server hears only "out"."""
        reply_id = ""
        try:
            message = wire.unpack(data)
            reply_id = message.id
            return self._answer(message, data)
        except Exception as error:
            self._round, self.failure = None, error
            if not self.opening:
                log.warning("%s abstains from this round. %s", self.name, explain(error))
            return wire.pack("out", {"topic": reply_id})

    def _answer(self, message: wire.Message, data: bytes) -> bytes:
        if message.kind == "total":
            return self._take_total(message, data)
        self._round = self.failure = None
        self.opening = message.kind == "round" and message.field("stage", str) == "open"
        if message.kind == "state":
            self.state = self.state.caught_up(self.keys, message)
            return wire.pack("done", {"topic": message.id})
        if not self.opening and message.field("digest", str) != self.digest:
            raise MessageError("It does not hold the current global state, and will catch up.")
        if message.kind == "fetch":
            return self.state.seal(self.keys, message.id)
        stage, number = message.field("stage", str), message.field("round", int)
        last = self._config.rounds
        due = {"open": [0], "train": range(self.state.round + 1, last + 1), "close": [last + 1]}
        if number not in due.get(stage, ()) or (self.opening and self.state.round):
            raise MessageError(f"Round {number} is not due under this site's own config.")
        self._context = RoundContext(message.id, dict(self.state.digits), self._timer)
        self._round = self._play(stage, number)
        return self._advance(self._round, None)

    def _take_total(self, total: wire.Message, data: bytes) -> bytes:
        if self._round is None or total.field("topic", str) != self._context.reply_id:
            raise MessageError("The total belongs to another round or step.")
        self._context.sites = total.field("sites", int)
        if self._context.sites < self._config.min_sites:
            raise MessageError("The total has fewer sites than min_sites.")
        self._context.reply_id = total.id
        return self._advance(self._round, data)

    def _advance(self, round: Exchange[bytes], total: Any) -> bytes:
        try:
            return round.send(total)
        except StopIteration as end:
            self._round = None
            return bytes(end.value)

    def _play(self, stage: str, number: int) -> Exchange[bytes]:
        context, values = self._context, Counter[type]()

        def answer(request: Request) -> Exchange[tuple[Any, int]]:
            if isinstance(request, SumRequest):
                return (yield from self._side.total(request.numbers, context)), context.sites
            values[type(request)] += sum(spec.size for spec in arrays.describe(request.values))
            if isinstance(request, ClearRequest):
                return (yield from in_clear.reveal(request, context)), context.sites
            return (yield from self._side.mean(request, context)), context.sites

        state = yield from drive(self._program.play(stage, number, self.state), answer)
        self.state = replace(state, digits=context.digits, round=number)
        self.shared_values = max(self.shared_values, values.total())
        self.clear_values = max(self.clear_values, values[ClearRequest])
        return wire.pack("done", {"topic": context.reply_id, "digest": self.digest})
