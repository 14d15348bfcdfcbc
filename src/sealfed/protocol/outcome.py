"""How a round ended, as the server sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sealfed.base.errors import FederationError


class MostAbstained(FederationError):
    """A round lost its quorum because sites could not do it, and not because they were away."""


class MembersAway(FederationError):
    """A round can have no other members, and some of them did not answer."""


@dataclass
class RoundOutcome:
    """All that the server knows of a round once it has ended."""

    stage: str
    round: int
    asked: Sequence[str]
    sites: list[str] = field(default_factory=list)  # Those that finished it.
    rejected: dict[str, str] = field(default_factory=dict)
    sums: int = 0
    majority: list[str] = field(default_factory=list)  # Those that hold the global state.
    abstained: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        ends = {
            "check": "The comparison of settings",
            "open": "The opening round",
            "close": "The closing round",
        }
        return ends.get(self.stage, f"Round {self.round}")

    @property
    def absent(self) -> list[str]:
        return sorted(set(self.asked) - set(self.sites))
