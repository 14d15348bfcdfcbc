"""Generating or classifying with a saved adapter."""

import numpy as np
import pandas as pd
import torch

from sealfed.config.settings import Config
from sealfed.data import predictions
from sealfed.data.schema import Schema
from sealfed.learning import training
from sealfed.learning.language import setup
from sealfed.learning.language.classifier import Classifier
from sealfed.learning.language.pretrained import BaseModelInfo
from sealfed.learning.language.tokens import Encoder


def predict(config: Config, schema: Schema, table: pd.DataFrame) -> pd.DataFrame:
    base = BaseModelInfo.open(config.model, training.device(config.train.device))
    encoder = Encoder(base.tokenizer, config.data, base.max_length)
    trainer = setup.load_trainer(config, base, schema)
    if isinstance(trainer, Classifier):
        passages = encoder.passages(table, np.zeros(len(table)))
        outputs = trainer.logits(passages, torch.arange(len(table)))
        if schema.target:
            return predictions.quantities(outputs, *schema.target)
        return predictions.classes(outputs, schema.labels or [])
    return pd.DataFrame({"prediction": trainer.generate(encoder.prompts(table))})
