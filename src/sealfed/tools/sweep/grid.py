"""From a config's [sweep] table and --vary to the runs that they call for."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, product
from pathlib import Path
from types import MappingProxyType
from typing import Any

from sealfed.base.errors import ConfigError
from sealfed.config import compatibility, loading, registry
from sealfed.config.protections import PLAINTEXT, PROTECTIONS, described
from sealfed.config.settings import Config, SweepConfig
from sealfed.tools.sweep.digests import Digests

MOST_RUNS = 10_000

# The setting that each argument of `sweep` takes the place of.
_REPLACED = {
    "model": "model.name",
    "sites": "data.path",
    "loss": "train.loss",
    "metrics": "eval.metrics",
    "method": "method.name",
}


Axis = list[tuple[Any, dict[str, Any]]]
"""Each value of one key as it was written, with the settings that it stands for."""


@dataclass
class Cell:
    """One run. A cell whose settings are not valid has an error in place of a config."""

    values: dict[str, Any]  # Of the keys that vary.
    seed: int
    config: Config | None = None
    error: str = ""
    cases: list[str] = field(default_factory=list)
    name: str = ""  # Of its folder. It changes with anything that could change the result.


@dataclass(frozen=True)
class Grid:
    cells: list[Cell]
    keys: list[str]  # All that vary,
    axes: list[str]  # and those of them that were given a list of values.
    tolerance: float
    given: dict[str, Any]  # The objects from Python that every run gets.


def expand(
    source: Config | Mapping[str, Any] | str | Path,
    vary: Iterable[str],
    overrides: Iterable[str],
    seeds: int | None,
    objects: Mapping[str, Any] = MappingProxyType({}),
) -> Grid:
    settings, folder = _settings(source)
    base = loading.changed(settings, overrides)
    sweep = Config(sweep=base.pop("sweep", {})).sweep
    given = {key: _axis(key, _listed(key, text), Path()) for key, text in map(loading.split, vary)}
    cases = list(_cases(sweep, given, folder))
    wanted = seeds or sweep.seeds
    runs = sum(math.prod(map(len, axes.values())) for _, _, axes in cases)
    if runs * (len(wanted) if isinstance(wanted, list) else wanted) > MOST_RUNS:
        raise ConfigError(f"The sweep has more than {MOST_RUNS:,} runs. Vary fewer values.")

    axes = list(dict.fromkeys(key for _, _, each in cases for key in each if key != "seed"))
    keys = [key for _, fixed, _ in cases for key in fixed if key != "seed"] + axes
    keys = list(dict.fromkeys([*keys, "protection.name"]))
    keys.sort(key=lambda key: (key.startswith("protection."), key != "protection.name"))
    if replaced := [name for name in objects if _REPLACED[name] in keys]:
        raise ConfigError(
            f"The sweep varies {_REPLACED[replaced[0]]}, but {replaced[0]}= replaces it in every "
            "run. Keep one of them."
        )
    points = list(_points(base, cases))
    unread = set.intersection(*(_unread(point) for _, _, point in points))
    if idle := [key for key in keys if key.removeprefix("protection.") in unread]:
        owner = next(
            n for n in PROTECTIONS if idle[0].partition(".")[2] in described(n).own_settings
        )
        raise ConfigError(f"{idle[0]} is for {owner}. Set protection.name to that too.")
    cells: dict[str, Cell] = {}
    digests = Digests(objects)
    first = base.get("seed", 0)
    # Seed by seed, so that a sweep which is cut short has every setting once.
    for seed in wanted if isinstance(wanted, list) else range(first, first + wanted):
        for case, written, point in points:
            point = point | {"seed": written.get("seed", seed)}
            cell = _cell(point, written, keys, digests)
            cell = cells.setdefault(cell.name, cell)
            if case:
                cell.cases.append(case)
            if sweep.baseline and cell.config:
                twin = _cell(point | {"protection": {"name": PLAINTEXT}}, written, keys, digests)
                cells.setdefault(twin.name, twin)
    if not any(cell.config for cell in cells.values()):
        raise ConfigError(next(iter(cells.values())).error)
    for key in set(keys) & set(registry.PLUGINS):
        names = _short_names({cell.values[key] for cell in cells.values() if cell.config})
        for cell in cells.values():
            cell.values[key] = names.get(str(cell.values[key]), cell.values[key])
    return Grid(list(cells.values()), keys, axes, sweep.tolerance, dict(objects))


def _short_names(values: set[str | None]) -> dict[str, str]:
    """Each plug-in's function, with as much of its path as tells it from the other values."""
    plugins = {value: parts for value in values if (parts := registry.plugin_parts(value or ""))}
    endings = {
        str(value): [name, *(f"{Path(*file.parts[-n:])}:{name}" for n in range(1, len(file.parts)))]
        for value, (file, name) in plugins.items()
    }
    uses = Counter([*values, *chain.from_iterable(endings.values())])
    return {
        value: next((each for each in own if uses[each] == 1), value)
        for value, own in endings.items()
    }


def _settings(source: Config | Mapping[str, Any] | str | Path) -> tuple[dict[str, Any], Path]:
    """The settings as nested dicts, and the folder that their paths are relative to."""
    if isinstance(source, str | Path):
        return loading.read(Path(source)), Path(source).parent
    if isinstance(source, Config):
        source = source.model_dump(exclude_unset=True) | {"sweep": source.sweep.model_dump()}
    return loading.anchored(dict(source), Path()), Path()


_Case = tuple[str, dict[str, Axis], dict[str, Axis]]


def _cases(sweep: SweepConfig, given: dict[str, Axis], folder: Path) -> Iterator[_Case]:
    """Each case's name, the keys that it fixes, and those that it varies."""
    for name, table in (sweep.cases or {"": {}}).items():
        own = table.get("vary", {})
        if not isinstance(own, dict):
            raise ConfigError(f"sweep.cases.{name}.vary must be a table of keys and their values.")
        fixed = loading.flat({key: value for key, value in table.items() if key != "vary"})
        lists = {k: v for k, v in loading.flat(sweep.vary).items() if k not in fixed}
        lists |= loading.flat(own)
        yield (
            name,
            {key: _axis(key, [value], folder) for key, value in fixed.items() if key not in given},
            {key: _axis(key, values, folder) for key, values in lists.items()} | given,
        )


def _points(
    base: dict[str, Any], cases: Iterable[_Case]
) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    for name, fixed, varied in cases:
        axes = fixed | varied
        for choice in product(*axes.values()):
            point = base
            for _, change in choice:
                point = loading.merged(point, change)
            written = {key: value for key, (value, _) in zip(axes, choice, strict=True)}
            if not isinstance(point.get("protection", {}), dict):
                raise ConfigError("protection is a table. Vary protection.name.")
            yield name, written, point


def _unread(point: Mapping[str, Any]) -> set[str]:
    """The keys of [protection] that belong to other protections than this point's."""
    chosen = point.get("protection", {}).get("name")
    return {key for name in PROTECTIONS if name != chosen for key in described(name).own_settings}


def _axis(key: str, values: Any, folder: Path) -> Axis:
    if not isinstance(values, list) or not values:
        raise ConfigError(f"The sweep varies {key} over {values!r}. Give a list of values.")
    return [(value, loading.anchored(loading.nested(key, value), folder)) for value in values]


def _listed(key: str, text: str) -> list[Any]:
    values = loading.parsed(key, f"[{text}]")
    if isinstance(values, list):
        return values
    return [loading.parsed(key, part.strip()) for part in text.split(",") if part.strip()]


def _cell(
    point: dict[str, Any], written: Mapping[str, Any], keys: list[str], digests: Digests
) -> Cell:
    protection = point.get("protection", {})
    unused = _unread(point)
    point = point | {"protection": {k: v for k, v in protection.items() if k not in unused}}
    try:
        config = Config(**loading.merged(point, {"eval": {"error": True}}))
    except ConfigError as error:
        if str(error).startswith("Unknown setting"):
            raise
        values = {key: written.get(key) for key in keys}
        return Cell(values, point["seed"], error=str(error), name=compatibility.digest(point))

    resolved = loading.flat(config.model_dump())
    values = {key: resolved.get(key, written.get(key)) for key in keys}
    values |= {key: written[key] for key in keys if key in written and key in loading.DATA_PATHS}
    values |= {key: None for key in keys if key.removeprefix("protection.") in unused}
    # Only what differs from the defaults, so that a release with new settings repeats no run.
    identity = config.model_dump(exclude_defaults=True), config.train.model_dump(exclude_unset=True)
    name = compatibility.digest([identity, digests.of_run(config)])
    return Cell(values, config.seed, config, name=name)
