"""A study's settings. docs/config.md describes each key."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
import tomli_w
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from pydantic_core import ErrorDetails

from sealfed.base.errors import ConfigError
from sealfed.base.wording import suggestion
from sealfed.config.loading import anchored, changed, merged, read
from sealfed.config.protections import ProtectionConfig
from sealfed.config.registry import (
    ADAPTER_METHODS,
    DIGITS,
    METHODS,
    MODELS,
    SELECTIVE_METHODS,
    WHOLE_MODEL_METHODS,
    is_pretrained,
    plugin_parts,
)
from sealfed.config.section import Section

MOST_RANK = 1024

DEMO: Mapping[str, Any] = {
    "rounds": 20,
    "data": {"path": DIGITS, "split": "dirichlet", "sites": 6},
    "method": {"name": "ditto"},
}

_LANGUAGE_DEFAULTS = {
    "method": {"name": "lora"},
    "train": {"optimizer": "adamw", "batch_size": 4},
    "eval": {"rows": 32},
}


def _known_model(name: str) -> str:
    if name in MODELS or plugin_parts(name) or is_pretrained(name):
        return name
    raise ValueError(
        f'"{name}" is not one of {", ".join(MODELS)}, "file.py:function", a Hub id or a folder.'
        + suggestion(name, MODELS)
    )


def _known_method(name: str) -> str:
    if name in METHODS or plugin_parts(name):
        return name
    raise ValueError(
        f'"{name}" is not one of {", ".join(METHODS)} or "file.py:function".'
        + suggestion(name, METHODS)
    )


def _for_each_site(noun: str, value: object) -> object:
    given = [value] if isinstance(value, int) else value
    each = list(given.values()) if isinstance(given, dict) else given
    if isinstance(each, list) and each and all(type(r) is int and 0 < r <= MOST_RANK for r in each):
        return given
    raise ValueError(
        f"{value!r} is not a {noun} from 1 to {MOST_RANK}, a list of them, or a table by site."
    )


def _valid_seeds(value: object) -> object:
    each, least = (value, 0) if isinstance(value, list) else ([value], 1)
    if each and all(type(seed) is int and seed >= least for seed in each):
        return value
    raise ValueError(f"{value!r} is not a number of seeds, or a list of them.")


def _path_as_text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


def _one_as_list(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else value


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f'"{name}" is no encoding of text. Try "cp1252" or "utf-16".') from None
    return name


def _valid_missing(value: object) -> object:
    for values in map(_one_as_list, value.values() if isinstance(value, dict) else [value]):
        if not isinstance(values, list) or not all(
            isinstance(v, str | int | float) for v in values
        ):
            raise ValueError(f"{value!r} is not a list of spellings, or a table of them by column.")
    return value


_BySite = list[int] | dict[str, int]
_Side = Annotated[int, Field(ge=4, le=2048)]
_Values = Annotated[list[str | bool | int | float], BeforeValidator(_one_as_list)]
_Path = Annotated[str, BeforeValidator(_path_as_text)]
_Names = Annotated[list[str], BeforeValidator(_one_as_list), Field(min_length=1)]


class DataConfig(Section):
    path: _Path | None = None
    test: _Path | None = None
    columns: _Names | None = None
    rename: dict[str, str] = {}
    encoding: Annotated[str, pydantic.AfterValidator(_known_encoding)] = "utf-8"
    decimal: Literal[".", ","] | None = None
    sheet: str | None = None
    images: _Path | None = None
    image_size: (
        Annotated[list[_Side], BeforeValidator(_one_as_list), Field(min_length=1, max_length=2)]
        | None
    ) = None
    features: _Names | None = None
    ignore: Annotated[list[str], BeforeValidator(_one_as_list)] | None = None
    categories: Annotated[list[str], BeforeValidator(_one_as_list)] | None = None
    levels: dict[str, _Values] = {}
    min_category_rows: PositiveInt = 5
    ranges: dict[str, Annotated[list[float], Field(min_length=2, max_length=2)]] = {}
    accept_differences: Annotated[list[str], BeforeValidator(_one_as_list)] = []
    missing: Annotated[_Values | dict[str, _Values], BeforeValidator(_valid_missing)] = []
    label: str | None = None
    labels: dict[str, _Values] | None = None
    classes: Annotated[list[str | bool | int | float], Field(min_length=2)] | None = None
    task: Literal["classification", "regression"] | None = None
    group: str | None = None
    prompt: str | None = None
    response: str | None = None
    messages: str | None = None
    text: Annotated[_Names, Field(max_length=2)] | None = None
    site: str | None = None
    split: Literal["iid", "dirichlet"] | None = None
    sites: int | None = Field(default=None, ge=2)
    alpha: PositiveFloat = 0.5
    test_share: float = Field(default=0.2, ge=0, lt=1)
    split_by: Literal["position", "content"] | None = None

    @pydantic.model_validator(mode="after")
    def _one_way_to_sites(self) -> Self:
        if self.site and self.split:
            raise ValueError("site and split both say how to form the sites. Keep one of them.")
        if self.site == self.label_column:
            raise ValueError(f'site and label are both "{self.site}". They must differ.')
        listed = [str(value) for values in (self.labels or {}).values() for value in values]
        for value in (value for value in listed if listed.count(value) > 1):
            raise ValueError(f'labels lists "{value}" twice.')
        for name, (low, high) in self.ranges.items():
            if low >= high:
                raise ValueError(f'The range of "{name}" must be [low, high], not {[low, high]}.')
        return self

    @property
    def label_column(self) -> str:
        return self.label or "label"


class ModelConfig(Section):
    name: Annotated[_Path, pydantic.AfterValidator(_known_model)] | None = None
    targets: _Names | None = None
    adapter: _Path | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    max_length: int | None = Field(default=None, ge=8, le=2**20)
    vocabulary: int = Field(default=16_384, ge=2, le=2**22)

    @property
    def pretrained(self) -> bool:
        """Whether this is a Hugging Face language model, which is tuned through an adapter."""
        return is_pretrained(self.name)


class MethodConfig(Section):
    name: Annotated[str, pydantic.AfterValidator(_known_method)] = "ditto"
    finetune_epochs: PositiveInt = 2
    personal_lr: PositiveFloat | None = None
    head: _Names | None = None
    lambda_: NonNegativeFloat = Field(default=2.0, alias="lambda")
    ranks: Annotated[_BySite, BeforeValidator(partial(_for_each_site, "rank"))] | None = None
    alpha: PositiveFloat | None = None
    rslora: bool = False
    rule: Literal["changes", "flexlora"] = "changes"
    oversampling: int = Field(default=8, ge=0, le=MOST_RANK)
    power_iterations: int | None = Field(default=None, ge=0, le=20)
    hidden_columns: NonNegativeInt = 19
    beta: float = Field(default=1.0, ge=0, le=100)
    calibration_rows: PositiveInt = 8
    shares: list[NonNegativeFloat] = Field(default=[1.0, 1.0, 1.0], min_length=3, max_length=3)
    quotas: bool = True
    negotiation: bool = True
    rsvd: bool = True
    budgets: Annotated[_BySite, BeforeValidator(partial(_for_each_site, "budget"))] | None = None
    hidden_share: float = Field(default=0.01, gt=0, le=1)
    decay: float = Field(default=0.99, gt=0, le=1)
    penalty: NonNegativeFloat = 0.005
    nominal_epsilon: PositiveFloat = 50.0
    exposures: PositiveInt = 1
    clip: PositiveFloat | None = None
    options: dict[str, Any] = {}

    @pydantic.model_validator(mode="after")
    def _some_share(self) -> Self:
        if not any(self.shares):
            raise ValueError("shares are all 0. At least one ranking must get places.")
        return self


class TrainConfig(Section):
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    batch_size: PositiveInt = 10
    micro_batch_size: PositiveInt | None = None
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: PositiveFloat = Field(
        default_factory=lambda known: 0.001 if known.get("optimizer") == "adamw" else 0.05
    )
    momentum: float = Field(default=0.0, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.0
    class_weights: Literal["balanced"] | dict[str, PositiveFloat] | None = None
    warmup_steps: NonNegativeInt = 0
    gradient_checkpointing: bool = False
    device: str = "auto"
    workers: int | None = Field(default=None, ge=1, le=1024)

    @pydantic.model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("epochs and steps both say how long to train. Keep one of them.")
        if self.momentum and self.optimizer != "sgd":
            raise ValueError('momentum is for optimizer = "sgd" only.')
        return self


class EvalConfig(Section):
    rows: NonNegativeInt | None = None
    answers: NonNegativeInt = 16
    max_new_tokens: PositiveInt = 64
    mmlu: _Path | None = None
    shots: NonNegativeInt = 5
    error: bool = False


class PrivacyConfig(Section):
    epsilon: PositiveFloat | None = None
    noise: PositiveFloat | None = None
    clip: PositiveFloat = 1.0
    delta: float = Field(default=1e-5, gt=0, lt=1)
    statistics_share: float = Field(default=0.15, gt=0, le=0.5)

    @pydantic.model_validator(mode="after")
    def _one_aim(self) -> Self:
        if self.epsilon and self.noise:
            raise ValueError("epsilon and noise both say how much noise to add. Keep one of them.")
        if self.clip != 1 and not self.on:
            raise ValueError("clip alone gives no privacy. Set epsilon or noise too.")
        return self

    @property
    def on(self) -> bool:
        """Whether training is by DP-SGD."""
        return bool(self.epsilon or self.noise)


class SweepConfig(Section):
    seeds: Annotated[list[int] | int, BeforeValidator(_valid_seeds)] = 1
    baseline: bool = True
    tolerance: float = Field(default=0.01, ge=0, lt=1)
    vary: dict[str, Any] = {}
    cases: dict[str, dict[str, Any]] = {}


class DeployConfig(Section):
    deadline: PositiveFloat = 3600
    silence: float = Field(default=15, ge=1)
    start_wait: NonNegativeFloat = 600
    return_wait: NonNegativeFloat = 60


class Config(Section):
    """Build one from nested dicts, as in `Config(rounds=5, method={"name": "fedper"})`."""

    rounds: PositiveInt = 30
    seed: int = Field(default=0, ge=0, lt=2**63)
    fraction: float = Field(default=1.0, gt=0, le=1)
    min_sites: int = Field(default=3, ge=2)  # If unset, `resolved` lowers it for two sites.
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    method: MethodConfig = MethodConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    protection: ProtectionConfig = ProtectionConfig()
    privacy: PrivacyConfig = PrivacyConfig()
    deploy: DeployConfig = DeployConfig()
    sweep: SweepConfig = Field(default=SweepConfig(), exclude=True)  # No part of any one run.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _language_defaults(cls, settings: dict[str, Any]) -> dict[str, Any]:
        model = settings.get("model")
        if isinstance(model, dict) and is_pretrained(_path_as_text(model.get("name"))):
            return merged(_LANGUAGE_DEFAULTS, settings)
        return settings

    @pydantic.model_validator(mode="after")
    def _parts_fit(self) -> Self:
        method, data = self.method.name, self.data
        if self.model.pretrained and method in WHOLE_MODEL_METHODS:
            raise ValueError(
                f'method.name is "{method}", which averages whole models, but "{self.model.name}" '
                f"is taken for a language model. Use {', '.join(ADAPTER_METHODS)}, maskcrypt "
                "or local."
            )
        tunes = method in ADAPTER_METHODS or data.prompt or data.response or data.messages
        if tunes and not self.model.pretrained:
            raise ValueError(
                "These settings tune a language model, so model.name must be a Hub id or a "
                'folder, as in "HuggingFaceTB/SmolLM2-135M".'
            )
        self.protection.check(sums_adapters=method in ADAPTER_METHODS)
        if self.privacy.on and method in SELECTIVE_METHODS:
            raise ValueError(
                f"{method} reads the data without noise to choose what to hide, so no ε would "
                "hold. Use a method that encrypts everything, or remove [privacy]."
            )
        if self.privacy.on and method == "nbafl":
            raise ValueError("nbafl adds its own noise. Remove privacy.epsilon and privacy.noise.")
        return self

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except pydantic.ValidationError as error:
            problems = [e for e in error.errors() if e["type"] != "default_factory_not_called"]
            raise ConfigError("\n".join(map(_explain, problems))) from None

    @classmethod
    def load(cls, path: str | Path | None = None, overrides: Iterable[str] = ()) -> Self:
        """Read a TOML file, or the demo's settings, and apply "key=value" overrides.

        Paths in the file are relative to it, and those in overrides to the working folder.
        """
        settings = dict(DEMO) if path is None else read(Path(path))
        return cls.changed(settings, overrides)

    @classmethod
    def changed(cls, settings: Mapping[str, Any], overrides: Iterable[str]) -> Self:
        return cls(**changed(settings, overrides))

    @classmethod
    def of(cls, source: "Self | Mapping[str, Any] | str | Path | None") -> Self:
        if isinstance(source, Mapping):
            return cls(**source)
        return cls.load(source) if isinstance(source, str | Path | None) else source

    def resolved(self, sites: int) -> Self:
        """With the defaults that depend on the study filled in, as a run of `sites` uses them."""
        return self.with_defaults(max(2, min(self.min_sites, sites)), "content")

    def with_defaults(self, min_sites: int, split_by: str) -> Self:
        """With these two settings, unless they are set already. The split is only for privacy."""
        if "min_sites" in self.model_fields_set:
            min_sites = self.min_sites
        data = self.data
        if self.privacy.on and not data.split_by:
            data = data.model_copy(update={"split_by": split_by})
        return self.model_copy(update={"min_sites": min_sites, "data": data})

    def to_toml(self) -> str:
        unset = {"min_sites"} - self.model_fields_set
        return tomli_w.dumps(anchored(self.model_dump(exclude=unset, exclude_none=True), Path()))


def _explain(problem: ErrorDetails) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        keys = list(_keys(Config))
        moved = [known for known in keys if known.split(".")[-1] == problem["loc"][-1]]
        hint = f' Did you mean "{moved[0]}"?' if len(moved) == 1 else suggestion(key, keys)
        return f'Unknown setting "{key}".{hint}'
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    if problem["type"] == "model_type":
        return f"{key} is {problem['input']!r}, but it is a table: write its keys under [{key}]."
    return f"{key} is {problem['input']!r}, but {problem['msg'].replace('Input', 'it', 1)}."


def _keys(section: type[pydantic.BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + (field.alias or name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _keys(field.annotation, f"{name}.")
