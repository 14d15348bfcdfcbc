"""The rows that this process holds, and for each site its training and test rows among them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
import xxhash
from numpy.typing import NDArray

from sealfed.base import seeds
from sealfed.base.errors import ConfigError, DataError
from sealfed.config.settings import Config, DataConfig
from sealfed.data import hashing, splits, targets
from sealfed.data.agreement.site_rows import SiteRows
from sealfed.data.cells import Column, Indices
from sealfed.data.readers import sources
from sealfed.data.readers.sheets import ReadOptions
from sealfed.data.readers.sources import LoadedTable

Parts = dict[str, tuple[Indices, Indices]]


@dataclass
class Partition:
    table: pd.DataFrame
    sites: Parts
    left_out: Counter[str] = field(default_factory=Counter)
    groups: Indices | None = None
    group_seeds: Indices | None = None  # By group. Each follows from its name, so all sites agree.
    _hashes: dict[tuple[str, ...], NDArray[np.uint64]] = field(default_factory=dict, init=False)

    def site_rows(self, site: str) -> SiteRows:
        return SiteRows(site, self.sites[site][0], self.groups)

    def group_numbers(self, rows: torch.Tensor) -> torch.Tensor | None:
        """For these training rows, a random number that the rows of a group share."""
        if self.groups is None or self.group_seeds is None:
            return None
        return torch.from_numpy(self.group_seeds[self.groups[rows.numpy()]])

    def digest(self, site: str, columns: Iterable[str]) -> str:
        """Of the site's rows in these columns, their order and their split."""
        (train, test), names = self.sites[site], tuple(sorted(columns))
        if names not in self._hashes:
            self._hashes[names] = hashing.of_any_rows(self.table, names)
        rows = self._hashes[names][np.concatenate([train, test])]
        return xxhash.xxh3_128_hexdigest(rows.tobytes(), len(train))


def read(
    config: DataConfig, expected: Iterable[str], *, as_text: bool = False
) -> list[LoadedTable]:
    """The table at data.path, and that at data.test if there is one."""
    if config.path is None:
        raise ConfigError("data.path is missing. Name a file, a folder or a glob.")
    names = [*expected, *filter(None, [config.site, config.group])]
    tables = [sources.read(config.path, ReadOptions(config, names, as_text))]
    if config.test:
        reading = ReadOptions(config, [*names, *tables[0].rows], as_text)
        tables.append(sources.read(config.test, reading, "test"))
    return tables


def divide(
    tables: list[LoadedTable], study: Config, label: str | None, own: str | None = None
) -> Partition:
    """Split rows among sites, and into training and test rows. Unused rows are dropped.

    A deployed site passes its name as `own`, and gets every row.
    """
    config, seed = study.data, study.seed
    # Differential privacy needs a split in which adding one row moves no other.
    by_content = config.split_by == "content" if config.split_by else study.privacy.on
    left_out = sum((table.left_out for table in tables), Counter[str]())
    site_column = None if config.split else config.site or tables[0].site_column
    train, *test_tables = (labelled(table.rows, config, label, left_out) for table in tables)
    if own:
        train, *test_tables = (
            _own_rows(table, site_column, own, left_out) for table in (train, *test_tables)
        )
        site_column = None
    sources.require(train, list(filter(None, [site_column, config.group])))
    names = hashing.of_rows(train) if by_content else None
    groups, group_names = _groups(train, config, names)
    is_test = (
        splits.draws(group_names, "group", seed)[groups] < config.test_share
        if group_names
        else None
    )
    if own:
        site_rows = {own: np.arange(len(train))}
    elif config.split:
        strata = targets.Targets(train[label], config).strata if label else np.zeros_like(groups)
        draws = splits.draws(group_names, "split", seed) if by_content else None
        site_rows = splits.at_random(strata, groups, config, seed, draws)
    else:
        site_rows = _by_site_name(train, site_column, config, left_out)

    sites: Parts = {}
    for name, rows in site_rows.items():
        share = 0 if test_tables or is_test is not None else config.test_share
        rows, test = splits.hold_out(rows, share, seeds.derive(seed, "test", name))
        if is_test is not None and not test_tables:
            rows, test = rows[~is_test[rows]], rows[is_test[rows]]
        if not len(rows):
            raise DataError(f'Every row of site "{name}" is held out. Lower data.test_share.')
        sites[name] = rows, test
    table = train
    for test_table in test_tables:
        sources.require(
            test_table,
            [name for name in train if name not in (config.site, site_column, config.group)],
        )
        table = pd.concat([train, test_table[train.columns.intersection(test_table.columns)]])
        for name, rows in _assign_test_rows(
            test_table, site_column, config, list(sites), left_out
        ).items():
            sites[name] = sites[name][0], len(train) + rows

    kept = np.sort(np.concatenate([part for parts in sites.values() for part in parts]))
    sites = {name: (kept.searchsorted(a), kept.searchsorted(b)) for name, (a, b) in sites.items()}
    table = table if len(kept) == len(table) else table.iloc[kept]
    if not config.group:
        return Partition(table, sites, left_out)
    group_seeds = np.array([seeds.derive(seed, "fold", name) for name in group_names])
    return Partition(table, sites, left_out, groups[kept[kept < len(train)]], group_seeds)


def labelled(
    table: pd.DataFrame, config: DataConfig, label: str | None, left_out: Counter[str]
) -> pd.DataFrame:
    if label is None:
        return table
    sources.require(table, [label])
    labels = targets.merged(table[label], config)
    if labels.isna().all():
        raise DataError(f'{table.index[0][0]} has no value in the label "{label}".')
    left_out["no label"] += int(labels.isna().sum())
    table = table.assign(**{label: labels})
    return table[labels.notna()] if labels.hasnans else table


def _own_rows(
    table: pd.DataFrame, site_column: str | None, own: str, left_out: Counter[str]
) -> pd.DataFrame:
    """A pooled file can stand in for a site's own, if its site column has that site's name."""
    if site_column not in table or not (mine := splits.names_in(table[site_column]) == own).any():
        return table
    left_out["of another site"] += int((~mine).sum())
    return table[mine]


def _groups(
    table: pd.DataFrame, config: DataConfig, row_names: list[str] | None
) -> tuple[Indices, list[str]]:
    """Each row's group, and the groups' names if they have any. A row without one is its own."""
    if not config.group:
        return np.arange(len(table)), row_names or []
    column = Column.of(table, config.group, config)
    keys = np.append(column.keys, "")[column.codes]
    rows = row_names or range(len(table))
    own = [key or f"\0{row}" for row, key in zip(rows, keys, strict=True)]
    codes, names = pd.factorize(np.array(own, object))
    return codes, list(names)


def _by_site_name(
    table: pd.DataFrame, site_column: str | None, config: DataConfig, left_out: Counter[str]
) -> dict[str, Indices]:
    names = splits.names_in(table[site_column]) if site_column else splits.file_names(table)
    if (count := names.nunique()) < (config.sites or 2):
        where = f'Column "{site_column}" names' if site_column else "One site per file makes"
        raise DataError(
            f"{where} {count} site(s), and {config.sites or 'at least 2'} are needed. Name "
            'the owner\'s column in data.site, lower data.sites, or set data.split = "iid".'
        )
    named = np.flatnonzero(names.notna())
    site_rows = {
        k: named[rows] for k, rows in splits.by_name(names.iloc[named], config.sites).items()
    }
    left_out["no site"] += len(table) - len(named)
    left_out["not of the largest sites"] += len(named) - sum(map(len, site_rows.values()))
    return site_rows


def _assign_test_rows(
    test: pd.DataFrame,
    site_column: str | None,
    config: DataConfig,
    sites: list[str],
    left_out: Counter[str],
) -> dict[str, Indices]:
    """Assign a separate test set's rows to the sites that they name, or else evenly to all."""
    if len(sites) > 1 and not config.split and (site_column is None or site_column in test):
        names = splits.names_in(test[site_column]) if site_column else splits.file_names(test)
        if len(known := np.flatnonzero(names.isin(sites))):
            left_out["a test row of no site"] += len(test) - len(known)
            return {name: known[rows] for name, rows in splits.by_name(names.iloc[known]).items()}
    return {name: np.arange(start, len(test), len(sites)) for start, name in enumerate(sites)}
