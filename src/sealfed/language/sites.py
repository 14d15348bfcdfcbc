"""Each site's passages, from files or from tables given in Python."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sealfed import seeds
from sealfed.config import Config, DataConfig
from sealfed.data import columns, examples, sources, splits
from sealfed.data.examples import SiteData
from sealfed.data.splits import Rows
from sealfed.errors import DataError
from sealfed.language import forms
from sealfed.language.tokens import Encoder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    """The checked rows, before a model has been chosen to tokenise them."""

    table: pd.DataFrame
    form: DataConfig
    codes: Rows
    labels: list[Any] | None
    sites: dict[str, tuple[Rows, Rows]]

    def encoded(self, encoder: Encoder) -> dict[str, SiteData]:
        sites = {}
        for name, parts in self.sites.items():
            train, test = (encoder.passages(self.table.iloc[r], self.codes[r]) for r in parts)
            sites[name] = SiteData(train, test)
            if cut := sum(row.cut for part in (train, test) for row in part.rows):
                log.warning(
                    "%s: %d of %d examples were cut to fit model.max_length.",
                    *(name, cut, len(train) + len(test)),
                )
        return sites


def read(config: Config, given: Mapping[str, Any] | None) -> Corpus:
    data, owner = config.data, [config.data.site] if config.data.site and given is None else []
    if given is None:
        table = sources.read(data.path, owner, data.columns, as_text=True)
        sites: dict[str, tuple[Rows, Rows]] = {}
    else:
        table, sites = _from_python(given)
    form = forms.resolved(data, table.columns)
    sources.require(table, forms.needed(form))
    codes, labels = np.zeros(len(table), np.intp), None
    if form.label:
        numbers, labels = columns.labels(table[form.label])
        codes = numbers.numpy()
    if given is None:
        for name, rows in splits.by_site(table, codes, data, config.seed).items():
            seed = seeds.derive(config.seed, "test", name)
            sites[name] = splits.hold_out(rows, data.test_share, seed)
    examples.check_sites(sites, config.min_sites)
    return Corpus(table, form, codes, labels, sites)


def _from_python(given: Mapping[str, Any]) -> tuple[pd.DataFrame, dict[str, tuple[Rows, Rows]]]:
    tables: dict[str, pd.DataFrame] = {}
    sites, start = {}, 0
    for name, pair in given.items():
        try:
            train, test = (sources.from_python(rows) for rows in pair)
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
    return sources.joined({source: t for source, t in tables.items() if len(t)}), sites
