"""SCAFFOLD (Karimireddy et al. 2020, option II): control variates correct each site's drift.

The paper sums the changes of the models and those of the controls. When sites take different
numbers of steps, those are two equations in the same updates, which one site of three could solve
for the other two. So each update is scaled to the sites' mean number of steps, as in FedNova (Wang
et al. 2020), and one mean gives both changes. With equal steps, the result is the paper's.
"""

from typing import TYPE_CHECKING, Any

from sealfed.base.errors import ConfigError
from sealfed.methods.base import Learner, Method, Round
from sealfed.protection.requests import SumRequest

if TYPE_CHECKING:
    from sealfed.learning.training import Parameters

_CONTROL = "scaffold/control/"  # The paper's c in `shared`, and its c_i in `personal`.
_ALL_EXAMPLES = "scaffold/examples"


def begin(site: Learner) -> Round:
    import torch

    if site.config.train.optimizer != "sgd" or site.config.train.momentum:
        raise ConfigError(
            "scaffold reads a site's mean gradient from its update, which holds only for plain "
            'SGD. Set train.optimizer = "sgd" and train.momentum = 0.'
        )
    [examples], _ = yield SumRequest([site.examples])
    site.shared[_ALL_EXAMPLES] = torch.tensor(round(examples))
    for name in site.trainer.weights.parameters:
        site.shared[_CONTROL + name] = torch.zeros_like(site.shared[name])


def scaffold(site: Learner) -> Round:
    start, names = site.shared, list(site.trainer.weights.parameters)
    correction = {n: start[_CONTROL + n] - site.personal.get(_CONTROL + n, 0) for n in names}

    def linear_term(live: "Parameters") -> Any:
        return sum((correction[name].to(each) * each).sum() for name, each in live.items())

    trained, lr_sum = site.train(start, penalty=linear_term), site.lr_sum()
    (examples, weighted), _ = yield SumRequest([site.examples, site.examples * lr_sum])
    mean_lr_sum = weighted / examples
    for name in names:
        gradient = (start[name] - trained[name]) / lr_sum
        site.personal[_CONTROL + name] = gradient - correction[name]
        trained[name] = start[name] - mean_lr_sum * gradient

    mean = yield from site.mean(trained)
    site.shared = site.server_step(mean)
    # c is the sites' controls, weighted by their share of all examples. Late joiners can add some.
    counted = int(start[_ALL_EXAMPLES])
    total = max(counted, round(examples))
    site.shared[_ALL_EXAMPLES] = start[_ALL_EXAMPLES].new_tensor(total)
    for name in names:
        control, gradient = start[_CONTROL + name], (start[name] - mean[name]) * (1 / mean_lr_sum)
        change = examples / total * (gradient - control)
        site.shared[_CONTROL + name] = counted / total * control + change


METHOD = Method(scaffold, begin=begin)
