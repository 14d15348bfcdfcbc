"""What the colluders read, against the truth: uploads, totals, and differences of totals."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from sealfed.base.arrays import Floats
from sealfed.config.settings import Config
from sealfed.output.collusion_record import KNOWN, TRUTH, CollusionRecord, SiteUpdate
from sealfed.protection.selective.in_clear import Arrays
from sealfed.tools.audit import verdict
from sealfed.tools.audit.colluders import Colluders, Mean, Reading
from sealfed.tools.audit.findings import Finding
from sealfed.tools.audit.transcript import Attempt, Transcript

Attack = Callable[[Transcript], list[Finding]]

# By Hoeffding's bound, values with random signs pass five deviations once in 130,000 times.
_DEVIATIONS = 5
_CLOSE = 0.9  # With few values chance allows any cosine, but an upload with no mask left is read.


@dataclass(frozen=True)
class Collusion:
    """The `collusion` of audit.json, and for the page what each attack found."""

    public: dict[str, Any]
    from_upload: list[Finding]
    from_total: list[Finding]


@dataclass(frozen=True)
class CollusionAudit:
    config: Config
    record: CollusionRecord
    transcript: Transcript

    def run(self, number: int, site: str, attack: Attack | None) -> Collusion | None:
        """None if no secrets were kept for this round, or the sites shared nothing in it."""
        views = list(map(self._view, self.transcript.attempts(number)))
        if all(view.names and not view.has_model for view in views):
            # A regression or a cohort table does its work in the opening round.
            views += map(self._view, self.transcript.attempts(stage="open"))
            attack = None
        uploads = [each for view in views for each in self._uploads(view)]
        of_site = [view for view in views if view.means and site in view.attempt.uploaders]
        if not (uploads and of_site):
            return None
        view = of_site[-1]
        opened = [mean for mean in view.means if mean.is_opened]
        totals = list(map(view.total_of_others, opened))
        from_upload, from_total = [], []
        # A selective method's attacks read what it sends in clear, which the server alone has.
        if attack and not self.config.method.traits.clear_steps:
            earlier = self._earlier_means(number)
            readings = [last for mean in view.means for last in [*view.uploads(mean, site)][-1:]]
            from_upload, from_total = (
                attack(self.transcript.showing([r.changes() for r in each], earlier))
                if each
                else []
                for each in (readings, totals)
            )
        uploads.sort(key=_merit, reverse=True)
        best = uploads[0]
        public = {
            "colluders": view.names,
            "round": view.attempt.round,
            "others": view.others,
            "upload_cosine": best["cosine"],
            "chance_cosine": best["chance"],
            "control_cosine": self._control(view),
            "leak": best["read"],
            "uploads": uploads,
            **verdict.attacks(from_upload),
            "total": self._total(view, opened[0], totals[0], site) | verdict.attacks(from_total)
            if opened
            else None,
            "member_changes": list(self._member_changes()),
        }
        return Collusion(public, from_upload, from_total)

    def _view(self, attempt: Attempt) -> Colluders:
        return Colluders(self.config, self.record, attempt)

    def _uploads(self, view: Colluders) -> Iterator[dict[str, Any]]:
        for site in view.others:
            for mean in view.means:
                for reading in view.uploads(mean, site):
                    terms = _cosine_terms(reading, self.record.update(TRUTH, mean.id, site))
                    cosine, is_unmasked = (
                        min(1.0, abs(float(terms.sum()))),
                        reading.weight is not None,
                    )
                    chance = min(1.0, _DEVIATIONS * float(np.linalg.norm(terms)))
                    yield {
                        "site": site,
                        "values": len(terms),
                        "cosine": cosine,
                        "chance": chance,
                        "masked": not is_unmasked,
                        "read": cosine > (min(chance, _CLOSE) if is_unmasked else chance),
                    }

    def _control(self, view: Colluders) -> float | None:
        """The same code on a colluder's own upload, all of whose masks they know."""
        for site in view.names:
            for mean in view.means[:1]:
                for reading in [*view.uploads(mean, site)][-1:]:
                    return _cosine(reading, self.record.update(KNOWN, mean.id, site))
        return None

    def _total(self, view: Colluders, mean: Mean, total: Reading, site: str) -> dict[str, Any]:
        own = self.record.update(TRUTH, mean.id, site)
        true = {name: np.zeros(each.shape) for name, each in own.changes.items()}
        for other in view.others:
            for name, each in Reading.of(
                self.record.update(TRUTH, mean.id, other)
            ).weighted.items():
                true[name] += each
        return {
            "cosine": _cosine(total, SiteUpdate(true, 1, own.precise)),
            "site_cosine": _cosine(total, own),
        }

    def _earlier_means(self, number: int) -> dict[int, Sequence[Arrays]]:
        """The attacks on an adapter follow the global one by these."""
        rounds = range(1, number) if self.config.task.trains == "adapter" else ()
        views = [self._view(each) for n in rounds for each in self.transcript.attempts(n)[-1:]]
        return {
            view.attempt.round: [view.total(m).changes() for m in view.means if m.is_opened]
            for view in views
        }

    def _member_changes(self) -> Iterator[dict[str, Any]]:
        """Over the whole run, for each total whose other members are not those of the last."""
        views = map(self._view, self.transcript.attempts())
        opened = [view for view in views if view.means and view.means[0].is_opened]
        for before, after in pairwise(opened):
            moved = [(before, s, 1) for s in before.others if s not in after.attempt.members]
            moved += [(after, s, -1) for s in after.others if s not in before.attempt.members]
            # A run that was resumed with other colluders has totals of other sites.
            if not moved or before.names != after.names:
                continue
            first, second = (view.total_of_others(view.means[0]) for view in (before, after))
            if _shapes(first) != _shapes(second):
                continue
            difference = first - second
            cosines = {
                site: sign * _cosine(difference, self.record.update(TRUTH, view.means[0].id, site))
                for view, site, sign in moved
            }
            closest = max(cosines, key=cosines.__getitem__)
            yield {
                "rounds": [before.attempt.round, after.attempt.round],
                "left": [site for _, site, sign in moved if sign > 0],
                "joined": [site for _, site, sign in moved if sign < 0],
                "site": closest,
                "cosine": cosines[closest],
                "weight": round(difference.weight or 0, 6),
            }


def _merit(upload: verdict.Record) -> tuple[bool, float, float]:
    """An upload of so few values that chance allows any cosine counts only if all are like it."""
    size = upload["values"] if upload["chance"] == 1 else np.inf
    return upload["read"], size, upload["cosine"]


def _shapes(reading: Reading) -> dict[str, tuple[int, ...]]:
    return {name: each.shape for name, each in reading.weighted.items()}


def _cosine(reading: Reading, true: SiteUpdate) -> float:
    return float(_cosine_terms(reading, true).sum().clip(-1, 1))


def _cosine_terms(reading: Reading, true: SiteUpdate) -> Floats:
    """Buffers and checksums are left out: they are much alike at all sites, and far larger."""
    names = sorted(true.changes.keys() - set(true.precise) or true.changes)
    found, real = (
        np.concatenate([[], *(tensors[name].ravel() for name in names)])
        for tensors in (reading.weighted, true.changes)
    )
    terms: Floats = found * real / (np.linalg.norm(found) * np.linalg.norm(real) or 1)
    return terms
