"""FedFinetune: FedAvg, and then each site trains a copy of the final model a little more."""

from pydantic import PositiveFloat, PositiveInt

from sealfed.config.method_settings import MethodSettings
from sealfed.methods.base import Learner, Method
from sealfed.methods.fedavg import fedavg


class PersonalSettings(MethodSettings):
    personal_lr: PositiveFloat | None = None


class FinetuneSettings(PersonalSettings):
    finetune_epochs: PositiveInt = 2


def finetune(site: Learner) -> None:
    # At the full rate, a site's few examples undo much of what the federation learnt.
    lr = site.settings.personal_lr or site.config.train.lr / 10
    site.personal = site.train(site.shared, epochs=site.settings.finetune_epochs, lr=lr)


METHOD = Method(
    fedavg,
    finish=finetune,
    last_epochs=lambda settings: settings.finetune_epochs,
    settings=FinetuneSettings,
)
