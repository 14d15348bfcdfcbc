"""What the site really trained on. This scores the attacks, which never see it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sealfed.base.arrays import Tensors
from sealfed.base.errors import DataError
from sealfed.config import registry
from sealfed.config.settings import Config
from sealfed.data import scaling
from sealfed.data.examples import Examples
from sealfed.data.schema import Schema
from sealfed.learning.task import TaskInputs
from sealfed.methods.base import step_seed
from sealfed.output.run_folder import CARD, read_json


@dataclass(frozen=True)
class GroundTruth:
    examples: Examples
    rows: torch.Tensor  # Those that the update was trained on.
    others: list[Examples]  # The other sites' examples, from which a blind guess is made.
    schema: Schema
    scaling: Tensors


def of_update(
    folder: Path, config: Config, sites: Mapping[str, Any] | None, number: int, site: str
) -> GroundTruth:
    if (file := next(folder.glob(f"sites/*/{CARD}"), None)) is None:
        raise DataError(f"{folder} has no site's model, so it is not a finished simulation.")
    card = read_json(file)
    local_data, schema = config.task.load_data(config, TaskInputs(sites=sites)), Schema.parse(card)
    if not (schema.kind or schema.shape):
        raise DataError("The attacks recover inputs that are one tensor, and this model's are not.")
    data = local_data.examples(schema)
    trained = (read_json(folder / "summary.json").get("data") or {}).get("train")
    if site not in data or trained not in (None, sum(len(each.train) for each in data.values())):
        raise DataError("The data is no longer what the run was trained on.")
    scaled = {name: torch.tensor(part) for name, part in (card["scaling"] or {}).items()}
    parts = {name: scaling.applied(scaled, each.train) for name, each in data.items()}
    own = parts.pop(site)
    return GroundTruth(
        own, _rows(config, len(own), number, site), list(parts.values()), schema, scaled
    )


def _rows(config: Config, size: int, number: int, site: str) -> torch.Tensor:
    """The rows behind an update: a training's first random draw is the order of its rows.

    That is unknown for DP-SGD, whose batches follow no seed, and for a plug-in.
    """
    steps, method = config.train.steps, registry.methods().get(config.method.name)
    if not steps or config.privacy.on or not (method and method.trains_first):
        return torch.arange(size)
    random = torch.Generator().manual_seed(step_seed(config, site, number, 0))
    return torch.randperm(size, generator=random)[: steps * config.train.batch_size]
