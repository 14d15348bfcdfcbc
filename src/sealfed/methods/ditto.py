"""Ditto (Li et al. 2021): FedAvg, and at each site a personal model drawn to the global one."""

from sealfed.methods.base import Learner, Method, Round


def ditto(site: Learner) -> Round:
    received = site.shared
    trained = site.train(received)
    site.personal = site.train(
        received | site.personal, anchor=received, pull=site.settings.lambda_
    )
    site.shared = yield from site.average(trained)


METHOD = Method(ditto)
