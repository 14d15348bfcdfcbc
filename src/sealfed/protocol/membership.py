"""With whom a site agrees to be summed.

Two totals that differ by one site show that site's part to anyone who sees both. So each site
enforces these rules itself, from a record that it writes before it uploads.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path

import pydantic

from sealfed.base.errors import DataError, FederationError, MessageError
from sealfed.base.files import write_atomically
from sealfed.protocol.identity import Roster

MOST_MEMBER_SETS = 5  # For one round, where members may change.
MOST_RETIREMENTS = 3

TO_GO_ON_WITHOUT = (
    "To go on with other members, restart the server and every site with --set "
    "deploy.absence=continue. Each site could then work out much of the update of a site that "
    "has left or joined, from the totals with it and without it."
)

_WHOLE_RUN = "run"


@dataclass
class _Record:
    """Each set of members is a JSON list of names."""

    fixed: dict[str, str] = field(default_factory=dict)  # For the whole run, or for a stage.
    round: int = 0
    tried: list[str] = field(default_factory=list)  # In that round.
    retired_keys: list[str] = field(default_factory=list)


@dataclass
class Membership:
    roster: Roster
    min_sites: int
    may_change: bool  # From one round to the next.
    file: Path | None = None
    on_members: Callable[[str, Sequence[str]], object] | None = None  # May refuse, by raising.
    _record: _Record = field(default_factory=_Record)

    def load(self) -> None:
        """Take up the record of this site's earlier processes."""
        if self.file and self.file.exists():
            try:
                self._record = pydantic.TypeAdapter(_Record).validate_json(self.file.read_bytes())
            except ValueError:
                raise DataError(f"{self.file} is damaged. Restore it, or start anew.") from None

    @property
    def retired_keys(self) -> list[str]:
        return self._record.retired_keys

    def required(self, *, has_opened: bool) -> list[str] | None:
        """The only members that this site will accept next, if they are settled."""
        fixed = self._record.fixed
        found = None if has_opened else fixed.get("open")
        found = found if self.may_change else fixed.get(_WHOLE_RUN, found)
        return list(json.loads(found)) if found else None

    def admit(self, stage: str, number: int, names: Sequence[str]) -> None:
        """Raise unless this site may upload among these members."""
        if len(names) < self.min_sites:
            raise MessageError(f"The round has {len(names)} members, fewer than min_sites.")
        if stage == "check":  # Only settings are compared, before the members are fixed.
            return
        record, members, before = self._record, _text(tuple(names)), asdict(self._record)
        if stage in record.fixed:
            self._require(record.fixed[stage], members, _NO_SECOND_SET[stage])
        if not self.may_change and _WHOLE_RUN in record.fixed:
            self._require(record.fixed[_WHOLE_RUN], members, TO_GO_ON_WITHOUT)
        if self.on_members:
            self.on_members(stage, names)
        if self.may_change:
            record.fixed.pop(_WHOLE_RUN, None)
            self._count(number, members)
        else:
            record.fixed[_WHOLE_RUN] = members
        if stage == "open":
            record.fixed[stage] = members
        if asdict(record) != before:
            self._save()

    def note_total(self, stage: str, names: Sequence[str]) -> None:
        """The final models are scored over one set of members only."""
        if stage == "close" and stage not in self._record.fixed:
            self._record.fixed[stage] = _text(tuple(names))
            self._save()

    def retire(self, key_id: str) -> None:
        """Whether a total passes its check is a bit about the key, so no key is asked twice."""
        self._record.retired_keys.append(key_id)
        self._save()
        self.require_trust()

    def require_trust(self) -> None:
        if len(self.retired_keys) >= MOST_RETIREMENTS:
            raise FederationError(
                f"{MOST_RETIREMENTS} totals have failed their check, so this site takes no more "
                "part in the run. Either the sites share different tensors, or the server alters "
                "the sums. Find out which, and start a new run."
            )

    def _count(self, number: int, members: str) -> None:
        record = self._record
        if record.round != number:
            record.round, record.tried = number, []
        if members in record.tried:
            return
        if len(record.tried) == MOST_MEMBER_SETS:
            raise MessageError(
                f"Round {number} has been tried with {MOST_MEMBER_SETS} sets of members, and each "
                f"can reveal an update. It can go on with one of them, such as {record.tried[-1]}."
            )
        record.tried.append(members)

    def _require(self, fixed: str, members: str, remedy: str) -> None:
        if members != fixed:
            raise MessageError(
                f"This site has been summed with {fixed}, and the server now proposes {members}. "
                f"{remedy}"
            )

    def _save(self) -> None:
        if self.file:
            write_atomically(self.file, json.dumps(asdict(self._record), indent=2).encode())


_NO_SECOND_SET = {
    "open": "The two sets of statistics would differ by exactly the other sites' own. If that is "
    "acceptable, start a new run in another folder.",
    "close": "The two sets of scores would differ by exactly the other sites' own.",
}


@lru_cache(4)  # One copy for all simulated sites.
def _text(names: tuple[str, ...]) -> str:
    return json.dumps(names, ensure_ascii=False)
