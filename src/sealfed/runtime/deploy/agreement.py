"""Sites check that they are in one study. The server sees nothing of what they compare."""

import json
from dataclasses import replace
from typing import Any

import xxhash

from sealfed import __version__
from sealfed.base.errors import ConfigError
from sealfed.config import compatibility
from sealfed.config.compatibility import Terms
from sealfed.data.agreement import secure_sums
from sealfed.data.agreement.secure_sums import Summing
from sealfed.protocol.site_round import Play
from sealfed.protocol.state import State
from sealfed.runtime.site_program import SiteProgram
from sealfed.runtime.study import StudyDraft

_LONGEST_SHOWN = 80
_THERE = "at other sites"


class CheckedProgram(SiteProgram):
    """The agreed terms become part of the common state, for sites that join later."""

    def play(self, stage: str, number: int, state: State) -> Play:
        if stage == "check":
            yield from _with_the_majority(_of_settings(self.draft))
            return state
        if stage != "open":
            return (yield from super().play(stage, number, state))
        settings = _of_settings(self.draft)
        state = yield from super().play(stage, number, State({}))
        model = self.draft.settle(state.schema).fingerprint()
        yield from _with_the_majority(model)
        return replace(state, terms=json.dumps([settings, model], sort_keys=True))


def require_fit(draft: StudyDraft, state: State) -> None:
    """For a site that was not at the opening, or has restarted since."""
    settings, model = json.loads(state.terms)
    # A run outlives an upgrade, since every message and file names its own format.
    del settings["sealfed"]
    _refuse(compatibility.changes(_of_settings(draft), settings, _THERE))
    _refuse(compatibility.changes(draft.settle(state.schema).fingerprint(), model, _THERE))


def _with_the_majority(own: Terms) -> Summing[None]:
    """A site that differs from most stops, and the others go on. In a tie, all stop."""
    digest = xxhash.xxh3_128_digest(json.dumps(own, sort_keys=True).encode())
    sites, *total = yield from secure_sums.total([1, *digest])
    if [round(number) for number in total] == [round(sites) * byte for byte in digest]:
        return
    held = yield from secure_sums.union([*own.items(), None])
    sites = next(count for item, count in held if item is None)
    items = [(item, count) for item, count in held if item is not None]
    others = {key: value for (key, value), count in items if 2 * count > sites}
    # In a tie there is no majority to compare with, so show what some other site has.
    others |= {
        k: v
        for (k, v), count in items
        if k not in others and own.get(k) != v and (k in own or 2 * count == sites)
    }
    _refuse(compatibility.differences(own, others, _THERE))


def _refuse(differences: str) -> None:
    if differences:
        raise ConfigError(f"This site is not set up as the others are: {differences}.")


def _of_settings(draft: StudyDraft) -> Terms:
    found = compatibility.of_sites(draft.config) | draft.local_data.terms | draft.code_terms
    found |= {"sealfed": __version__}
    return {key: _brief(value) for key, value in found.items()}


def _brief(value: Any) -> Any:
    text = json.dumps(value, sort_keys=True, default=str)
    return (
        json.loads(text)
        if len(text) <= _LONGEST_SHOWN
        else f"{text[:40]}... ({compatibility.digest(value)})"
    )
