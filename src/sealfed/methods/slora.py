"""SLoRA (Babakniya et al., arXiv 2308.06522): federated sparse tuning, whose SVD starts `lora`."""

from pydantic import Field, PositiveFloat, PositiveInt

from sealfed.base.lowrank import A, B
from sealfed.learning.pretrained import sparse_state
from sealfed.methods.base import Learner, Method, Round
from sealfed.methods.lora import LoraSettings, keep_own_cut, train_and_aggregate
from sealfed.protection.requests import share


class SloraSettings(LoraSettings):
    sparse_rounds: PositiveInt = 3
    """For `slora`, how many of the rounds belong to its first stage, of sparse fine-tuning."""
    density: float = Field(default=0.1, gt=0, le=1)
    """For `slora`, the share of each adapted layer's weights that the first stage tunes."""
    sparse_lr: PositiveFloat | None = None
    """For `slora`, the learning rate of the first stage. The default is `train.lr`."""


def slora(site: Learner) -> Round:
    if site.round > site.settings.sparse_rounds:
        yield from train_and_aggregate(site)
        return
    start = sparse_state.zeros(site.shared, site.settings.density) | site.shared
    factors = {name for name in start if name.endswith((A, B))}
    trained = site.train(start, lr=site.settings.sparse_lr, frozen=factors)
    site.update_size = None  # Its size says nothing of how large a LoRA update should be.
    values = {name: trained[name] for name in sorted(start.keys() - factors)}
    origin = {name: start[name] for name in values}
    site.shared = start | (yield share(values, site.examples, origin=origin))
    if site.round == site.settings.sparse_rounds:
        start_lora(site)


def start_lora(site: Learner) -> None:
    """Replace the sparse change, if there still is one, by its truncated SVD."""
    site.shared = site.timer("factor", sparse_state.folded, site.shared, site.config.seed)
    keep_own_cut(site)


METHOD = Method(
    slora,
    finish=start_lora,
    settings=SloraSettings,
    trains="adapter",
    turning_points=lambda settings: [settings.sparse_rounds, settings.sparse_rounds + 1],
)
