"""A regression's terms: one for each numeric column, and for each level but the reference."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sealfed.base.errors import ConfigError
from sealfed.base.wording import listed, loosely
from sealfed.data import cells
from sealfed.data.schema import Feature


class Input(NamedTuple):
    """A column of the encoded inputs."""

    name: str  # Such as "age" or "stage=2".
    column: str
    place: int
    is_reference: bool = False


def of(
    features: Sequence[Feature],
    levels: Mapping[str, Sequence[str]],
    references: Mapping[str, Any],
    *,
    strict: bool,
) -> list[Input]:
    """The inputs in the table's order. They are encoded with all numbers before any level."""
    numbers, one_hot, found = 0, sum(not feature.values for feature in features), []
    for feature in features:
        name = feature.name
        if feature.values:
            chosen = place(reference(references, name), feature.values, name, strict=strict)
            found += [
                Input(f"{name}={level}", name, one_hot + index, index == chosen)
                for index, level in enumerate(levels[name])
            ]
            one_hot += len(feature.values)
        else:
            found.append(
                Input(f"{name}={levels[name][1]}" if name in levels else name, name, numbers)
            )
            numbers += 1
    return found


def reference(references: Mapping[str, Any], column: str) -> Any:
    """What model.reference gives for a column, or None."""
    return next((v for name, v in references.items() if loosely(name) == loosely(column)), None)


def place(level: Any, keys: list[str], column: str, *, strict: bool) -> int:
    """Of the reference level, which is by default the first."""
    if level is not None and (key := cells.keys([level])[0]) in keys:
        return keys.index(key)
    if level is not None and strict:
        raise ConfigError(
            f'model.reference gives "{level}" for "{column}", whose complete rows hold '
            f"{listed(keys)}. Choose one of those."
        )
    return 0
