"""Sites whose examples the user's own function reads, as data.loader names it."""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from sealfed.base import seeds
from sealfed.base.errors import ConfigError, DataError, explain
from sealfed.config import plugins
from sealfed.config.settings import Config
from sealfed.data import python_data, python_tables, splits
from sealfed.data.cells import Indices
from sealfed.data.examples import Examples, InMemory
from sealfed.data.generators import seeded
from sealfed.data.readers import sources


def load(config: Config, own: str | None) -> dict[str, Any]:
    """By site, what the loader gives. A deployed site passes its name as `own`."""
    data = config.data
    if data.path is None:
        raise ConfigError('data.path is missing. Give the loader its paths, as in "sites/*".')
    if data.test:
        raise ConfigError("data.test is for files. Have data.loader return (train, test).")
    paths = _matches(data.path)
    if own and len(paths) > 1:
        raise DataError(f"{data.path} matches {len(paths)} paths, but a site's loader takes one.")
    names, read = [own] if own else _names(paths), plugins.function(data.loader, "data.loader")
    found = {}
    for name, path in zip(names, paths, strict=True):
        try:
            with seeded(seeds.derive(config.seed, "loader", name)):
                found[name] = read(path)
        except Exception as error:
            raise DataError(f"data.loader cannot read {path}. {explain(error)}") from error
    return found


def is_divided(loaded: Any) -> bool:
    """Whether it is (train, test), and not one data set."""
    is_pair = isinstance(loaded, tuple | list) and len(loaded) == 2
    return is_pair and (
        all(map(python_tables.is_table, loaded)) or not python_data.is_array_pair(loaded)
    )


def parts(name: str, loaded: Any) -> tuple[Examples, Examples | None]:
    """The training and the test examples, or all of them and None if they are not divided yet."""
    try:
        if loaded is None:
            raise TypeError("it returned None.")
        if is_divided(loaded):
            return python_data.examples_of(loaded[0]), python_data.examples_of(loaded[1])
        return python_data.examples_of(loaded), None
    except Exception as error:  # A data set runs the user's own code.
        raise DataError(
            f'For "{name}", data.loader must give a Dataset of (input, target) pairs, or '
            f"(train, test). Reading it gave: {explain(error)}"
        ) from error


def divide(loaded: Mapping[str, Any], config: Config, own: str | None) -> Mapping[str, Any]:
    """Each site's (train, test), after any data.split and data.test_share."""
    if any(map(python_tables.holds_tables, loaded.values())):
        return loaded
    data, sites = config.data, {name: parts(name, each) for name, each in loaded.items()}
    if data.site or data.group:
        raise ConfigError("data.site and data.group name columns, which a Dataset does not have.")
    if data.split and not own:
        sites = _split(sites, config)
    elif len(sites) < (data.sites or 2) and not own:
        raise DataError(
            f"data.path matches {len(sites)} path(s), each a site, and {data.sites or 'at least 2'}"
            ' are needed. Use a pattern such as "sites/*", or set data.split = "iid".'
        )
    largest = sorted(sites, key=lambda name: (-len(sites[name][0]), name))[: data.sites]
    return {
        name: _held_out(name, train, config) if test is None else (train, test)
        for name, (train, test) in sites.items()
        if name in largest
    }


def _matches(path: str) -> list[Path]:
    found = [path] if Path(path).exists() else glob.glob(path, recursive=True)  # noqa: PTH207
    if not found:
        problem = "matches nothing" if glob.has_magic(path) else "does not exist"
        raise DataError(f"The path is {path}, which {problem}.")
    return sorted(map(Path, found))


def _names(paths: list[Path]) -> list[str]:
    """Each file's or folder's name, or that of a folder above it, as for "sites/*/scans"."""
    names = [path.name if path.is_dir() else sources.stem(path) for path in paths]
    folders = zip(*(reversed(path.parent.parts) for path in paths), strict=False)
    for candidates in (names, *folders):
        if len(set(candidates)) == len(paths):
            return list(candidates)
    name = max(names, key=names.count)
    raise DataError(f'{names.count(name)} matches of data.path would all be the site "{name}".')


def _split(
    sites: Mapping[str, tuple[Examples, Examples | None]], config: Config
) -> dict[str, tuple[Examples, Examples | None]]:
    """One data set among simulated sites. A separate test set is shared out evenly."""
    if len(sites) > 1:
        raise ConfigError(f"data.split divides one data set, but data.path matches {len(sites)}.")
    [(train, test)] = sites.values()
    rows = np.arange(len(train))
    strata = np.zeros_like(rows)
    if config.data.split == "dirichlet":
        if not train.has_classes():
            raise ConfigError('A Dirichlet split needs class numbers. Set data.split = "iid".')
        strata = np.unique(train.targets(), return_inverse=True)[1]
    draws = splits.draws(_contents(train), "split", config.seed) if _by_content(config) else None
    found = splits.at_random(strata, rows, config.data, config.seed, draws)
    return {
        name: (
            _subset(train, own),
            None if test is None else _subset(test, np.arange(start, len(test), len(found))),
        )
        for start, (name, own) in enumerate(found.items())
    }


def _held_out(name: str, examples: Examples, config: Config) -> tuple[Examples, Examples]:
    share, rows = config.data.test_share, np.arange(len(examples))
    chosen: tuple[Indices, Indices] = rows, rows[:0]
    if share and _by_content(config):
        is_test = splits.draws(_contents(examples), "group", config.seed) < share
        chosen = rows[~is_test], rows[is_test]
    elif share and len(rows):
        chosen = splits.hold_out(rows, share, seeds.derive(config.seed, "test", name))
    return _subset(examples, chosen[0]), _subset(examples, chosen[1])


def _subset(examples: Examples, rows: Indices) -> Examples:
    """Tensors are copied, so that a site's digest covers them. A data set stays unread."""
    chosen = torch.from_numpy(rows)
    if isinstance(examples, InMemory):
        return InMemory(*examples.batch(chosen))
    return examples.subset(chosen)


def _by_content(config: Config) -> bool:
    """Differential privacy needs a split in which adding one example moves no other."""
    return config.data.split_by == "content"


def _contents(examples: Examples) -> list[str]:
    """A digest of each example. One seed for all gives each the same augmentation."""
    found = []
    for row in torch.arange(len(examples)):
        content = xxhash.xxh3_128()
        with seeded(0):
            python_data.add_to_digest(content, examples.batch(row[None]))
        found.append(content.hexdigest())
    return found
