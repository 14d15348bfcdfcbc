"""The server's side of the protocol: it calls the roll, adds uploads and sends back the totals.

It knows no method, model or key, and no network: a `Transport` carries its bytes.
"""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from sealfed.base import seeds, wire
from sealfed.base.errors import FederationError, MessageError
from sealfed.base.timing import Timer
from sealfed.config.settings import Config
from sealfed.protection.selective import steps
from sealfed.protection.sums import Sum
from sealfed.protocol.identity import Roster
from sealfed.protocol.membership import MOST_MEMBER_SETS
from sealfed.protocol.messenger import Messenger, Transport, reject
from sealfed.protocol.outcome import MembersAway, MostAbstained, RoundOutcome
from sealfed.protocol.relay import Relay
from sealfed.protocol.roll_call import ENTRY_BYTES, RollCall

log = logging.getLogger(__name__)

Replies = dict[str, wire.Message]


def sample_size(config: Config, sites: int) -> int:
    return max(config.min_sites, round(config.fraction * sites))


def sampled(
    config: Config, sites: Sequence[str], number: int, present: Collection[str] | None = None
) -> list[str]:
    """A sampled site that is not `present` gives its place to the next in the seeded order."""
    count = sample_size(config, len(sites))
    order = sorted(sites, key=lambda site: seeds.derive(config.seed, "draw", number, site))
    standing_in = [site for site in order if present is None or site in present]
    return sorted({*order[:count], *standing_in[:count]})


class Coordinator:
    """With `may_change`, a round goes on without a site that is absent. Otherwise it fails."""

    def __init__(
        self,
        config: Config,
        roster: Roster,
        transport: Transport,
        timer: Timer,
        *,
        may_change: bool,
    ) -> None:
        self._config, self._roster, self._sites = config, roster, sorted(roster.sites)
        self._messenger, self._timer, self._may_change = Messenger(transport), timer, may_change
        self._relay, self._protection = Relay(self._messenger), config.protection.chosen
        self._protection.check_system()
        self._clear_steps = steps.for_method(config)
        self.members: list[str] | None = None  # While a round can have no others.

    @property
    def round(self) -> int:
        """The last complete round: 0 is the opening, and -1 is before it."""
        return self._relay.round

    def greet(self, sites: Sequence[str], run: str, facts: Mapping[str, Any]) -> set[str]:
        """Returns the sites that accept the run. Each says which keys and state it holds."""
        terms = {"run": run, "roster": self._roster.digest, "library": self._protection.library}
        hello = wire.pack("hello", {**terms, "may_change": self._may_change, **facts})
        replies = dict(self._messenger.ask(hello, sites, RoundOutcome("open", 0, sites)))
        for site, reply in replies.items():
            self._relay.encryption_keys[site] = b"".join(reply.parts)
            if isinstance(members := reply.header.get("members"), list) and self._is_fixing:
                self.members = self.members or sorted(map(str, members))
        return set(replies)

    def compare_settings(self, expected: Collection[str]) -> None:
        """Fix the opening's members: the sites whose settings are those of the majority."""
        outcome = self.play("check", 0, self._sites)
        # Where members cannot change, a site that only restarted would be shut out for good.
        away = set(expected) - {*outcome.sites, *outcome.abstained}
        if away and not (self._may_change or self.members):
            raise MembersAway(f"{outcome.name} stopped: {', '.join(sorted(away))} did not answer.")
        self.members = outcome.sites

    def open(self) -> RoundOutcome:
        """Round 0, in which the sites agree on their labels, inputs and scaling."""
        return self.play("open", 0, self._sites)

    def train(self, number: int, present: Collection[str] | None = None) -> RoundOutcome:
        return self.play("train", number, sampled(self._config, self._sites, number, present))

    def close(self) -> RoundOutcome:
        """Every site gets the final model, personalises it and is scored."""
        return self.play("close", self._config.rounds + 1, self._sites)

    def restore(self, number: int) -> None:
        """Go on after this round, from the state that most sites hold for it."""
        self._relay.round, self._relay.digest = number, None

    def recover(self, sites: Sequence[str]) -> RoundOutcome | None:
        """The next round, if sites finished it before the server crashed, and it can stand."""
        number = self._relay.round + 1
        stage = "train" if number <= self._config.rounds else "close"
        outcome = RoundOutcome(stage, number, sampled(self._config, self._sites, number, sites))
        self._relay.share_keys(sites, outcome)
        digests = self._relay.digests_after(number)
        if not digests or set(self.members or ()) - digests.keys():
            return None
        try:
            return self._conclude(digests, outcome)
        except FederationError:
            return None

    def dismiss(
        self, sites: Sequence[str], facts: Mapping[str, Any], *, finished: bool
    ) -> set[str]:
        """Returns those that heard. Even a site that missed the closing round gets the model."""
        outcome = RoundOutcome("close", self._config.rounds + 1, sites)
        if finished:
            sites = self._relay.bring_up_to_date(sites, outcome)
        return self._tell(wire.pack("end", {"finished": finished, **facts}), sites)

    def final_state_for(self, sites: Sequence[str]) -> bytes | None:
        """For `dismiss_late`. Only these sites can open it."""
        outcome = RoundOutcome("close", self._relay.round, sites)
        self._relay.bring_up_to_date(list(self._messenger.statuses), outcome)
        return self._relay.final_state_for(sites, outcome)

    def dismiss_late(
        self, sites: Sequence[str], facts: Mapping[str, Any], final_state: bytes | None
    ) -> set[str]:
        """As `dismiss`, when no other site is left to relay the model."""
        statuses, last = self._messenger.statuses, self._relay.round
        if final_state:
            self._tell(final_state, [site for site in sites if statuses[site].round < last])
        return self._tell(wire.pack("end", {"finished": True, **facts}), sites)

    def _tell(self, message: bytes, sites: Sequence[str]) -> set[str]:
        outcome = RoundOutcome("close", self._relay.round, sites)
        return {site for site, _ in self._messenger.ask(message, sites, outcome)}

    def play(self, stage: str, number: int, sites: Sequence[str]) -> RoundOutcome:
        outcome = RoundOutcome(stage, number, sites)
        present = [site for site in sites if self.members is None or site in self.members]
        present = self._relay.bring_up_to_date(present, outcome)
        self._require_members(present, outcome)
        header = {"stage": stage, "round": number, "digest": self._relay.digest}
        for _ in range(MOST_MEMBER_SETS + 1):
            replies = dict(self._messenger.ask(wire.pack("round", header), present, outcome))
            if not (done := {site: r for site, r in replies.items() if r.kind == "done"}):
                done, present = self._add_up(self._call_roll(replies, outcome), outcome)
            self._require_members(done or present, outcome)
            if done:
                break
        else:
            raise FederationError(f"{outcome.name} stopped: members kept dropping out of it.")
        # Once a sum has opened, it had enough members, however few of them lived to say so.
        if not any(reply.header.get("has_summed") for reply in done.values()):
            self._require_quorum(done, outcome)
        digests = {site: str(reply.header.get("digest")) for site, reply in done.items()}
        return self._conclude(digests, outcome)

    @property
    def _is_fixing(self) -> bool:
        """The opening's statistics are exact, so it has one set of members in any case."""
        return not self._may_change or self._relay.round < 0

    def _call_roll(self, replies: Replies, outcome: RoundOutcome) -> list[RollCall]:
        entries, least = {}, {}
        for site, reply in replies.items():
            try:
                if reply.kind != "ready" or list(map(len, reply.parts)) != [ENTRY_BYTES]:
                    raise MessageError("The answer to the roll call is malformed.")
                least[site], entries[site] = reply.field("least", int), bytes(reply.parts[0])
            except MessageError as error:
                reject(site, error, outcome)
        for site in sorted(entries, key=least.__getitem__, reverse=True):
            if least[site] > len(entries) >= self._config.min_sites:
                log.warning("%s: %s needs %d members.", outcome.name, site, least[site])
                outcome.abstained.add(site)
                del entries[site]
        self._require_members(entries, outcome)
        self._require_quorum(entries, outcome)
        if self._is_fixing and outcome.stage != "check":
            self.members = sorted(entries)
        return RollCall.pages(entries, self._roster.names)

    def _add_up(self, pages: list[RollCall], outcome: RoundOutcome) -> tuple[Replies, list[str]]:
        """Returns the replies that finish the round or, if a member dropped out, who is left."""
        ask, members = self._messenger.ask, pages[0].names
        replies: Iterable[tuple[str, wire.Message]] = chain.from_iterable(
            ask(page.to_bytes(), page.recipients, outcome, page.id) for page in pages
        )
        while True:
            total, uploaded, done = None, [], {}
            for site, reply in replies:
                if reply.kind == "done":
                    done[site] = reply
                    continue
                try:
                    if total is None or not uploaded:
                        total = self._timer("aggregate", self._new_sum, reply)
                    self._timer("aggregate", total.add, reply)
                    uploaded.append(site)
                except MessageError as error:
                    reject(site, error, outcome)
            if total is None or len(uploaded) < len(members):
                return done, sorted(uploaded)
            replies = ask(self._timer("aggregate", total.total), members, outcome)
            outcome.sums += 1

    def _new_sum(self, upload: wire.Message) -> Sum:
        adders = {**self._protection.server_side(self._relay.key_id or ""), **self._clear_steps}
        if (scheme := upload.field("scheme", str)) not in adders:
            raise MessageError("The upload was made with another protection.")
        return adders[scheme](upload.field("topic", str))

    def _conclude(self, digests: Mapping[str, str], outcome: RoundOutcome) -> RoundOutcome:
        outcome.sites = sorted(digests)
        if outcome.stage == "check":
            return outcome
        [(digest, holders)] = Counter(map(digests.get, outcome.sites)).most_common(1)
        # At the start a difference is normal: one seed gives other last bits on other processors.
        if outcome.stage != "open" and 2 * holders <= len(digests):
            raise FederationError(
                f"{outcome.name} stopped: there is no global model, since at most {holders} of its "
                f"{len(digests)} sites ended it with the same one. A method must set site.shared "
                "from a mean, as in `yield from site.average(...)`, and keep what is a site's own "
                "in site.personal."
            )
        outcome.majority = [site for site in outcome.sites if digests[site] == digest]
        self._relay.round, self._relay.digest = outcome.round, digest
        if self._may_change:
            self.members = None
        if outcome.stage != "open" and (odd := sorted(digests.keys() - set(outcome.majority))):
            log.warning("%s: the global state differs at %s.", outcome.name, ", ".join(odd))
        return outcome

    def _require_members(self, sites: Collection[str], outcome: RoundOutcome) -> None:
        if not (missing := sorted(set(self.members or ()).difference(sites))):
            return
        refused = sorted({*outcome.abstained, *outcome.rejected}.intersection(missing))
        if not refused:
            raise MembersAway(f"{outcome.name} stopped: {', '.join(missing)} did not answer.")
        reason = f"{outcome.name} stopped: {', '.join(refused)} could not take part in it."
        is_most = 2 * len(refused) > len(self.members or ())
        raise MostAbstained(reason) if is_most else FederationError(reason)

    def _require_quorum(self, sites: Collection[str], outcome: RoundOutcome) -> None:
        if len(sites) >= self._config.min_sites:
            return
        reason = (
            f"{outcome.name} stopped: {len(sites)} of {len(outcome.asked)} sites took "
            f"part, and min_sites is {self._config.min_sites}."
        )
        is_most = len(outcome.abstained) > len(sites)
        raise MostAbstained(reason) if is_most else FederationError(reason)
