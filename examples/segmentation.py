"""Segmentation scored by Dice: the loader, model, loss and metrics that segmentation.toml names.

Run this file to make up scans for three hospitals, in scans/ beside it.
"""

from pathlib import Path

import numpy as np
import torch
from torch import nn


class Scans(torch.utils.data.Dataset):
    """Reads a scan and its mask only when a batch needs them."""

    def __init__(self, folder, augment):
        self.files, self.augment = sorted(folder.glob("*.npz")), augment

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        with np.load(self.files[index]) as file:
            scan, mask = torch.tensor(file["scan"])[None], torch.tensor(file["mask"])[None].float()
        if self.augment and torch.rand(()) < 0.5:
            scan, mask = scan.flip(-1), mask.flip(-1)
        return scan, mask


def load(path):
    return Scans(path / "train", augment=True), Scans(path / "test", augment=False)


def build(width):
    return nn.Sequential(
        nn.Conv2d(1, width, 5, padding=2),
        nn.ReLU(),
        nn.Conv2d(width, width, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, 1, 1),
    )


def dice(found, masks):
    """For each image, twice the overlap divided by the two areas."""
    overlap, areas = (found * masks).flatten(1).sum(1), (found + masks).flatten(1).sum(1)
    return 2 * overlap / areas


def loss(outputs, masks):
    by_pixel = nn.functional.binary_cross_entropy_with_logits(outputs, masks)
    return by_pixel + 1 - dice(outputs.sigmoid(), masks).mean()


def metrics(outputs, masks):
    return {"dice": dice((outputs > 0).float(), masks)}


def make_up(folder):
    """Noisy images of one bright disc each. Every hospital's scanner has its own contrast."""
    random, (rows, columns) = np.random.default_rng(0), np.mgrid[:24, :24]
    for site, contrast in {"north": 1.0, "south": 1.4, "west": 1.8}.items():
        for part, count in {"train": 32, "test": 8}.items():
            (folder / site / part).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                (row, column), radius = random.uniform(6, 18, 2), random.uniform(3, 6)
                mask = np.hypot(rows - row, columns - column) < radius
                scan = np.float32(contrast * mask + random.normal(0, 0.6, mask.shape))
                np.savez(folder / site / part / f"{number:02}.npz", scan=scan, mask=mask)


if __name__ == "__main__":
    make_up(Path(__file__).with_name("scans"))
