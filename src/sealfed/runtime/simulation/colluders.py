"""An observer of the simulated sites, which keeps what an audit needs to play some as colluders."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from sealfed.base import arrays, wire
from sealfed.base.errors import ConfigError
from sealfed.config.settings import Config
from sealfed.output.collusion_record import (
    KNOWN,
    TRUTH,
    CollusionRecord,
    Secrets,
    SiteUpdate,
    SumFacts,
)
from sealfed.protection.ckks import classic_key
from sealfed.protection.description import Exchange, RoundContext, SiteSide
from sealfed.protection.requests import MeanRequest, SumRequest, drive
from sealfed.protection.secret import SiteKeys
from sealfed.protection.selective.in_clear import Arrays
from sealfed.protocol.site import Site

_MOST_LISTED = 10


def require_sites(colluders: Collection[str], sites: Collection[str]) -> None:
    """Raise ConfigError unless the colluders are some of the sites, but not all."""
    if unknown := sorted(set(colluders) - set(sites)):
        listed = ", ".join(sorted(sites)[:_MOST_LISTED])
        more = f" and {len(sites) - _MOST_LISTED} more" if len(sites) > _MOST_LISTED else ""
        raise ConfigError(
            f'audit.colluders names "{unknown[0]}", which is not a site of this study. '
            f"Choose among {listed}{more}."
        )
    if set(colluders) == set(sites):
        raise ConfigError("audit.colluders names every site. Leave out at least one to attack.")


@dataclass(frozen=True)
class Recorder:
    record: CollusionRecord
    config: Config

    def watch(self, site: Site, keys: SiteKeys, side: SiteSide) -> SiteSide:
        """Call this when a site takes up new keys, and give the site the side that it returns."""
        assert site.keyring is not None
        if is_colluder := site.name in self.config.audit.colluders:
            agreement_key = site.keyring.agreement_key.private_bytes_raw()
            self.record.add_secrets(Secrets(site.name, site.keyring.run, agreement_key, keys))
        return _Recorded(side, site, self.record, self.config, KNOWN if is_colluder else TRUTH)


@dataclass(frozen=True)
class _Recorded:
    """It keeps the updates of training, and the exact sums of the opening round."""

    side: SiteSide
    site: Site
    record: CollusionRecord
    config: Config
    part: str  # Of the record, for this site's updates.

    def mean(self, request: MeanRequest, context: RoundContext) -> Exchange[dict[str, Any]]:
        exchange, first = self.side.mean(request, context), context.reply_id
        if not 0 <= self.site.holds < self.config.rounds:
            return exchange
        changes = _arrays(request.changes())
        update = SiteUpdate(changes, request.weight, sorted(request.precise))
        self.record.add_update(self.part, first, self.site.name, update)

        def note(upload: bytes) -> Exchange[bytes]:
            origin: Arrays = {}
            if wire.unpack(upload).header["scheme"] == classic_key.SCHEME:
                origin = _arrays({n: request.origin.get(n, 0 * c) for n, c in changes.items()})
            layout, first_lane = context.values_at or (None, 0)
            holds_values = bool(layout or origin) or not self.config.protection.chosen.encrypts
            index = context.masks.sum_index
            facts = SumFacts(first, index, holds_values, layout, first_lane, origin)
            self.record.add_sum(context.reply_id, facts)
            return (yield upload)

        return drive(exchange, note)

    def total(self, request: SumRequest, context: RoundContext) -> Exchange[list[float]]:
        exchange, topic = self.side.total(request, context), context.reply_id
        if request.optional or self.site.holds >= self.config.rounds:  # Those are scores.
            return exchange
        numbers = {"numbers": np.array(request.numbers, np.float64)}
        self.record.add_update(self.part, topic, self.site.name, SiteUpdate(numbers, 1.0, []))

        def note(upload: bytes) -> Exchange[bytes]:
            kinds = request.kinds.tolist()
            self.record.add_sum(topic, SumFacts(topic, context.masks.sum_index, True, kinds=kinds))
            return (yield upload)

        return drive(exchange, note)


def _arrays(update: arrays.Update) -> Arrays:
    return {name: np.asarray(arrays.to_numpy(value), order="C") for name, value in update.items()}
