"""The server's side of the protocol: it adds uploads and passes on sealed states.

It knows no method, model or key, and no network: a `Transport` carries its bytes.
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sealfed.base import seeds, wire
from sealfed.base.errors import FederationError, MessageError
from sealfed.base.timing import Timer
from sealfed.config.settings import Config
from sealfed.protection.selective import steps
from sealfed.protection.sums import Sum

log = logging.getLogger(__name__)

Transport = Callable[[bytes, Sequence[str]], Iterable[tuple[str, bytes]]]
"""Sends one message to some sites, and gives their replies one at a time. Some may never come."""


class MostAbstained(FederationError):
    """A round lost its quorum because sites could not do it, and not because they were away."""


@dataclass
class RoundOutcome:
    """All that the server knows of a round once it has ended."""

    stage: str
    round: int
    asked: Sequence[str]
    sites: list[str] = field(default_factory=list)
    rejected: dict[str, str] = field(default_factory=dict)
    sums: int = 0
    majority: list[str] = field(default_factory=list)  # Those that hold the global state.
    abstained: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        ends = {"open": "The opening round", "close": "The closing round"}
        return ends.get(self.stage, f"Round {self.round}")

    @property
    def absent(self) -> list[str]:
        return sorted(set(self.asked) - set(self.sites))


def sample_size(config: Config, sites: int) -> int:
    return max(config.min_sites, round(config.fraction * sites))


def sampled(
    config: Config, sites: Sequence[str], number: int, present: Collection[str] | None = None
) -> list[str]:
    """A site that is drawn but not `present` gives its place to the next in the draw."""
    count = sample_size(config, len(sites))
    order = sorted(sites, key=lambda site: seeds.derive(config.seed, "draw", number, site))
    standing_in = [site for site in order if present is None or site in present]
    return sorted({*order[:count], *standing_in[:count]})


class Coordinator:
    def __init__(
        self,
        config: Config,
        sites: Sequence[str],
        key_id: str,
        transport: Transport,
        timer: Timer,
    ) -> None:
        self._config, self._sites = config, sorted(sites)
        self._adders = {**config.protection.chosen.server_side(key_id), **steps.for_method(config)}
        self._transport, self._timer = transport, timer
        self.digest: str | None = None  # Of the global state, under the sites' key.
        self._holders: set[str] = set()

    def open(self) -> RoundOutcome:
        """Round 0, in which the sites agree on their labels, inputs and scaling."""
        return self.play("open", 0, self._sites)

    def train(self, number: int, present: Collection[str] | None = None) -> RoundOutcome:
        return self.play("train", number, sampled(self._config, self._sites, number, present))

    def close(self) -> RoundOutcome:
        """Every site gets the final model, personalises it and is scored."""
        return self.play("close", self._config.rounds + 1, self._sites)

    def restore(self, digest: str, holders: Iterable[str]) -> None:
        self.digest, self._holders = digest, set(holders)

    def greet(self, sites: Sequence[str], facts: Mapping[str, Any]) -> set[str]:
        """Returns the sites that accept the run. Each says which state it holds."""
        replies = dict(self._ask(wire.pack("hello", facts), sites, RoundOutcome("open", 0, sites)))
        holders = {
            site for site, reply in replies.items() if reply.header.get("digest") == self.digest
        }
        self._holders = self._holders - set(sites) | holders
        return set(replies)

    def dismiss(self, sites: Sequence[str], facts: Mapping[str, Any], *, finished: bool) -> None:
        """Even a site that missed the closing round gets the final model."""
        outcome = RoundOutcome("close", self._config.rounds + 1, sites)
        if finished:
            self._catch_up(sites, outcome)
        list(self._ask(wire.pack("end", {"finished": finished, **facts}), sites, outcome))

    def play(self, stage: str, number: int, sites: Sequence[str]) -> RoundOutcome:
        outcome = RoundOutcome(stage, number, sites)
        present = self._catch_up(sites, outcome) if self.digest else sites
        message = wire.pack("round", {"stage": stage, "round": number, "digest": self.digest})
        digests: dict[str, str] = {}
        while True:
            total, present = self._step(message, present, digests, outcome)
            if total is None or digests:
                break
            self._require_quorum(present, outcome)
            message = self._timer("aggregate", total.total)
            outcome.sums += 1

        outcome.sites = sorted(digests)
        self._require_quorum(outcome.sites, outcome)
        [(digest, holders)] = Counter(map(digests.get, outcome.sites)).most_common(1)
        # At the start a difference is normal: one seed gives other last bits on other processors.
        if stage != "open" and 2 * holders <= len(digests):
            raise FederationError(
                f"{outcome.name} stopped: there is no global model, since at most {holders} of its "
                f"{len(digests)} sites ended it with the same one. A method must set site.shared "
                "from a mean, as in `yield from site.average(...)`, and keep what is a site's own "
                "in site.personal."
            )
        outcome.majority = [site for site in outcome.sites if digests[site] == digest]
        self.digest, self._holders = digest, set(outcome.majority)
        if stage != "open" and (odd := sorted(digests.keys() - self._holders)):
            log.warning("%s: the global state differs at %s.", outcome.name, ", ".join(odd))
        return outcome

    def _step(
        self, message: bytes, sites: Sequence[str], digests: dict[str, str], outcome: RoundOutcome
    ) -> tuple[Sum | None, list[str]]:
        """Send one message, and add the uploads that answer it. Sites that are done say so."""
        total, accepted = None, []
        for site, reply in self._ask(message, sites, outcome):
            try:
                if reply.kind == "done":
                    digests[site] = reply.field("digest", str)
                    continue
                if total is None or not accepted:
                    total = self._new_sum(reply)
                self._timer("aggregate", total.add, reply)
                accepted.append(site)
            except MessageError as error:
                self._reject(site, error, outcome)
        return total, accepted

    def _new_sum(self, upload: wire.Message) -> Sum:
        scheme = upload.field("scheme", str)
        if scheme not in self._adders:
            raise MessageError("The upload was made with another protection.")
        return self._timer("aggregate", self._adders[scheme], upload.field("topic", str))

    def _catch_up(self, sites: Sequence[str], outcome: RoundOutcome) -> list[str]:
        """Relay the global state to the sites that lack it. Returns those that now hold it."""
        if behind := [site for site in sites if site not in self._holders]:
            request = wire.pack("fetch", {"digest": self.digest})
            offers = (self._ask(request, [holder], outcome) for holder in sorted(self._holders))
            states = (reply for offer in offers for _, reply in offer if reply.kind == "state")
            if state := next(states, None):
                relayed = wire.pack("state", state.header, map(bytes, state.parts))
                replies = self._ask(relayed, behind, outcome)
                self._holders |= {site for site, reply in replies if reply.kind == "done"}
        return [site for site in sites if site in self._holders]

    def _ask(
        self, message: bytes, sites: Sequence[str], outcome: RoundOutcome
    ) -> Iterator[tuple[str, wire.Message]]:
        """The first whole reply of each site that answers this very message and takes part."""
        reply_id, waiting = wire.unpack(message).id, set(sites)
        for site, data in self._transport(message, sites):
            try:
                if site not in waiting:
                    raise MessageError("The reply was sent twice, or unasked.")
                reply = wire.unpack(data)
                if reply.field("topic", str) != reply_id:
                    raise MessageError("The reply belongs to another round or step.")
            except MessageError as error:
                self._reject(site, error, outcome)
                continue
            waiting.remove(site)
            if reply.kind == "out":
                outcome.abstained.add(site)
            else:
                yield site, reply

    def _reject(self, site: str, error: MessageError, outcome: RoundOutcome) -> None:
        outcome.rejected[site] = str(error)
        log.warning("%s: a message from %s was rejected. %s", outcome.name, site, error)

    def _require_quorum(self, sites: Sequence[str], outcome: RoundOutcome) -> None:
        if len(sites) >= self._config.min_sites:
            return
        reason = (
            f"{outcome.name} stopped: {len(sites)} of {len(outcome.asked)} sites took "
            f"part, and min_sites is {self._config.min_sites}."
        )
        raise (
            MostAbstained(reason)
            if len(outcome.abstained) > len(sites)
            else FederationError(reason)
        )
