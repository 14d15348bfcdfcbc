"""Each site alone: the score that a federation has to beat."""

from sealfed.language import parts
from sealfed.methods.base import Learner, Method, if_never_sampled


def local(site: Learner) -> None:
    site.personal = site.train(site.personal)


def at_own_rank(site: Learner) -> None:
    if site.rank:
        site.personal = parts.cut(site.personal, site.rank)


METHOD = Method(
    local,
    private=lambda settings, weights: weights.aliases,
    begin=at_own_rank,
    finish=if_never_sampled(local),
)
