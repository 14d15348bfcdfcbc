"""A model and a method of your own. custom.toml names both."""

import math

from torch import nn


def small_net(shape, classes):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(shape), 64), nn.Tanh(), nn.Linear(64, classes)
    )


def fedprox(site):
    """FedAvg in which local training is drawn back to the global model."""
    trained = site.train(site.shared, anchor=site.shared, pull=site.settings.options["mu"])
    site.shared = yield from site.average(trained)
