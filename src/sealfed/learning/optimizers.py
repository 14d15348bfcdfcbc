"""One step of torch's SGD or AdamW, at a given learning rate."""

from collections.abc import Callable, Collection

import torch
from torch import nn
from torch.optim.sgd import sgd

from sealfed.config.settings import TrainConfig

OptimizerStep = Callable[[float], None]


def build(
    config: TrainConfig, parameters: list[nn.Parameter], head: Collection[nn.Parameter] = ()
) -> OptimizerStep:
    """Under AdamW, the parameters in `head` start from train.head_lr in place of train.lr."""
    if config.optimizer == "adamw":
        return _adamw(config, parameters, set(head))
    return _sgd(config, parameters)


def _adamw(
    config: TrainConfig, parameters: list[nn.Parameter], head: set[nn.Parameter]
) -> OptimizerStep:
    groups = [
        {"params": [each for each in parameters if (each in head) == is_head], "factor": factor}
        for is_head, factor in ((False, 1), (True, (config.head_lr or config.lr) / config.lr))
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=True)

    def step(lr: float) -> None:
        for group in optimizer.param_groups:
            group["lr"] = lr * group["factor"]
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
