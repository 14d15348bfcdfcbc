"""FedAvgM (Hsu et al. 2019), FedAdam and FedYogi (Reddi et al. 2021), as Flower computes them.

The server cannot read the mean change, so every site takes the step, and the optimiser's state is
part of the global state. All sites must get the same bits on any processor. NumPy's sums, products
and square roots are correctly rounded, which torch's fused kernels and `pow` are not.
"""

import math
from collections.abc import Iterable

import numpy as np

from sealfed.base.arrays import Tensors
from sealfed.config.method_settings import MethodSettings

_FIRST, _SECOND = "server_optimizer/m/", "server_optimizer/v/"
_DEFAULT_LR = {"none": 1.0, "momentum": 1.0, "adam": 0.03, "yogi": 0.03}


def step(
    settings: MethodSettings, number: int, shared: Tensors, mean: Tensors, names: Iterable[str]
) -> Tensors:
    """The global state after round `number`. Tensors outside `names` become their `mean`."""
    import torch

    kind, beta1, beta2 = settings.server_optimizer, settings.server_momentum, settings.server_beta2
    lr = settings.server_lr or _DEFAULT_LR[kind]
    if beta1 is None:  # Plain momentum lengthens the step by 1 / (1 - β), and 0.9 overshoots.
        beta1 = 0.7 if kind == "momentum" else 0.9
    if kind == "none" and lr == 1:
        return shared | mean
    if kind == "adam":  # Flower's bias correction, which counts the first round as step 2.
        power1, power2 = (math.prod([beta] * (number + 1)) for beta in (beta1, beta2))
        lr *= math.sqrt(1 - power2) / (1 - power1)
    new = {}
    for name in names:
        old = shared[name].numpy(force=True)
        change = mean[name].numpy(force=True) - old
        m, v = (np.asarray(shared.get(key + name, old.dtype.type(0))) for key in (_FIRST, _SECOND))
        if kind == "momentum":
            change = new[_FIRST + name] = beta1 * m + change
        elif kind != "none":
            square = change * change
            m = beta1 * m + (1 - beta1) * change
            v = v + (1 - beta2) * (square - v if kind == "adam" else square * np.sign(square - v))
            new[_FIRST + name], new[_SECOND + name] = m, v
            change = m / (np.sqrt(v) + settings.server_tau)
        new[name] = old + lr * change
    return shared | mean | {name: torch.as_tensor(values) for name, values in new.items()}
