"""Each site's passages, from files or from tables given in Python."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sealfed.base.arrays import Tensors
from sealfed.base.errors import ConfigError, DataError
from sealfed.base.wording import at
from sealfed.config.settings import Config, DataConfig
from sealfed.data import partition, targets
from sealfed.data.agreement.budget import Budget
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.examples import SiteData
from sealfed.data.file_data import READING, UNSEEN_LABEL
from sealfed.data.partition import Partition, Parts
from sealfed.data.readers import sources
from sealfed.data.schema import Schema
from sealfed.learning.language import forms
from sealfed.learning.language.base_model import BaseModelInfo
from sealfed.learning.language.tokens import Encoder

log = logging.getLogger(__name__)

_FORM_KEYS = (*forms.KEYS, "chat")


class Corpus:
    def __init__(self, config: Config, given: Mapping[str, Any] | None, own: str | None) -> None:
        self._config, data = config, config.data
        site_column = None
        if given is None:
            tables = partition.read(data, forms.expected(data), as_text=True)
            self.form, site_column = forms.resolved(data, tables[0].rows), tables[0].site_column
            self._pool = partition.divide(tables, config, self.form.label, own)
        else:
            self._pool = _from_python(given, forms.expected(data))
            self.form = forms.resolved(data, self._pool.table)
        if data.task == "regression" and not self.form.label:
            raise ConfigError('data.task is "regression". Name the quantity in data.label.')
        _leave_out_empty_rows(self._pool, self.form)
        for name, place in forms.doubtful_nulls(self.form, self._pool.table):
            log.warning(
                '%s: column "%s" has an object with a null, which is learnt. Parquet and Datasets '
                "also put one for each key that only other rows have. If this is such a null, "
                "store the column as JSON text.",
                *(at(place), name),
            )
        columns = self._pool.table.columns
        self._used = [*forms.needed(self.form), *forms.optional(self.form, columns)]
        roles = {*self._used, data.site, site_column, data.group, *(data.ignore or ())}
        self._unused = [name for name in columns if name not in roles]
        self.names, self.left_out = list(self._pool.sites), self._pool.left_out
        self.terms: dict[str, Any] = {
            "the form of the text": [key for key in _FORM_KEYS if getattr(self.form, key)]
        }
        self._targets = None
        if label := self.form.label:
            labels = self._pool.table[label]
            if given is not None and (labels := targets.merged(labels, data)).hasnans:
                raise DataError(f"{labels.index[labels.isna()][0][0]} has a row with no label.")
            self._targets = targets.Targets(labels, data)

    @cached_property
    def base(self) -> BaseModelInfo:
        return BaseModelInfo.open(self._config)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.base.tokenizer, self.form, self.base.max_length)

    def size(self, name: str) -> int:
        return len(self._pool.sites[name][0])

    def digest(self, name: str) -> str:
        return self._pool.digest(name, self._used)

    def disclosed(self) -> dict[str, list[str]]:
        if self._targets and self._targets.disclosed:
            return {self._targets.name: sorted(self._targets.disclosed)}
        return {}

    def agree(self, name: str, budget: Budget | None) -> Summing[tuple[Schema, Tensors]]:
        label: dict[str, Any] = {"classes": None}
        if self._targets:
            label = yield from self._targets.agree(
                self._pool.site_rows(name), budget, tabular=False
            )
        return Schema((), kind="language", **label), {}

    def described(self, schema: Schema) -> Schema:
        config = self._config
        settings = {
            "model": self.base.source.as_settings(config) | {"max_length": self.base.max_length},
            "eval": {"max_new_tokens": config.eval.max_new_tokens},
        }
        reading = self.form.model_dump(
            include={*_FORM_KEYS, *READING, "ignore"}, exclude_defaults=True
        )
        features = forms.needed(self.form, without=["response", "label"])
        keys = " or ".join(f"data.{key}" for key in forms.KEYS if getattr(self.form, key))
        unused = dict.fromkeys(self._unused, f"not in {keys}")
        return replace(schema, features=features, language=settings, reading=reading, unused=unused)

    def examples(self, schema: Schema) -> dict[str, SiteData]:
        table, sites = self._pool.table, {}
        labels, is_known = np.zeros(len(table)), np.ones(len(table), bool)
        if self._targets:
            self._targets.check(schema, self._pool.sites)
            encoded, is_known = self._targets.encoded(schema)
            labels = encoded.numpy().ravel()
        self.left_out[UNSEEN_LABEL] = 0
        for name, parts in self._pool.sites.items():
            known = [rows[is_known[rows]] for rows in parts]
            self.left_out[UNSEEN_LABEL] += sum(map(len, parts)) - sum(map(len, known))
            train, test = (self.encoder.passages(table.iloc[rows], labels[rows]) for rows in known)
            sites[name] = SiteData(train, test)
            if cut := sum(row.cut for part in (train, test) for row in part.rows):
                log.warning(
                    "%s: %d of %d examples were cut to fit model.max_length.",
                    *(name, cut, len(train) + len(test)),
                )
        return sites


def _leave_out_empty_rows(pool: Partition, form: DataConfig) -> None:
    for reason, is_empty in forms.empty_rows(form, pool.table).items():
        pool.left_out[reason] += int(is_empty.sum())
        for name, (train, test) in pool.sites.items():
            if is_empty[train].all():
                raise DataError(
                    f'Site "{name}" has nothing to learn: every training row has {reason}, '
                    f"starting with {at(pool.table.index[train[0]])}."
                )
            pool.sites[name] = train[~is_empty[train]], test[~is_empty[test]]


def _from_python(given: Mapping[str, Any], expected: list[str]) -> Partition:
    tables: dict[str, pd.DataFrame] = {}
    sites: Parts = {}
    start = 0
    for name, pair in given.items():
        try:
            train, test = (sources.from_python(rows, as_text=True) for rows in pair)
        except (TypeError, ValueError) as error:
            raise DataError(
                f'Site "{name}" must be (train, test), each a DataFrame, a Hugging Face Dataset '
                f"or a list of dicts; test may be None. Reading it gave: {error}"
            ) from error
        if train.empty:
            raise DataError(f'Site "{name}" has no training examples.')
        tables |= {f'Site "{name}", train': train, f'Site "{name}", test': test}
        rows = np.arange(start, start := start + len(train) + len(test))
        sites[name] = rows[: len(train)], rows[len(train) :]
    if not sites:
        raise DataError("sites is empty.")
    filled = {source: table for source, table in tables.items() if len(table)}
    return Partition(sources.joined(filled, expected), sites)
