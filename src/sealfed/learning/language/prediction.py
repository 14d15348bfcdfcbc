"""Generating or classifying with a saved adapter, or merging it into its base model."""

from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers

from sealfed.config.settings import Config
from sealfed.data import predictions
from sealfed.data.schema import Schema
from sealfed.learning.language import setup
from sealfed.learning.language.base_model import BaseModelInfo
from sealfed.learning.language.classifier import Classifier
from sealfed.learning.language.generator import TextGenerator
from sealfed.learning.language.tokens import Encoder
from sealfed.learning.pretrained import merging


def predict(config: Config, schema: Schema, table: pd.DataFrame) -> pd.DataFrame:
    base = BaseModelInfo.open(config)
    encoder = Encoder(base.tokenizer, config.data, base.max_length)
    trainer = setup.load_trainer(config, base, schema)
    if isinstance(trainer, Classifier):
        passages = encoder.passages(table, np.zeros(len(table)))
        outputs = trainer.logits(passages, torch.arange(len(table)))
        if schema.target:
            return predictions.quantities(outputs, *schema.target)
        return predictions.classes(outputs, schema.labels or [])
    return pd.DataFrame({"prediction": trainer.generate(encoder.prompts(table))})


def merged(config: Config, schema: Schema) -> tuple[Any, BaseModelInfo]:
    base = BaseModelInfo.open(config.updated("model", quantization="none"))
    trainer = setup.load_trainer(config, base, schema)
    model = merging.merged(trainer.adapter, config, schema.classes)
    if isinstance(trainer, TextGenerator):
        model.generation_config = transformers.GenerationConfig(
            eos_token_id=trainer.stops[0] or None, pad_token_id=base.pad
        )
    else:
        merging.name_outputs(model, schema)
    return model.to(base.source.dtype), base
