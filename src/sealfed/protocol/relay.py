"""The server passes the sites' keys and the global state between sites, and can open neither."""

from collections import Counter
from collections.abc import Iterable, Sequence

from sealfed.base import wire
from sealfed.protocol.messenger import Messenger
from sealfed.protocol.outcome import RoundOutcome

BUNDLE_SIZE = 8  # Recipients. Each of them downloads the sealed secret of every other.


class Relay:
    def __init__(self, messenger: Messenger) -> None:
        self._messenger, self._statuses = messenger, messenger.statuses
        self.encryption_keys: dict[str, bytes] = {}  # Each site's, as it signed it.
        self.key_id: str | None = None
        self.round = -1  # The last whole one.
        self.digest: str | None = None  # Of the global state, under the current keys.

    def bring_up_to_date(self, sites: Sequence[str], outcome: RoundOutcome) -> list[str]:
        """Returns those of the sites that then hold the current keys and global state."""
        sites = self.share_keys(sites, outcome)
        if self.round < 0:
            return sites
        if self.digest is None:
            digests = Counter(self.digests_after(self.round).values())
            self.digest = max(digests, key=digests.__getitem__, default=None)
        if behind := [site for site in sites if not self._holds_state(site)]:
            request = wire.pack("fetch", {"digest": self.digest})
            if state := self._fetch(request, "state", self._state_holders(), outcome):
                list(self._messenger.ask(state, behind, outcome))
        return list(filter(self._holds_state, sites))

    def share_keys(self, sites: Sequence[str], outcome: RoundOutcome) -> list[str]:
        """If no site is left to pass the keys on, one makes new ones. That starts an epoch."""
        retired = self._messenger.retired_keys
        held = Counter(s.key for s in self._statuses.values() if s.key and s.key not in retired)
        if self.key_id not in held:
            self._start_epoch(max(held, key=held.__getitem__, default=None))
        if not self._pass_keys_on(outcome):
            request = wire.pack("make-keys", {})
            makers = (s for site in sites for s, _ in self._messenger.ask(request, [site], outcome))
            if (maker := next(makers, None)) in self._statuses:
                self._start_epoch(self._statuses[maker].key)
                self._pass_keys_on(outcome)
        return list(filter(self._holds_keys, sites))

    def digests_after(self, number: int) -> dict[str, str]:
        """By site, for those that hold the current keys and a state from that round."""
        return {
            site: status.digest
            for site, status in sorted(self._statuses.items())
            if self._holds_keys(site) and status.round == number and status.digest
        }

    def final_state_for(self, sites: Sequence[str], outcome: RoundOutcome) -> bytes | None:
        """A message that these sites can open with their long-term keys, whenever they return."""
        request = wire.pack("fetch-final-state", {"digest": self.digest, "to": list(sites)})
        return self._fetch(request, "final-state", self._state_holders(), outcome)

    def _start_epoch(self, key_id: str | None) -> None:
        self.key_id, self.digest = key_id, None

    def _pass_keys_on(self, outcome: RoundOutcome) -> bool:
        """Returns False if they are needed and no holder answers."""
        lacking = [site for site in sorted(self.encryption_keys) if not self._holds_keys(site)]
        for start in range(0, len(lacking), BUNDLE_SIZE):
            names = lacking[start : start + BUNDLE_SIZE]
            signed = [self.encryption_keys[name] for name in names]
            request = wire.pack("fetch-keys", {"to": names}, signed)
            holders = filter(self._holds_keys, list(self._statuses))
            if not (keys := self._fetch(request, "keys", holders, outcome)):
                return False
            list(self._messenger.ask(keys, names, outcome))
        return True

    def _fetch(
        self, request: bytes, kind: str, holders: Iterable[str], outcome: RoundOutcome
    ) -> bytes | None:
        """The first holder's answer, as a message to pass on."""
        for holder in holders:
            for _, reply in list(self._messenger.ask(request, [holder], outcome)):
                if reply.kind == kind:
                    return wire.pack(kind, reply.header, map(bytes, reply.parts))
        return None

    def _holds_keys(self, site: str) -> bool:
        status = self._statuses.get(site)
        return bool(status and self.key_id and status.key == self.key_id)

    def _holds_state(self, site: str) -> bool:
        return self._holds_keys(site) and self._statuses[site].digest == self.digest

    def _state_holders(self) -> list[str]:
        return sorted(filter(self._holds_state, self._statuses))
