"""A site as this process runs it, and the report that it gives of each message."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from sealfed.base import wire
from sealfed.base.errors import SealfedError, WriteError, explain
from sealfed.base.timing import Timer
from sealfed.learning.dp.account import PrivacyEvent, Spending
from sealfed.protection.description import SiteSide
from sealfed.protection.secret import SiteKeys
from sealfed.protocol.identity import Identity
from sealfed.protocol.keyring import Keyring
from sealfed.protocol.membership import Membership
from sealfed.protocol.site import Site
from sealfed.protocol.state import State
from sealfed.runtime.site_program import SiteProgram
from sealfed.runtime.study import StudyDraft

# By digest. A state's tensors never change, so simulated sites can hold one copy between them.
_COMMON_STATES: WeakValueDictionary[str, State] = WeakValueDictionary()


@dataclass(frozen=True)
class RoundReport:
    """What a site found in the last round that it finished."""

    own_scores: dict[str, Any] = field(default_factory=dict)
    federation_scores: dict[str, Any] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    shared_values: int = 0  # The most in any round so far.
    clear_values: int = 0


@dataclass(frozen=True)
class SiteReport:
    """All that the rest of the process learns of a site. The server gets none of it."""

    state: State
    round: RoundReport = field(default_factory=RoundReport)
    seconds: dict[str, float] = field(default_factory=dict)  # Since the report before.
    spent: list[PrivacyEvent] = field(default_factory=list)
    failure: Exception | None = None
    is_fatal: bool = False  # The failure is in the site's data, settings or disk, and will recur.

    def to_bytes(self, *, with_state: bool, with_common: bool) -> bytes:
        """For a worker's parent, which may already have the state or its common part."""
        header = {
            "round": json.dumps(vars(self.round)),  # A score can be NaN, which a header cannot.
            "rounds_trained": self.state.rounds_trained,
            "seconds": self.seconds,
            "spent": self.spent,
            "failure": self.failure and explain(self.failure),
            "cannot_write": isinstance(self.failure, WriteError),
            "is_fatal": self.is_fatal,
        }
        parts = [self.state.personal_bytes()] if with_state else []
        parts += [self.state.common_bytes()] if with_common else []
        return wire.pack("site-report", header, parts)

    @classmethod
    def from_bytes(cls, data: bytes, before: State, common: State) -> "SiteReport":
        """`before` and `common` stand in for what `to_bytes` left out."""
        message, state = wire.unpack(data, "site-report"), before
        header, parts = message.header, list(map(bytes, message.parts))
        if parts:
            state = common.with_common(parts[1]) if parts[1:] else common
            state = replace(state.with_personal(parts[0]), rounds_trained=header["rounds_trained"])
        error = WriteError if header["cannot_write"] else SealfedError
        return cls(
            state,
            RoundReport(**json.loads(header["round"])),
            header["seconds"],
            [PrivacyEvent(*use) for use in header["spent"]],
            error(header["failure"]) if header["failure"] else None,
            header["is_fatal"],
        )


class Credentials(NamedTuple):
    """What a simulated site takes along when it moves to another process."""

    identity: Identity
    membership: Membership
    keyring: Keyring | None
    keys: SiteKeys | None


class LocalSite(Site):
    """Built from the study and an identity."""

    def __init__(
        self,
        identity: Identity,
        draft: StudyDraft,
        membership: Membership,
        side_for: Callable[[SiteKeys], SiteSide],
        spending: Spending,
        program: type[SiteProgram] = SiteProgram,
    ) -> None:
        timer = Timer()
        self.program = program(identity.name, draft, timer, self._secret, spending)
        self._spending = spending
        super().__init__(identity, draft.config, membership, side_for, self.program, timer)

    @classmethod
    def moved(
        cls, credentials: Credentials, state: State, draft: StudyDraft, spending: Spending
    ) -> "LocalSite":
        identity, membership, keyring, keys = credentials
        site = cls(identity, draft, membership, draft.config.protection.chosen.site_side, spending)
        site.state, site.keyring = state, keyring
        if keys:
            site._adopt(keys)
        return site

    def handle(self, data: bytes) -> bytes:
        before, reply = self.state, super().handle(data)
        if self.state is not before and self.digest:
            own, twin = self.state, _COMMON_STATES.setdefault(self.digest, self.state)
            if twin is not own:
                self.state = replace(twin, personal=own.personal, rounds_trained=own.rounds_trained)
        return reply

    @property
    def has_closed(self) -> bool:
        return self.holds > self._config.rounds

    def credentials(self) -> Credentials:
        return Credentials(self._identity, self._membership, self.keyring, self.keys)

    def report(self) -> SiteReport:
        program = self.program
        scores = program.own_scores, program.federation_scores, program.figures
        seconds, self._timer.seconds = self._timer.seconds, Timer().seconds
        return SiteReport(
            self.state,
            RoundReport(*scores, self.shared_values, self.clear_values),
            seconds,
            self._spending.entries[self.name],
            self.failure,
            self.is_fatal,
        )

    def _secret(self, purpose: str) -> bytes:
        assert self.keys is not None
        return self.keys.derive(f"method/{purpose}")
