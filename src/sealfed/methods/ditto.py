"""Ditto (Li et al. 2021): FedAvg, and at each site a personal model with a proximal term."""

from pydantic import Field, NonNegativeFloat

from sealfed.methods.base import Learner, Method, Round, if_never_sampled
from sealfed.methods.finetune import PersonalSettings


class DittoSettings(PersonalSettings):
    lambda_: NonNegativeFloat = Field(default=2.0, alias="lambda")
    """For `ditto`, the weight λ of the term that keeps a personal model near the global one."""


def ditto(site: Learner) -> Round:
    trained = site.train(site.shared)
    personalise(site)
    site.shared = yield from site.average(trained)


def personalise(site: Learner) -> None:
    start, settings = site.personal or site.shared, site.settings
    # Nothing averages away the noise of a personal model's steps, so they are smaller.
    lr = settings.personal_lr or 0.3 * site.config.train.lr
    site.personal = site.train(start, lr=lr, anchor=site.shared, pull=settings.lambda_)


METHOD = Method(ditto, finish=if_never_sampled(personalise), trainings=2, settings=DittoSettings)
