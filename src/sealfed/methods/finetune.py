"""FedFinetune: FedAvg, and then each site trains a copy of the final model a little more."""

from pydantic import PositiveFloat, PositiveInt

from sealfed.config.method_settings import MethodSettings
from sealfed.methods.base import Learner, Method
from sealfed.methods.fedavg import fedavg


class PersonalSettings(MethodSettings):
    personal_lr: PositiveFloat | None = None
    """The learning rate of the personal model. The default is `train.lr` × 0.3 for `ditto`, and ×
    0.1 for `finetune` and for the first pass of `finetune-cv`."""


class FinetuneSettings(PersonalSettings):
    finetune_epochs: PositiveInt = 2
    """For `finetune`, the epochs for which each site fine-tunes the final global model."""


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
