"""Sites whose examples are in files: a table, images or text, with a label."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from sealfed.base.arrays import Tensors
from sealfed.base.errors import ConfigError, DataError
from sealfed.base.wording import loosely
from sealfed.config.registry import TEXT_MODELS
from sealfed.config.settings import Config, DataConfig
from sealfed.data import images, partition
from sealfed.data.agreement import secure_sums
from sealfed.data.agreement.budget import Budget
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.cells import Column
from sealfed.data.examples import SiteData, TableSubset
from sealfed.data.hashed_text import TextInputs
from sealfed.data.images import ImageInputs
from sealfed.data.python_tables import PythonTables
from sealfed.data.readers import sources
from sealfed.data.schema import Schema
from sealfed.data.tables import TabularInputs
from sealfed.data.targets import Targets

# The settings needed to read new rows the way the training rows were read.
READING = {"columns", "rename", "label", "missing", "categories", "decimal", "encoding", "images"}
READING |= {"labels"}
UNSEEN_LABEL = "a label that no training row has"

InputEncoder = TabularInputs | ImageInputs | TextInputs

_CELEBA_SIZE, _SENT140_WORDS, _WORDS = 84, 25, 128


class FileData:
    """Reads data.path and divides it among the sites. A deployed site passes its name as `own`."""

    needs_label = True

    def __init__(
        self, config: Config, own: str | None = None, given: PythonTables | None = None
    ) -> None:
        data, label = config.data, config.data.label_column
        named = [*(data.features or ()), *(data.ignore or ()), *(data.categories or ())]
        named += [*data.levels, *data.ranges, *(data.text or ())]
        if isinstance(data.missing, dict):
            named += set(data.missing) - {"*"}
        named += filter(None, [data.time])
        tables = given.read([label, *named]) if given else partition.read(data, [label, *named])
        has_label = self.needs_label or bool(data.label) or label in tables[0].rows
        sources.require(tables[0].rows, [label, *named] if has_label else named)
        self.pool = partition.divide(tables, config, label if has_label else None, own)
        self.names, self.left_out = list(self.pool.sites), self.pool.left_out
        table = self.pool.table
        roles = {label, data.site, tables[0].site_column, data.group, *(data.ignore or ())}
        if clash := {label, *(data.ignore or ())}.intersection(data.features or ()):
            raise ConfigError(
                f'data.features names "{min(clash)}", which is the label or is ignored.'
            )
        self._candidates = data.features or [name for name in table if name not in roles]
        self._inputs = self._encoder(config)
        self.terms: dict[str, Any] = {"the kind of input": self._inputs.kind}
        if isinstance(self._inputs, TabularInputs):
            self.terms |= {f'the column "{loosely(name)}"': "present" for name in self._candidates}
        self._targets = Targets(table[label] if has_label else pd.Series(0, table.index), data)
        self._reading = data.model_dump(include=READING, exclude_defaults=True)

    @property
    def is_table(self) -> bool:
        return isinstance(self._inputs, TabularInputs)

    def size(self, name: str) -> int:
        return len(self.pool.sites[name][0])

    def digest(self, name: str) -> str:
        return self.pool.digest(name, [*self._inputs.names, self._targets.name])

    def disclosed(self) -> dict[str, list[str]]:
        """For each column, the values that were sent to other sites."""
        found = dict(self._inputs.disclosed) if isinstance(self._inputs, TabularInputs) else {}
        found[self._targets.name] = self._targets.disclosed
        return {name: sorted(values) for name, values in found.items() if values}

    def agree(self, name: str, budget: Budget | None) -> Summing[tuple[Schema, Tensors]]:
        # The labels take fewer sums, so a site with other labels stops before it offers a category.
        site, tabular = self.pool.site_rows(name), isinstance(self._inputs, TabularInputs)
        label, (inputs, scale) = yield from secure_sums.together(
            self._targets.agree(site, budget, tabular=tabular),
            self._inputs.agree(site, budget),
            budget,
        )
        return Schema(**inputs, **label), scale

    def described(self, schema: Schema) -> Schema:
        """Add what only this process knows: its reading options, spellings and unused columns."""
        # Sites may spell a column's name in their own ways.
        spellings = {loosely(name): name for name in self._candidates}
        own = {
            n: n if n in self.pool.table else spellings.get(loosely(n), n)
            for n in schema.features or ()
        }
        columns = [replace(feature, name=own[feature.name]) for feature in schema.columns]
        features = list(own.values()) if columns else self._inputs.names
        schema = replace(schema, columns=columns, features=features, label=self._targets.name)
        others = dict.fromkeys(self._candidates, f"the input is the {schema.kind}")
        unused = {name: why for name, why in others.items() if name not in (schema.features or ())}
        return replace(schema, unused=unused | schema.unused, reading=self._reading)

    def examples(self, schema: Schema) -> dict[str, SiteData]:
        inputs, (targets, known) = self._inputs.encoded(schema), self._targets.encoded(schema)
        self._targets.check(schema, self.pool.sites)
        if isinstance(self._inputs, TabularInputs):
            self._inputs.check(schema, self.pool.sites)
        self.left_out[UNSEEN_LABEL] = int(np.count_nonzero(~known))
        sites, pool = {}, self.pool
        for name, parts in pool.sites.items():
            train, test = (
                TableSubset(inputs, targets, torch.from_numpy(r[known[r]])) for r in parts
            )
            sites[name] = SiteData(train, test, pool.group_numbers(train.rows))
        return sites

    def _encoder(self, config: Config) -> InputEncoder:
        return _inputs(self.pool.table, self._candidates, config)


def inputs_for(schema: Schema, table: pd.DataFrame, config: DataConfig) -> InputEncoder:
    """New rows, as inputs of the kind that a model was trained on."""
    names = schema.features or []
    if schema.kind == "image":
        return ImageInputs(table[names[0]], config.images, None)
    if schema.kind == "text":
        return TextInputs(table[names[0]], schema.shape[0], schema.vocabulary or 0)
    return TabularInputs(table, names, config)


def _inputs(table: pd.DataFrame, names: list[str], config: Config) -> InputEncoder:
    data, model = config.data, config.model.name
    if not names:
        raise DataError("The data has no column to learn from, beside the label and the site.")
    text_columns = [
        n for n in names if n.lower() in ("text", "sentence") and not Column(table[n]).all_numeric
    ]
    wants_text = model in TEXT_MODELS or (model is None and text_columns and not data.features)
    if data.text or wants_text:
        chosen = data.text or text_columns[:1] or names
        if len(chosen) != 1:
            raise ConfigError("This model reads one column of text. Name it in data.text.")
        length = config.model.max_length or (_SENT140_WORDS if model == "leaf-sent140" else _WORDS)
        return TextInputs(table[chosen[0]], length, config.model.vocabulary)

    def holds_images(name: str) -> bool:
        return images.holds_images(
            table[name], data.images, assume_paths=name == "image" or len(names) == 1
        )

    image_columns = list(filter(holds_images, names))
    if len(image_columns) > 1:
        raise DataError(f"The columns {image_columns} all hold images. Name one in data.features.")
    if image_columns:
        size = data.image_size or ([_CELEBA_SIZE] if model == "leaf-celeba" else None)
        return ImageInputs(table[image_columns[0]], data.images, size)
    return TabularInputs(table, names, data)
