"""One step of torch's SGD or AdamW, at a given learning rate.

Both are in their functional form, since the classes import torch's compiler, which takes seconds.
"""

from collections.abc import Callable, Collection

import torch
from torch import nn
from torch.optim.adamw import adamw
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
    means = {each: torch.zeros_like(each) for each in parameters}
    squares = {each: torch.zeros_like(each) for each in parameters}
    steps = {each: each.new_zeros((), dtype=torch.float32) for each in parameters}

    @torch.no_grad()
    def step(lr: float) -> None:
        for is_head, factor in ((False, 1), (True, (config.head_lr or config.lr) / config.lr)):
            group = (each for each in parameters if (each in head) == is_head)
            gradients = {each: each.grad for each in group if each.grad is not None}
            adamw(
                list(gradients),
                list(gradients.values()),
                [means[each] for each in gradients],
                [squares[each] for each in gradients],
                [],
                [steps[each] for each in gradients],
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=lr * factor,
                weight_decay=config.weight_decay,
                eps=1e-8,
                maximize=False,
            )

    return step


def _sgd(config: TrainConfig, parameters: list[nn.Parameter]) -> OptimizerStep:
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
