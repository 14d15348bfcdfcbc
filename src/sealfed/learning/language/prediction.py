"""Writing or classifying with a saved adapter."""

import numpy as np
import pandas as pd
import torch

from sealfed.config.settings import Config
from sealfed.data import predictions
from sealfed.data.schema import Schema
from sealfed.learning import training
from sealfed.learning.language import setup
from sealfed.learning.language.classifier import Classifier
from sealfed.learning.language.pretrained import Base
from sealfed.learning.language.tokens import Encoder


def predict(config: Config, schema: Schema, table: pd.DataFrame) -> pd.DataFrame:
    base = Base.open(config.model, training.device(config.train.device))
    encoder = Encoder(base.tokenizer, config.data, base.max_length)
    tuner = setup.load_tuner(config, base, schema)
    if isinstance(tuner, Classifier):
        passages = encoder.passages(table, np.zeros(len(table)))
        return predictions.classes(
            tuner.logits(passages, torch.arange(len(table))), schema.labels or []
        )
    return pd.DataFrame({"prediction": tuner.write(encoder.prompts(table))})
