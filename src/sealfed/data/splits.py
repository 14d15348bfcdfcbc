"""Which rows belong to which site, and which of them are held out."""

from collections import Counter

import numpy as np
import pandas as pd

from sealfed.base import seeds
from sealfed.base.arrays import Floats
from sealfed.base.errors import DataError
from sealfed.config.settings import DataConfig
from sealfed.data.cells import Indices
from sealfed.data.readers import sources
from sealfed.data.readers.layouts import SPLIT_NAMES

_DEFAULT_SITES = 10
_DIRICHLET_TRIES = 100


def names_in(column: pd.Series) -> pd.Series:
    """Each row's site, or NaN. A "North" beside a "north" is more likely a typo than two sites."""
    # Objects can be unhashable, and 1 and "1" among them are one name.
    codes, distinct = pd.factorize(column.astype(str) if column.dtype == object else column)
    names = pd.Series(distinct).astype(str).str.strip().str.normalize("NFC")
    names = names.where(names != "")
    seen: dict[object, str] = {}
    values = sorted(names.dropna().unique())
    for value, number in zip(values, pd.to_numeric(values, errors="coerce"), strict=True):
        other = seen.setdefault(number if abs(number) < 2**53 else value.casefold(), value)
        if other != value:
            raise DataError(
                f'Column "{column.name}" holds both "{other}" and "{value}". Spell them alike if '
                "they mean the same, and further apart if they do not."
            )
    return names.reindex(codes).set_axis(column.index).rename(column.name)


def file_names(table: pd.DataFrame) -> pd.Series:
    codes, files = table.index.codes[0], table.index.levels[0]
    names = [sources.stem(file) for file in files]
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise DataError(f'{count} files would all be the site "{name}". Give them different names.')
    if len(names) > 1 and set(map(str.lower, names)) <= SPLIT_NAMES:
        raise DataError(
            f"{files[0]} and {files[1]} are splits and not sites. Name one in data.path, and "
            "another in data.test."
        )
    return pd.Series(np.array(names, object)[codes], table.index)


def by_name(names: pd.Series, most: int | None = None) -> dict[str, Indices]:
    """Each site's rows, largest site first. With `most`, only that many sites."""
    codes, values = pd.factorize(names, sort=True)
    sites = sorted(zip(values, _groups(codes), strict=True), key=lambda site: _order(*site))
    return dict(sites[:most])


def at_random(
    strata: Indices, groups: Indices, config: DataConfig, seed: int, draws: Floats | None = None
) -> dict[str, Indices]:
    """An IID or Dirichlet split that keeps each group's rows together.

    With `draws`, a group's site depends only on its own random number.
    """
    count = config.sites or _DEFAULT_SITES
    random = np.random.default_rng(seeds.derive(seed, "split"))
    strata = strata[np.unique(groups, return_index=True)[1]]
    if count > len(strata):
        raise DataError(f"{len(strata)} rows cannot be split into {count} sites. Lower data.sites.")
    if config.split != "iid":
        assigned = _dirichlet(strata, count, config.alpha, random, draws)
    elif draws is None:
        assigned = random.permutation(len(strata)) % count
    elif len(np.unique(assigned := (draws * count).astype(np.intp))) < count:
        raise DataError(f"The split leaves some of the {count} sites empty. Lower data.sites.")
    digits = len(str(count))
    return {f"site-{n:0{digits}}": rows for n, rows in enumerate(_groups(assigned[groups]), 1)}


def hold_out(rows: Indices, share: float, seed: int) -> tuple[Indices, Indices]:
    """Training and test rows. At least one is left to train on."""
    shuffled = np.random.default_rng(seed).permutation(rows)
    held = min(round(share * len(rows)), len(rows) - 1)
    return shuffled[held:], shuffled[:held]


def draws(names: list[str], purpose: str, seed: int) -> Floats:
    """A uniform number in [0, 1) for each name. It is seeded by the name, so all sites agree."""
    return np.array([seeds.derive(seed, purpose, name) / 2**63 for name in names])


def _order(name: str, rows: Indices) -> tuple[int, float, str]:
    return -len(rows), int(name) if name.isdecimal() else np.inf, name


def _dirichlet(
    labels: Indices, count: int, alpha: float, random: np.random.Generator, draws: Floats | None
) -> Indices:
    """Divide each class in shares sampled from Dirichlet(alpha). Retry until no site is empty."""
    assigned, classes = np.empty_like(labels), _groups(labels)
    for _ in range(_DIRICHLET_TRIES):
        for rows in classes:
            shares = random.dirichlet([alpha] * count)
            if draws is None:
                assigned[rows] = random.choice(count, len(rows), p=shares)
            else:
                assigned[rows] = shares.cumsum()[:-1].searchsorted(draws[rows])
        if len(np.unique(assigned)) == count:
            return assigned
    raise DataError(
        f"A Dirichlet split with alpha = {alpha} leaves some of the {count} sites empty. "
        "Raise data.alpha, or lower data.sites."
    )


def _groups(codes: Indices) -> list[Indices]:
    return np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
