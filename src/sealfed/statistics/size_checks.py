"""Whether the rows can carry a regression's terms. These run before any derivative is sent."""

from collections import Counter
from collections.abc import Sequence

from sealfed.base.errors import DataError
from sealfed.base.wording import listed

_ENOUGH_FOR_A_TERM = 10  # Peduzzi et al. 1996.


def for_terms(count: int, what: str, columns: Sequence[str], ridge: float) -> str | None:
    """Raise if `count` rows or events are too few for the terms, each given by its column.

    Returns:
        A caution, if they are enough to fit but not to trust.
    """
    if ridge or count >= _ENOUGH_FOR_A_TERM * len(columns):
        return None
    column, most = Counter(columns).most_common(1)[0]
    source = f'{most} of them from "{column}"' if most > 1 else f"from {listed(columns, 8)}"
    fact = f"There are {count:,} {what} for {len(columns)} term(s), {source}"
    if count <= len(columns) + 1:
        raise DataError(
            f"{fact}, which is too few rows. Choose fewer columns in data.features, or set "
            "model.ridge."
        )
    return f"{fact}. With under {_ENOUGH_FOR_A_TERM} for each, estimates can be far off."


def for_groups(counts: dict[str, int], min_rows: int, folds: int | None) -> None:
    """The derivatives hold each column's sum over the rows of a level, or of an outcome.

    Those of a fold differ from the full fit's by the sum over that fold's share of the rows.
    """
    needed = min_rows * (folds or 1)
    for name, count in counts.items():
        if count < needed:
            each = f", which is {min_rows} for each of eval.folds" if folds else ""
            raise DataError(
                f"Too few rows: under {needed} complete rows have {name}{each}. The model's sums "
                "would come close to showing those rows. Merge the value with another, leave the "
                "column out, or lower data.min_category_rows."
            )
