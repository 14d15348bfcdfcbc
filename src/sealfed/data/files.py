"""The sites of a simulation, from the files that a config names."""

import numpy as np
import torch

from sealfed import seeds
from sealfed.config import DataConfig
from sealfed.data import columns, sources, splits
from sealfed.data.examples import InMemory, Schema, SiteData
from sealfed.errors import ConfigError


def load(config: DataConfig, seed: int) -> tuple[dict[str, SiteData], Schema]:
    if config.path is None:
        raise ConfigError("data.path is missing. Name a .parquet or .csv file, a folder or a glob.")
    named = [config.label, *([config.site] if config.site else [])]
    table = sources.read(config.path, named)
    labels, classes = columns.labels(table[config.label])
    owned = splits.by_site(table, labels.numpy(), config, seed)

    # Only the rows of the sites that are kept are decoded.
    kept = np.sort(np.concatenate(list(owned.values())))
    inputs, features = columns.inputs(table.drop(columns=named).iloc[kept])
    pool = InMemory(inputs, labels[kept])
    sites = {}
    for name, rows in owned.items():
        positions = np.searchsorted(kept, rows)
        parts = splits.hold_out(positions, config.test_share, seeds.derive(seed, "test", name))
        train, test = (InMemory(*pool.batch(torch.from_numpy(part))) for part in parts)
        sites[name] = SiteData(train, test, raw=True)
    return sites, Schema(tuple(inputs.shape[1:]), len(classes), features, config.label, classes)
