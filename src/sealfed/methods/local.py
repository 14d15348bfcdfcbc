"""Each site alone: the score that a federation has to beat."""

from sealfed.language import parts
from sealfed.methods.base import Learner, Method, if_never_sampled


def local(site: Learner) -> None:
    site.personal = site.train(parts.cut(site.personal, site.rank) if site.rank else site.personal)


METHOD = Method(
    local, private=lambda settings, weights: weights.aliases, finish=if_never_sampled(local)
)
