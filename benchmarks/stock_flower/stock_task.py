"""sealfed's `cnn` and an epoch of SGD, in torch alone."""

import numpy as np
import torch
from torch import nn


def cnn(weights):
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 62)),
    )
    tensors = (torch.tensor(each, dtype=torch.float32) for each in weights)
    model.load_state_dict(dict(zip(model.state_dict(), tensors, strict=True)))
    return model.to(memory_format=torch.channels_last)


def train(weights, data, batch_size, lr):
    """The step is written out, since torch.optim's classes take a second to import."""
    model, (images, labels) = cnn(weights), rows(data, "train")
    for batch in torch.randperm(len(labels)).split(batch_size):
        model.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        for parameter in model.parameters():
            parameter.data.sub_(parameter.grad, alpha=lr)
    return [each.contiguous().numpy() for each in model.state_dict().values()], len(labels)


@torch.no_grad()
def score(weights, data):
    images, labels = rows(data, "test")
    return (cnn(weights)(images).argmax(1) == labels).float().mean().item(), len(labels)


def rows(data, part):
    return map(torch.from_numpy, np.load(f"{data}-{part}.npz").values())
