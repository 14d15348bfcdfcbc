"""Using a model that a run saved."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd

from sealfed.config import suggestion
from sealfed.errors import ConfigError, DataError
from sealfed.folder import CARD, FORMAT

# A spreadsheet runs a cell that starts with one of these, unless it is a number.
_FORMULA = r"\s*[=+\-@]|[\t\r]"


def predict(folder: str | Path, rows: Any, *, site: str | None = None) -> pd.DataFrame:
    """A `prediction` for each row, and for a classifier a `probability_LABEL` for each label.

    `folder` is a run's, or one of its models'. `rows` is a path, as in data.path, or a table.
    """
    place = _model_folder(Path(folder), site)
    card = _card(place / CARD)
    if not card.get("language"):
        raise ConfigError(f"{place} holds no language model, and only those can predict so far.")
    from sealfed.language import prediction

    return prediction.predict(place, card, str(rows) if isinstance(rows, Path) else rows)


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    safe = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]):
        text = table[name].astype(str)
        risky = text.str.match(_FORMULA) & pd.to_numeric(text, errors="coerce").isna()
        safe[name] = text.mask(risky, "'" + text)
    return str(safe.to_csv(index=False, lineterminator="\n", float_format="%.7g"))


def _model_folder(folder: Path, site: str | None) -> Path:
    if (folder / CARD).is_file() and site is None:
        return folder
    sites = {unquote(card.parent.name): card.parent for card in folder.glob(f"sites/*/{CARD}")}
    if site is None and (folder / "global" / CARD).is_file():
        return folder / "global"
    if site in sites:
        return sites[site]
    if not sites:
        raise ConfigError(f"{folder} is not the folder of a run that saved its models.")
    if site is None:
        raise ConfigError(
            f'This run has no global model. Name a site, as in --site "{min(sites)}".'
        )
    raise ConfigError(f'The run has no site "{site}".{suggestion(site, sites)}')


def _card(file: Path) -> dict[str, Any]:
    try:
        card = dict(json.loads(file.read_text(encoding="utf-8")))
        version = card["format"]
    except (KeyError, TypeError, ValueError):
        raise DataError(f"{file} is damaged.") from None
    if version not in range(1, FORMAT + 1):
        raise DataError(f"{file} is in format {version}, which needs a later sealfed.")
    return card
