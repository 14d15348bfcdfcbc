"""How the learning rate changes over a run."""

import math

from sealfed.config.settings import Config, TrainConfig


def of_round(config: Config, number: int) -> float:
    """The factor on the learning rate in a round. Training after the last round is not scaled."""
    train, progress = config.train, (number - 1) / config.rounds
    if number > config.rounds:
        return 1.0
    match train.lr_schedule:
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "linear":
            return 1 - progress
        case "exponential":
            return float(train.lr_decay ** ((number - 1) // train.lr_decay_every))
    return 1.0


def of_steps(train: TrainConfig, taken: int, steps: int) -> list[float]:
    """The warm-up's factor for each of `steps`, at a site that has `taken` some before."""
    return [min(1, (taken + step) / (train.warmup_steps or 1)) for step in range(1, steps + 1)]
