"""One step of torch's SGD or AdamW, at a given learning rate."""

from collections.abc import Callable

import torch
from torch import nn
from torch.optim.sgd import sgd

from sealfed.config.settings import TrainConfig

OptimizerStep = Callable[[float], None]


def build(config: TrainConfig, parameters: list[nn.Parameter]) -> OptimizerStep:
    return (_adamw if config.optimizer == "adamw" else _sgd)(config, parameters)


def _adamw(config: TrainConfig, parameters: list[nn.Parameter]) -> OptimizerStep:
    optimizer = torch.optim.AdamW(parameters, weight_decay=config.weight_decay, fused=True)

    def step(lr: float) -> None:
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()

    return step


def _sgd(config: TrainConfig, parameters: list[nn.Parameter]) -> OptimizerStep:
    """In its functional form, since the class imports torch's compiler, which takes seconds."""
    momenta: dict[torch.Tensor, torch.Tensor | None] = {}

    @torch.no_grad()
    def step(lr: float) -> None:
        gradients = {each: each.grad for each in parameters if each.grad is not None}
        buffers = [momenta.get(each) for each in gradients]
        sgd(
            list(gradients),
            list(gradients.values()),
            buffers,
            has_sparse_grad=any(gradient.is_sparse for gradient in gradients.values()),
            weight_decay=config.weight_decay,
            momentum=config.momentum,
            lr=lr,
            dampening=0,
            nesterov=False,
            maximize=False,
        )
        momenta.update(zip(gradients, buffers, strict=True))

    return step
