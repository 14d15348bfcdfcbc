"""Each site alone: the score that a federation has to beat."""

from sealfed.methods.base import Learner, Method


def local(site: Learner) -> None:
    site.personal = site.train(site.personal)


METHOD = Method(local, private=lambda settings, weights: weights.aliases)
