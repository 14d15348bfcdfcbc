"""From a model's outputs to a table of predictions."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch


def classes(logits: torch.Tensor, labels: Sequence[Any]) -> pd.DataFrame:
    names = [f"probability_{label}" for label in labels]
    table = pd.DataFrame(logits.float().softmax(1).numpy(), columns=names)
    table.insert(0, "prediction", [labels[best] for best in logits.argmax(1).tolist()])
    return table
