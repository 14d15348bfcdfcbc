"""FedFinetune: FedAvg, and then each site trains a copy of the final model a little more."""

from sealfed.methods.base import Learner, Method
from sealfed.methods.fedavg import fedavg


def finetune(site: Learner) -> None:
    site.personal = site.train(site.shared, epochs=site.settings.finetune_epochs)


METHOD = Method(fedavg, finish=finetune)
