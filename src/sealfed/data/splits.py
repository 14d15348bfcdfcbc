"""Which rows belong to which site, and which of them are held out."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sealfed import seeds
from sealfed.config import DataConfig
from sealfed.data import columns
from sealfed.errors import DataError

Rows = NDArray[np.intp]

_DEFAULT_SITES = 10
_DIRICHLET_TRIES = 100


def by_site(table: pd.DataFrame, labels: Rows, config: DataConfig, seed: int) -> dict[str, Rows]:
    if config.split:
        return _split(labels, config, np.random.default_rng(seeds.derive(seed, "split")))
    codes, names = columns.categories(table[config.site]) if config.site else _by_file(table)
    if len(names) < (config.sites or 2):
        where = f'Column "{config.site}" names' if config.site else "One site per file makes"
        raise DataError(
            f"{where} {len(names)} site(s), and {config.sites or 'at least 2'} are needed. Name "
            'the owner\'s column in data.site, lower data.sites, or set data.split = "iid".'
        )
    largest = sorted(zip(names, _groups(codes), strict=True), key=lambda site: -len(site[1]))
    return {str(name): rows for name, rows in largest[: config.sites]}


def hold_out(rows: Rows, share: float, seed: int) -> tuple[Rows, Rows]:
    """Training and test rows. At least one is left to train on."""
    shuffled = np.random.default_rng(seed).permutation(rows)
    held = min(round(share * len(rows)), len(rows) - 1)
    return shuffled[held:], shuffled[:held]


def _by_file(table: pd.DataFrame) -> tuple[Rows, list[str]]:
    codes, files = pd.factorize(table.index.get_level_values("source"))
    names = [Path(file).stem for file in files]
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise DataError(f'{count} files would all be the site "{name}". Give them different names.')
    return codes, names


def _split(labels: Rows, config: DataConfig, random: np.random.Generator) -> dict[str, Rows]:
    count = config.sites or _DEFAULT_SITES
    if count > len(labels):
        raise DataError(f"{len(labels)} rows cannot be split into {count} sites. Lower data.sites.")
    if config.split == "iid":
        owners = random.permutation(len(labels)) % count
    else:
        owners = _dirichlet(labels, count, config.alpha, random)
    digits = len(str(count))
    return {f"site-{index:0{digits}}": rows for index, rows in enumerate(_groups(owners), 1)}


def _dirichlet(labels: Rows, count: int, alpha: float, random: np.random.Generator) -> Rows:
    """Each class is dealt out in shares drawn from Dirichlet(alpha), until no site is empty."""
    owners, classes = np.empty_like(labels), _groups(labels)
    for _ in range(_DIRICHLET_TRIES):
        for rows in classes:
            owners[rows] = random.choice(count, len(rows), p=random.dirichlet([alpha] * count))
        if len(np.unique(owners)) == count:
            return owners
    raise DataError(
        f"A Dirichlet split with alpha = {alpha} leaves some of the {count} sites empty. "
        "Raise data.alpha, or lower data.sites."
    )


def _groups(codes: Rows) -> list[Rows]:
    return np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
