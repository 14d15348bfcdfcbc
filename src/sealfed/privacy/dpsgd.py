"""DP-SGD (Abadi et al. 2016) on Opacus: Poisson batches, clipped gradients and Gaussian noise."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from sealfed.config import Config
from sealfed.data.examples import Examples
from sealfed.privacy import noise
from sealfed.privacy.account import Account
from sealfed.privacy.accountant import DPOptimizer, GradSampleModule, noise_for
from sealfed.training import Parameters, Trainer

log = logging.getLogger(__name__)

# Opacus's hooks take the first axis for the examples and each example to be alone in it. That is
# certain for these. Any other model gets its examples one at a time, which is right for all.
_HOOKED = (nn.Sequential, nn.Linear, nn.Conv2d, nn.ReLU, nn.MaxPool2d, nn.Flatten)
_MOST_VALUES = 2**25  # Of per-example gradients at once.


@contextmanager
def gradients(
    config: Config,
    account: Account,
    trainer: Trainer,
    examples: Examples,
    parameters: Parameters,
    steps: int,
) -> Iterator[Iterator[None]]:
    privacy, size = config.privacy, len(examples)
    batch = min(config.train.batch_size, size)
    rate, multiplier = batch / size, privacy.noise or 0.0
    if privacy.epsilon:
        multiplier = noise_for(
            privacy.epsilon, privacy.delta, rate, account.steps_planned, account.on_statistics
        )
        if (left := max(0, account.steps_planned - account.steps_taken)) < steps:
            log.warning("%s has spent privacy.epsilon, and trains no further.", account.site)
            steps = left
    account.spend(multiplier, rate, steps)

    live = list(parameters.values())
    clipper = DPOptimizer(
        torch.optim.SGD(live),
        noise_multiplier=multiplier,
        max_grad_norm=privacy.clip,
        expected_batch_size=batch,
    )
    at_once = max(1, _MOST_VALUES // sum(parameter.numel() for parameter in live))
    at_once = min(at_once, config.train.micro_batch_size or at_once)
    hooked = _suits_hooks(trainer) and len(live) == len(trainer.weights.parameters)

    def step(_: int) -> None:
        clipper.zero_grad(set_to_none=True)
        rows = (noise.uniform(size) < rate).nonzero()[:, 0]
        for part in filter(len, rows.split(at_once if hooked else 1)):
            trainer.backward(examples, part)
            if not hooked:
                for parameter in live:
                    own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                    parameter.grad_sample = own[None]  # type: ignore[attr-defined]
            clipper.clip_and_accumulate()
            for parameter in live:
                parameter.grad_sample = None  # type: ignore[attr-defined]
        for parameter in live:
            noisy = torch.empty_like(parameter)
            noisy.copy_(noise.gaussian(parameter, multiplier * privacy.clip))
            if len(rows):
                noisy += parameter.summed_grad  # type: ignore[attr-defined]
            parameter.grad = noisy.div_(batch)

    with ExitStack() as stack:
        if hooked:
            stack.callback(GradSampleModule(trainer.model).to_standard_module)
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            # Opacus unfolds a convolution's inputs by their strides, as if they were contiguous.
            for layer in trainer.model.modules():
                if isinstance(layer, nn.Conv2d):
                    stack.enter_context(layer.register_forward_pre_hook(_contiguous))
        yield map(step, range(steps))


def _suits_hooks(trainer: Trainer) -> bool:
    return trainer.loss_by_row and all(
        type(layer) in _HOOKED
        and not getattr(layer, "inplace", False)
        and getattr(layer, "start_dim", 1) == 1
        for layer in trainer.model.modules()
    )


def _contiguous(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return inputs[0].contiguous()
