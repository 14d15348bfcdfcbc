"""model.warm_start: a study that starts from an earlier run's model."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError
from torch import nn

from sealfed.base.arrays import Tensors
from sealfed.base.errors import ConfigError, DataError
from sealfed.base.wording import listed, loosely
from sealfed.config import compatibility
from sealfed.data import cells
from sealfed.data.schema import Schema
from sealfed.learning.weights import Weights
from sealfed.output.run_folder import CARD, read_json


@dataclass(frozen=True)
class WarmStart:
    """Weights to start from and, if they come from a run on files, how it encoded its data."""

    weights: Tensors
    digest: str
    schema: Schema | None
    scaling: Tensors

    @classmethod
    def read(cls, path: Path) -> "WarmStart":
        """From a run's folder, the folder of one of its models, or a safetensors file."""
        places = [path, path / Weights.file, path / "global" / Weights.file]
        if not (file := next(filter(Path.is_file, places), None)):
            raise ConfigError(
                f"model.warm_start is {path}, which holds no {Weights.file} and no global model. "
                "Name a run's folder, one of the folders in its sites/, or a safetensors file."
            )
        try:
            content = file.read_bytes()
            weights = safetensors.torch.load(content)
        except (OSError, SafetensorError) as error:
            raise DataError(f"{file} cannot be read as safetensors: {error}") from None
        card = file.with_name(CARD)
        schema, scaling = _encoding(card) if file != path and card.exists() else (None, {})
        used = [schema and asdict(schema)["columns"], schema and schema.labels]
        used += [{name: part.tolist() for name, part in scaling.items()}]
        digest = compatibility.digest([xxhash.xxh3_64_hexdigest(content), *used])
        return cls(weights, digest, schema, scaling)

    def encoding(self, agreed: Schema, scaling: Tensors) -> tuple[Schema, Tensors]:
        """The earlier run's inputs, outputs and scaling, since the weights mean nothing without.

        Raises:
            ConfigError: The data that the sites `agreed` on cannot be encoded in that way.
        """
        old = self.schema
        if not (old and old.kind and agreed.kind):
            return agreed, scaling
        if problem := _other_inputs(old, agreed) or _other_outputs(old, agreed):
            raise ConfigError(
                f"The model of model.warm_start does not fit this data: {problem}. To take only "
                f"its weights, with this study's own encoding, name its {Weights.file}."
            )
        counts = dict(zip(_labels(agreed), agreed.counts or (), strict=False))
        kept = {loosely(feature.name) for feature in old.columns}
        added = [feature.name for feature in agreed.columns if loosely(feature.name) not in kept]
        unused = {name: why for name, why in agreed.unused.items() if loosely(name) not in kept}
        schema = replace(
            agreed,
            shape=old.shape,
            features=old.features if old.columns else agreed.features,
            columns=old.columns,
            unused=unused | dict.fromkeys(added, "the warm start's model has no input for it"),
            classes=old.classes,
            labels=old.labels,
            counts=[counts.get(label, 1) for label in _labels(old)] if counts else None,
            target=old.target,
        )
        return schema, self.scaling

    def load(self, model: nn.Module) -> None:
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            raise ConfigError(
                f"The weights of model.warm_start are not this model's. {error}"
            ) from None


def _encoding(file: Path) -> tuple[Schema, Tensors]:
    card = read_json(file)
    try:
        scaling = {name: torch.tensor(part) for name, part in (card["scaling"] or {}).items()}
        return Schema.parse(card), scaling
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        raise DataError(f"{file} is damaged.") from None


def _other_inputs(old: Schema, new: Schema) -> str | None:
    if old.kind != new.kind:
        return f"its input is of the kind {old.kind}, and not {new.kind}"
    if old.vocabulary != new.vocabulary or (old.kind == "text" and old.shape != new.shape):
        return "it has another model.vocabulary or model.max_length"
    found = {loosely(feature.name): feature for feature in new.columns}
    for feature in old.columns:
        now = found.get(loosely(feature.name))
        if now is None and loosely(feature.name) not in map(loosely, new.unused):
            return f'it needs the column "{feature.name}"'
        if now and now.kind != feature.kind:
            return f'"{feature.name}" was a {feature.kind}, and is now a {now.kind}'
        if now and (unseen := set(now.values) - set(feature.values)):
            return f'it has no input for {listed(unseen)} in "{feature.name}"'
    return None


def _other_outputs(old: Schema, new: Schema) -> str | None:
    if bool(old.target) != bool(new.target):
        return f"it predicts a {'quantity' if old.target else 'class'}"
    unseen = set(_labels(new)) - set(_labels(old))
    return f"it has no output for the label {listed(unseen)}" if unseen else None


def _labels(schema: Schema) -> list[str]:
    return list(cells.keys(tuple(map(str, schema.labels or ()))))
