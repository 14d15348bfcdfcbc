"""Exact regression. The published fit is made in the opening round, and a fold's is made here."""

from typing import TYPE_CHECKING, cast

from sealfed.methods.base import Learner, Method, Round

if TYPE_CHECKING:
    from sealfed.statistics.model import RegressionTrainer


def newton(site: Learner) -> Round:
    trainer = cast("RegressionTrainer", site.trainer)
    site.shared = yield from trainer.refitted(site.shared, site.data)
    site.personal = trainer.site_effect(site.shared, site.data)


METHOD = Method(newton, trains="regression")
