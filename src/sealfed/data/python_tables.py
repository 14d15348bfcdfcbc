"""Sites whose rows are DataFrames. From here on, they are treated as tables from files are."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from sealfed.base.errors import DataError
from sealfed.config.settings import Config
from sealfed.data.readers import sources
from sealfed.data.readers.sources import LoadedTable

_SITE = "(site)"  # An added column, which is no input.


def is_table(source: Any) -> bool:
    """A DataFrame, a Hugging Face Dataset that gives plain rows, or (features, label column)."""
    if isinstance(source, tuple | list) and len(source) == 2:
        return isinstance(source[0], pd.DataFrame) and getattr(source[1], "ndim", 0) == 1
    is_plain_dataset = hasattr(source, "to_pandas") and not getattr(source, "collate_fn", None)
    return isinstance(source, pd.DataFrame) or is_plain_dataset


def holds_tables(site: Any) -> bool:
    return is_table(site) or (isinstance(site, tuple | list) and any(map(is_table, site[:1])))


class PythonTables:
    """Each site is (train, test), or else each is one table, of which data.test_share is held out.

    `config` is the study's, changed so that `partition.divide` keeps to what was given.
    """

    def __init__(self, sites: Mapping[str, Any], config: Config) -> None:
        self._sites, self._label = sites, config.data.label_column
        is_whole = {name: is_table(site) for name, site in sites.items()}
        first = next(iter(sites))
        for name, site in sites.items():
            is_pair = holds_tables(site) and not is_whole[name] and len(site) == 2
            is_pair = is_pair and (site[1] is None or is_table(site[1]))
            if not (is_whole[name] if is_whole[first] else is_pair):
                raise DataError(
                    f'Site "{name}" does not fit. Give every site one DataFrame, or every site '
                    "(train, test), each a DataFrame; test may be None."
                )
        self._are_whole = is_whole[first]
        self.config = config if self._are_whole else config.updated("data", test_share=0)

    def read(self, expected: Iterable[str]) -> list[LoadedTable]:
        """The training rows, and the test rows if there are any, as `partition.read` gives them."""
        train, test = {}, {}
        for name, site in self._sites.items():
            own, held_out = (site, None) if self._are_whole else site
            train[f'Site "{name}"'] = self._table(own, name)
            if held_out is not None and len(table := self._table(held_out, name)):
                test[f'Site "{name}", test'] = table
        first = LoadedTable(sources.joined(train, expected), _SITE)
        return [first, LoadedTable(sources.joined(test, first.rows), _SITE)] if test else [first]

    def _table(self, source: Any, site: str) -> pd.DataFrame:
        if not isinstance(source, tuple | list):
            return sources.from_python(source).assign(**{_SITE: site})
        features, labels = source
        if len(features) != len(labels):
            raise DataError(f'Site "{site}" has {len(features)} rows, but {len(labels)} labels.')
        table = self._table(features, site)
        return table.assign(**{self._label: labels.tolist()})
