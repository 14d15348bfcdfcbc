"""The sites of a simulation, from the files that a config names."""

import numpy as np
import torch

from sealfed import seeds
from sealfed.config import DataConfig
from sealfed.data import columns, sources, splits
from sealfed.data.examples import InMemory, Schema, SiteData


def load(config: DataConfig, seed: int) -> tuple[dict[str, SiteData], Schema]:
    named = [config.label_column, *([config.site] if config.site else [])]
    table = sources.read(config.path, named, config.columns)
    labels, classes = columns.labels(table[config.label_column])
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
    shape = tuple(inputs.shape[1:])
    return sites, Schema(shape, len(classes), features, config.label_column, classes)
