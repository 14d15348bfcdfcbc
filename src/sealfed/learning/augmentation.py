"""Random changes to a batch of training images, drawn anew for each image."""

import math
from collections.abc import Collection

import torch
from torch import nn

_SMALLEST_CROP = 0.7  # Of each side.
_MOST_DEGREES = 15
_MOST_COLOUR = 0.2  # A share of the contrast, and standard deviations of brightness.


def applied(images: torch.Tensor, kinds: Collection[str]) -> torch.Tensor:
    """`images` are standardised, as (rows, channels, height, width)."""

    def draw(*shape: int) -> torch.Tensor:
        return 2 * torch.rand(len(images), *shape, device=images.device) - 1

    for kind, axis in (("flip", 3), ("vertical-flip", 2)):
        if kind in kinds:
            images = images.where(draw(1, 1, 1) < 0, images.flip(axis))
    if "crop" in kinds or "rotate" in kinds:
        side = 1 - draw().abs() * (1 - _SMALLEST_CROP if "crop" in kinds else 0)
        angle = draw() * math.radians(_MOST_DEGREES if "rotate" in kinds else 0)
        images = _resampled(images, side, angle, draw(2) * (1 - side[:, None]))
    if "colour" in kinds:
        mean = images.mean((1, 2, 3), keepdim=True)
        contrast, brightness = 1 + _MOST_COLOUR * draw(1, 1, 1), _MOST_COLOUR * draw(1, 1, 1)
        images = ((images - mean) * contrast + mean + brightness).to(images.dtype)
    return images


def _resampled(
    images: torch.Tensor, side: torch.Tensor, angle: torch.Tensor, centre: torch.Tensor
) -> torch.Tensor:
    """A turned window of each image, at the full size. Both axes run from -1 to 1."""
    cos, sin, aspect = side * angle.cos(), side * angle.sin(), images.shape[2] / images.shape[3]
    matrices = torch.stack([cos, -sin * aspect, centre[:, 0], sin / aspect, cos, centre[:, 1]], 1)
    grid = nn.functional.affine_grid(matrices.view(-1, 2, 3), list(images.shape), False)
    found = nn.functional.grid_sample(images.float(), grid, "bilinear", "reflection", False)
    return found.to(images.dtype)
