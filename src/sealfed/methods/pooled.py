"""All sites' training rows in one place: the score that a federation hopes to reach."""

from dataclasses import replace

from sealfed.base import seeds
from sealfed.methods.base import Learner, Method


def pooled(site: Learner) -> None:
    """The first site of a round trains, and the others take its result. Nothing is sent."""
    latest = site.local.pooled_model
    if site.round not in latest:
        site.trainer.seed(seeds.derive(site.config.seed, "pooled", site.round))
        trained = replace(site, rounds_trained=site.round - 1).train(site.shared)
        latest.clear()
        latest[site.round] = trained
    site.shared = latest[site.round]


METHOD = Method(pooled, pools=True, trains_first=False)
