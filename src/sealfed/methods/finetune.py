"""FedFinetune: FedAvg, and then each site trains a copy of the final model a little more."""

from sealfed.methods.base import Learner, Method
from sealfed.methods.fedavg import fedavg


def finetune(site: Learner) -> None:
    # At the full rate, a site's few examples undo much of what the federation learnt.
    lr = site.settings.personal_lr or site.config.train.lr / 10
    site.personal = site.train(site.shared, epochs=site.settings.finetune_epochs, lr=lr)


METHOD = Method(fedavg, finish=finetune, last_epochs=lambda settings: settings.finetune_epochs)
