"""Chooses how a supervised task's examples are read: from files, by a loader, or as given."""

from collections.abc import Callable, Mapping
from typing import Any

from sealfed.config.settings import Config
from sealfed.data import loader, python_tables
from sealfed.data.file_data import FileData
from sealfed.data.python_data import PythonData


def read(
    config: Config,
    sites: Mapping[str, Any] | None,
    own: str | None,
    count_classes: bool,
    files: Callable[..., FileData] = FileData,
) -> FileData | PythonData:
    """`sites` is that of `sealfed.run`. A deployed site passes its name as `own`."""
    if sites is not None:
        config = config.updated("data", split=None, sites=None)
    elif config.data.loader:
        sites = loader.divide(loader.load(config, own), config, own)
    else:
        return files(config, own)
    if not any(map(python_tables.holds_tables, sites.values())):
        return PythonData(sites, count_classes)
    tables = python_tables.PythonTables(sites, config)
    return files(tables.config, own, tables)
