"""The loss of a model for which the user names none. Outputs are taken to be logits."""

from typing import Any

import torch
from torch import nn

from sealfed.base.errors import ConfigError

IGNORED = -100  # The label that torch's cross-entropy skips.


def default(outputs: Any, targets: Any) -> torch.Tensor:
    """Cross-entropy, or its binary form if there is one output for each yes-or-no target.

    The shapes and types choose, and never the values, so that all sites use the same loss.
    """
    if not (isinstance(outputs, torch.Tensor) and isinstance(targets, torch.Tensor)):
        raise _request("The outputs or the targets are not one tensor")
    has_one_output = outputs.ndim == 1 or outputs.shape[1] == 1
    are_floats = targets.is_floating_point()
    if outputs.numel() == targets.numel() and (has_one_output or not are_floats):
        return _binary(outputs.reshape(targets.shape), targets)
    if are_floats and outputs.shape == targets.shape and not _are_probabilities(targets):
        raise _request("The targets are neither class numbers nor probabilities that add up to 1")
    return nn.functional.cross_entropy(outputs, targets)


def huber(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """With squared errors, plain SGD diverges on the outliers that real tables have."""
    return nn.functional.huber_loss(outputs.reshape(targets.shape), targets)


def are_all_ignored(targets: Any) -> bool:
    """The mean loss of such a batch is NaN, though its gradient is 0."""
    is_whole = isinstance(targets, torch.Tensor) and not targets.is_floating_point()
    return is_whole and bool((targets == IGNORED).all())


def reads_logits(loss: object) -> bool:
    """Whether this loss is known to take a single output as the log-odds of class 1."""
    known = (default, nn.functional.binary_cross_entropy_with_logits)
    return loss in known or isinstance(loss, nn.BCEWithLogitsLoss)


def require_logit(model: nn.Module) -> None:
    while isinstance(model, nn.Sequential):
        model = model[-1]
    if isinstance(model, nn.Sigmoid):
        raise ConfigError(
            "A classifier's single output is taken to be a logit, but this model ends in a "
            "sigmoid. Remove that, and use the built-in loss or nn.BCEWithLogitsLoss()."
        )


def two_classes(outputs: torch.Tensor) -> torch.Tensor:
    """A single logit a row becomes two, of the same probabilities. More are left as they are."""
    if outputs.shape[1:].numel() != 1:
        return outputs
    return nn.functional.pad(outputs.reshape(-1, 1), (1, 0))


def _binary(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    kept = torch.ones_like(targets).bool() if targets.is_floating_point() else targets != IGNORED
    if ((targets != 0) & (targets != 1) & kept).any():
        raise _request("The model has one output for each target, but those are not all 0 or 1")
    each = nn.functional.binary_cross_entropy_with_logits(
        logits[kept], targets[kept].to(logits.dtype), reduction="sum"
    )
    return each / kept.sum().clamp(min=1)


def _are_probabilities(targets: torch.Tensor) -> bool:
    return bool((targets >= 0).all() and ((targets.float().sum(1) - 1).abs() < 0.02).all())


def _request(cause: str) -> ConfigError:
    return ConfigError(
        f"{cause}, so no built-in loss fits. Name one in train.loss, or pass loss=: "
        "nn.BCEWithLogitsLoss() for several labels at once, or nn.MSELoss() for quantities."
    )
