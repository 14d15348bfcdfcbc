"""Each site alone: the score that a federation has to beat."""

from sealfed.learning.pretrained import lora_state
from sealfed.methods.base import Learner, Method, if_never_sampled


def local(site: Learner) -> None:
    site.personal = site.train(
        lora_state.cut(site.personal, site.rank) if site.rank else site.personal
    )


METHOD = Method(
    local,
    private=lambda settings, weights: weights.aliases,
    finish=if_never_sampled(local),
    trains="either",
)
