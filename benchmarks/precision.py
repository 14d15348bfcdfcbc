"""The error of a round's encrypted update against plaintext, through the whole protocol.

    python benchmarks/precision.py

The model is float64, so that storing its weights adds no rounding to what is measured.
"""

import torch
from sklearn.datasets import load_digits
from torch.nn.utils import parameters_to_vector

import sealfed
from sealfed.learning.models import mlp

RATES = [1e-6, 1e-4, 1e-2, 1.0]


def update(model, sites, lr, protection):
    config = {"rounds": 1, "method": {"name": "fedavg"}, "train": {"lr": lr, "steps": 3}}
    result = sealfed.run(config | {"protection": {"name": protection}}, model=model, sites=sites)
    before, after = (parameters_to_vector(m.parameters()).detach() for m in (model, result.model()))
    return after - before


if __name__ == "__main__":
    torch.manual_seed(0)
    model = mlp((64,), 10).double()
    inputs, labels = map(torch.tensor, load_digits(return_X_y=True))
    print("| Sites |", " | ".join(f"lr {lr:g}" for lr in RATES), "|")
    print("|--:|" + "--:|" * len(RATES))
    for count in (2, 20, 100, 1000):
        sites = {str(i): ((inputs[i::count] / 16, labels[i::count]), None) for i in range(count)}
        errors = []
        for lr in RATES:
            found, exact = (update(model, sites, lr, name) for name in ("ckks", "none"))
            errors.append(f"{(found - exact).norm() / exact.norm():.4%}")
        print(f"| {count:,} |", " | ".join(errors), "|", flush=True)
