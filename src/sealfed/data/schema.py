"""A model's inputs and outputs: all that prediction needs, besides weights and scaling."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import pydantic


@dataclass(frozen=True)
class Typical:
    """What a numeric column is like at most sites, for each site to compare its own with."""

    size: float  # The median magnitude, zeros aside.
    spread: float | None = None  # A standard deviation. Unknown under differential privacy.
    agreed: bool = False  # Whether most sites' sizes are close to this one.


@dataclass(frozen=True)
class Feature:
    name: str
    kind: Literal["number", "boolean", "date", "category"]
    values: list[str] = field(default_factory=list)
    gaps: bool = False  # Whether a second input marks a missing number.
    typical: Typical | None = None

    def __str__(self) -> str:
        if self.values:
            return f"{len(self.values)} categories"
        return f"{self.kind} with gaps" if self.gaps else self.kind


@dataclass(frozen=True)
class Schema:
    """Data that came from Python as tensors has only a shape, and perhaps classes."""

    shape: tuple[int, ...]
    classes: int | None
    features: list[str] | None = None
    label: str | None = None
    labels: list[Any] | None = None
    kind: Literal["table", "image", "text", "language"] | None = None
    columns: list[Feature] = field(default_factory=list)
    unused: dict[str, str] = field(default_factory=dict)  # Columns, each with the reason.
    counts: list[int] | None = None  # Training rows of each label.
    target: tuple[float, float] | None = None  # The mean and deviation of a regression target.
    typical: Typical | None = None  # Of that target.
    vocabulary: int | None = None
    reading: dict[str, Any] = field(default_factory=dict)  # From [data].
    language: dict[str, Any] | None = None  # From [model] and [eval].
    backbone: dict[str, Any] | None = None  # From [model], for a pretrained image model.
    statistics: dict[str, Any] | None = None  # What an exact study found in its opening round.

    @property
    def scaled(self) -> int:
        """How many of the first inputs or channels are standardised."""
        if self.kind == "image":
            return self.shape[0]
        return sum(not feature.values for feature in self.columns)

    @property
    def found(self) -> dict[str, Any]:
        """The statistics of a study that has any."""
        return self.statistics or {}

    def to_json(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)

    @staticmethod
    def parse(fields: Mapping[str, Any]) -> "Schema":
        schema = _PARSER.validate_python(fields)
        # An older model.json names no kind, and has one image column or only numeric ones.
        if schema.features and not schema.kind:
            if len(schema.shape) == 3:
                return replace(schema, kind="image")
            columns = [Feature(name, "number") for name in schema.features]
            return replace(schema, kind="table", columns=columns)
        return schema


_PARSER = pydantic.TypeAdapter(Schema)
