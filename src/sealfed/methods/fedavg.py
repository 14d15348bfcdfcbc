"""FedAvg (McMahan et al. 2017): one model, the weighted mean of the sites' trained copies."""

from sealfed.methods.base import Learner, Method, Round


def fedavg(site: Learner) -> Round:
    trained = site.train(site.shared)
    site.shared = yield from site.average(trained)


METHOD = Method(fedavg)
