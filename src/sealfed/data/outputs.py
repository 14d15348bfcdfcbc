"""From a model's outputs to a table of predictions."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch


def classes(logits: torch.Tensor, labels: Sequence[Any]) -> pd.DataFrame:
    names = [f"probability_{label}" for label in labels]
    table = pd.DataFrame(logits.float().softmax(1)[:, : len(labels)].numpy(), columns=names)
    table.insert(0, "prediction", [labels[best] for best in table.to_numpy().argmax(1).tolist()])
    return table


def quantities(outputs: torch.Tensor, mean: float, std: float) -> pd.DataFrame:
    return pd.DataFrame({"prediction": outputs.double().reshape(-1).numpy() * std + mean})
