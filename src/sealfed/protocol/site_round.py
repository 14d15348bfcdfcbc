"""One round at one site: its program's requests, the roll call, and each sum."""

import secrets
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from sealfed.base import arrays, wire
from sealfed.base.errors import MessageError, UpdateError
from sealfed.base.timing import Timer
from sealfed.protection.description import Exchange, RoundContext, SiteSide
from sealfed.protection.requests import ClearRequest, Request, SumRequest, drive
from sealfed.protection.secret import SiteKeys
from sealfed.protection.selective import in_clear
from sealfed.protocol.keyring import Keyring
from sealfed.protocol.membership import Membership
from sealfed.protocol.roll_call import NONCE_BYTES, RollCall
from sealfed.protocol.state import State

Play = Generator[Request, tuple[Any, int], State]
"""Asks for sums, is sent each with the number of sites in it, and returns the next state."""


class Program(Protocol):
    """What a site does in a round. It sees no ciphertext."""

    def play(self, stage: str, number: int, state: State) -> Play: ...


class Interrupted(Exception):
    """A member has dropped out. If this leaves the round, the round must start over."""


@dataclass(kw_only=True)
class SiteRound:
    name: str
    stage: str
    number: int
    start: State
    keys: SiteKeys
    keyring: Keyring
    side: SiteSide
    membership: Membership
    timer: Timer
    reply_id: str
    totals: int = 0
    values: Counter[type] = field(default_factory=Counter)  # How many it sent, by kind of request.
    _context: RoundContext | None = None
    _members: tuple[str, ...] = ()
    _has_lost_a_sum: bool = False

    def play(self, program: Program) -> Generator[bytes, bytes, State]:
        """Yields replies, and is sent the server's next message."""
        state = yield from drive(program.play(self.stage, self.number, self.start), self._answer)
        if context := self._context:
            ranges = context.ranges if self.stage == "train" else {}
            state = replace(state, digits=context.digits, ranges=ranges)
        return replace(state, round=self.number)

    def _answer(self, request: Request) -> Exchange[tuple[Any, int]]:
        is_optional = isinstance(request, SumRequest) and request.optional
        if not isinstance(request, SumRequest):
            self.values[type(request)] += sum(s.size for s in arrays.describe(request.values))
        while not self._has_lost_a_sum:
            try:
                self._context = self._context or (yield from self._roll_call(request))
                return (yield from self._sum(request, self._context)), self._context.sites
            except Interrupted:
                if not self.totals:
                    # Nothing depends on the members yet, so the training need not be repeated.
                    self._context = None
                elif self.membership.may_change:
                    self._has_lost_a_sum = True
                else:
                    raise
        if not is_optional:
            raise Interrupted
        return None, len(self._members)

    def _roll_call(self, request: Request) -> Exchange[RoundContext]:
        if not isinstance(request, SumRequest) and request.weight == 0:
            raise UpdateError("Its weight is 0, so as a member it would hide no other site.")
        entry = secrets.token_bytes(NONCE_BYTES) + self.keyring.signed_agreement_key
        header = {"topic": self.reply_id, "least": self.membership.min_sites}
        message = wire.unpack((yield wire.pack("ready", header, [entry])), "members")
        call = RollCall.read(message, self.membership.roster.names)
        # Its own new nonce is what assures a site that its masks have never been used.
        if call.entry_of(self.name) != entry:
            raise MessageError("The list of members is not that of this roll call.")
        self.membership.admit(self.stage, self.number, call.names)
        self._members, pair_key = call.names, partial(self.keyring.pair_key, keys=self.keys)
        masks = call.masks(self.name, self.keyring.run, self.stage, self.number, pair_key)
        start, self.reply_id = self.start, call.id
        ranges = start.ranges if self.stage == "train" else {}
        return RoundContext(call.id, masks, dict(start.digits), ranges, self.timer)

    def _sum(self, request: Request, context: RoundContext) -> Exchange[Any]:
        exchange: Exchange[Any]
        if isinstance(request, SumRequest):
            exchange = self.side.total(request, context)
        elif isinstance(request, ClearRequest):
            exchange = in_clear.reveal(request, context)
        else:
            exchange = self.side.mean(request, context)
        return drive(exchange, partial(self._total_of, context))

    def _total_of(self, context: RoundContext, upload: bytes) -> Exchange[bytes]:
        data = yield upload
        total = wire.unpack(data, "total")
        if total.field("topic", str) != context.reply_id:
            raise MessageError("The total belongs to another round or step.")
        if total.field("sites", int) != context.sites:
            raise MessageError("The total is not that of all the round's members.")
        self.membership.note_total(self.stage, self._members)
        self.totals += 1
        self.reply_id = context.reply_id = total.id
        return data
