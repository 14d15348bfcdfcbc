"""DP-SGD (Abadi et al. 2016) on Opacus: Poisson batches, clipped gradients and Gaussian noise."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from sealfed.config.settings import Config
from sealfed.data import generators
from sealfed.data.examples import Examples, FromDataset, InMemory
from sealfed.learning.dp import noise
from sealfed.learning.dp.account import Account
from sealfed.learning.dp.accountant import GradSampleModule, noise_for
from sealfed.learning.training import Parameters, Trainer

log = logging.getLogger(__name__)

# Opacus's hooks take the first axis for the examples and each example to be alone in it. That is
# certain for these. Any other model gets its examples one at a time, which is right for all.
_HOOKED = (nn.Sequential, nn.Linear, nn.Conv2d, nn.ReLU, nn.MaxPool2d, nn.Flatten)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MOST_VALUES = 2**25  # Of per-example gradients at once.

PerExample = Iterator[list[torch.Tensor]]
"""For a few examples at a time, each parameter's gradients, with the examples on the first axis."""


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
    at_once = max(1, _MOST_VALUES // sum(parameter.numel() for parameter in live))
    at_once = min(at_once, config.train.micro_batch_size or at_once)
    hooked = _supports_hooks(trainer) and len(live) == len(trainer.weights.parameters)
    not_finite = 0

    def step(_: int) -> None:
        nonlocal not_finite
        rows = (noise.uniform(size) < rate).nonzero()[:, 0]
        sums = [
            torch.zeros_like(p, dtype=torch.promote_types(p.dtype, torch.float32)) for p in live
        ]
        for found in (
            _by_hooks(trainer, examples, rows, live, at_once)
            if hooked
            else _one_by_one(trainer, examples, rows, live)
        ):
            not_finite += _add_clipped(sums, found, privacy.clip)
        for parameter, total in zip(live, sums, strict=True):
            total += noise.gaussian(total, multiplier * privacy.clip)
            parameter.grad = total.div_(batch).to(parameter.dtype)

    with ExitStack() as stack:
        stack.enter_context(generators.restored())
        if hooked:
            stack.callback(GradSampleModule(trainer.model, strict=False).to_standard_module)
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            # Opacus unfolds a convolution's inputs by their strides, as if they were contiguous.
            for layer in trainer.model.modules():
                if isinstance(layer, nn.Conv2d):
                    stack.enter_context(layer.register_forward_pre_hook(_contiguous))
        yield map(step, range(steps))
    if not_finite:
        log.warning(
            "%s: %d per-example gradient(s) were not finite, and counted as 0. "
            "Check its data for NaN and huge values, or lower train.lr.",
            *(account.site, not_finite),
        )


def _add_clipped(sums: Sequence[torch.Tensor], found: Sequence[torch.Tensor], clip: float) -> int:
    """Clip and add. Returns how many were dropped as not finite: NaN shows through any noise."""
    flat = [each.reshape(len(each), -1).to(to.dtype) for each, to in zip(found, sums, strict=True)]
    norms = torch.stack([each.norm(dim=1) for each in flat]).norm(dim=0)
    finite = norms.isfinite()
    if left_out := int((~finite).sum()):
        flat, norms = [each[finite] for each in flat], norms[finite]
    factors = (clip / norms).clamp(max=1)
    for total, each in zip(sums, flat, strict=True):
        total.add_((factors.to(each) @ each).view(total.shape))
    return left_out


def _one_by_one(
    trainer: Trainer, examples: Examples, rows: torch.Tensor, live: Sequence[nn.Parameter]
) -> PerExample:
    """Each example meets the model as the step found it, whatever the one before did to it."""
    snapshot = trainer.weights.snapshot()
    for row in _each_with_its_own_seed(trainer, rows):
        trainer.backward(examples, row)
        snapshot.restore()
        yield [(torch.zeros_like(p) if p.grad is None else p.grad.to_dense())[None] for p in live]


def _by_hooks(
    trainer: Trainer,
    examples: Examples,
    rows: torch.Tensor,
    live: Sequence[nn.Parameter],
    at_once: int,
) -> PerExample:
    for part in filter(len, rows.split(at_once)):
        if isinstance(examples, FromDataset):
            read = [examples.batch(row) for row in _each_with_its_own_seed(trainer, part)]
            batch = InMemory(*map(torch.cat, zip(*read, strict=True)))
        else:
            batch = InMemory(*examples.batch(part))
        # The mean loss is over the labels that are not ignored, which ties each row to the others.
        ignores = not batch.labels.is_floating_point() and bool((batch.labels < 0).any())
        for together in torch.arange(len(part)).split(1 if ignores else len(part)):
            trainer.backward(batch, together)
            yield [vars(parameter)["grad_sample"] for parameter in live]
            for parameter in live:
                vars(parameter)["grad_sample"] = None


def _each_with_its_own_seed(trainer: Trainer, rows: torch.Tensor) -> Iterator[torch.Tensor]:
    """With one random stream, adding an example would change the others' dropout."""
    for index, seed in enumerate(noise.seeds(len(rows))):
        trainer.seed(seed)
        yield rows[index : index + 1]
    # What is drawn next, as by a method's penalty, must not show how much the examples drew.
    trainer.seed(*noise.seeds(1))


def _supports_hooks(trainer: Trainer) -> bool:
    model = trainer.model
    layers = list(model.modules())
    parameters = [parameter for _, parameter in model.named_parameters(remove_duplicate=False)]
    return (
        trainer.loss_by_row
        and len(set(parameters)) == len(parameters)  # No layer is reused, and no weight tied.
        and not any(parameter._backward_hooks for parameter in parameters)
        and not any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS)
        and all(map(_is_plain, layers))
    )


def _is_plain(layer: nn.Module) -> bool:
    """Whether it runs torch's own code alone, in a way that Opacus's formulas follow."""
    own = {name for name, _ in layer.named_parameters(recurse=False)}
    return (
        type(layer) in _HOOKED
        and own <= ({"weight", "bias"} if isinstance(layer, nn.Linear | nn.Conv2d) else set())
        and "forward" not in vars(layer)
        and not any(getattr(layer, hooks) for hooks in _HOOKS)
        and not getattr(layer, "inplace", False)
        and getattr(layer, "start_dim", 1) == 1
        and getattr(layer, "padding_mode", "zeros") == "zeros"
    )


def _contiguous(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return inputs[0].contiguous()
