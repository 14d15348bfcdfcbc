"""The functional optimisers, against torch's classes."""

from copy import deepcopy

import torch
from helpers import blobs, same, small_net

from sealfed.config.settings import TrainConfig
from sealfed.learning import optimizers


def test_adamw_takes_the_steps_of_torchs_class():
    (inputs, targets), ours = blobs()["a"][0], small_net()
    theirs = deepcopy(ours)
    config = TrainConfig(optimizer="adamw", weight_decay=0.1)
    step = optimizers.build(config, list(ours.parameters()))
    oracle = torch.optim.AdamW(theirs.parameters(), weight_decay=0.1, fused=True)
    for lr in (0.1, 0.05, 0.01):
        for model in (ours, theirs):
            model.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            if lr == 0.05:
                model[0].bias.grad = None  # Its count of steps falls behind the others'.
        step(lr)
        oracle.param_groups[0]["lr"] = lr
        oracle.step()
    assert same(ours.state_dict(), theirs.state_dict())
