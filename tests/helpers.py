"""Oracles and small federations that several test files use."""

import numpy as np
import torch
from torch import nn

import sealfed
from sealfed.base import wire
from sealfed.runtime.simulation.federation import Simulation
from sealfed.runtime.study import prepare

PROTECTIONS = ["ckks", "secagg", "ckks-classic", "none"]

# Two ciphertexts at three digits to a lane, so wider digits are not to be had for free.
PACKED = 48_000


def exact_mean(arrays, weights):
    return np.average([np.asarray(array, np.float64) for array in arrays], 0, weights)


def relative_error(found, exact):
    return np.linalg.norm(np.asarray(found, np.float64) - exact) / np.linalg.norm(exact)


def encrypt_all(key, updates, weights, layout=None):
    layout = layout or sealfed.Layout.fit(updates, weights)
    uploads = [key.encrypt(u, layout, weight=w) for u, w in zip(updates, weights, strict=True)]
    return layout, uploads


def encrypted_mean(key, updates, weights):
    layout, uploads = encrypt_all(key, updates, weights)
    return key.decrypt(sealfed.add(uploads), layout)


def flip_bit(data, position):
    damaged = bytearray(data)
    damaged[position] ^= 1
    return bytes(damaged)


def blobs(names="abc", rows=24):
    """Sites with two classes that a line separates. Later sites have more training rows."""
    random = torch.Generator().manual_seed(0)

    def draw(count):
        inputs = torch.randn(count, 4, generator=random)
        return inputs, (inputs[:, 0] + inputs[:, 1] > 0).long()

    return {name: (draw(rows + 6 * index), draw(20)) for index, name in enumerate(names)}


def small_net():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


def config(method="fedavg", protection="ckks", rounds=2, **more):
    named = {"method": {"name": method}, "protection": {"name": protection}}
    return sealfed.Config(rounds=rounds, **named | more)


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def settled(settings, **given):
    """A study whose sites have agreed on their data."""
    return Simulation(prepare(settings, **given)).study


def load(path, model=None, **data):
    data = {"path": path, "test_share": 0, **data}
    return settled(config(protection="none", data=data, model={"name": model}))


def contents(study, part="train"):
    """For each site, its sorted (inputs, label) pairs, before scaling. A gap is None."""
    found = {}
    for name, site in study.sites.items():
        examples = getattr(site, part)
        inputs, targets = examples.batch(torch.arange(len(examples)))
        rows = [
            [None if x != x else round(x, 4) for x in row] for row in inputs.flatten(1).tolist()
        ]
        labels = [study.schema.labels[target] for target in targets]
        found[name] = sorted(zip(rows, labels, strict=True), key=str)
    return found


class Network(Simulation):
    """A simulation in which `fault(network, site, message)` gives each site's replies."""

    def __init__(self, settings, fault=None, **given):
        super().__init__(prepare(settings, **{"model": small_net, "sites": blobs()} | given))
        self.fault, self.round, self.seen = fault, 0, []

    def deliver(self, message, names):
        self.round = wire.unpack(message).header.get("round", self.round)
        self.seen.append(message)
        for name in names:
            for reply in (
                self.fault(self, name, message) if self.fault else [self.ask(name, message)]
            ):
                self.seen.append(reply)
                yield name, reply

    def ask(self, name, message):
        [(_, reply)] = self.pool.deliver(message, [name])
        return reply


def federated_mean(values, weights, protection="ckks", fault=None, rounds=1, **settings):
    """The mean of one update a site through the whole protocol, and the run that found it."""
    names, means = [f"s{index:04}" for index in range(len(values))], []

    def method(site):
        index = names.index(site.name)
        mean = yield sealfed.share(values[index], weights[index])
        means[:] = [mean]

    chosen = sealfed.Config(rounds=rounds, min_sites=2, protection={"name": protection, **settings})
    sites = dict.fromkeys(names, (blobs("a")["a"][0], None))
    result = Network(chosen, fault, sites=sites, method=method).run(0)
    return means[0], result
