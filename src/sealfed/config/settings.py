"""A study's settings. docs/config.md describes each key."""

from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pydantic
import tomli_w
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
)
from pydantic_core import ErrorDetails

from sealfed.base.errors import ConfigError
from sealfed.base.wording import suggestion
from sealfed.config import registry
from sealfed.config.loading import anchored, changed, merged, read
from sealfed.config.method_settings import MethodSettings, method_table, parse_method_table
from sealfed.config.protections import ProtectionConfig
from sealfed.config.section import Names, Section, one_as_list

if TYPE_CHECKING:
    from sealfed.learning.task import Task

_MOST_CLASSES = 100_000
_PRETRAINED = {"tune", "revision", "quantization", "lora_dropout"}

DEMO: Mapping[str, Any] = {
    "rounds": 20,
    "data": {"path": registry.DIGITS, "split": "dirichlet", "sites": 6},
    "method": {"name": "ditto"},
}


def _known_model(name: str) -> str:
    if registry.task_for(name):
        return name
    known = registry.model_names()
    raise ValueError(
        f'There is no model "{name}". Use one of {", ".join(known)}, "file.py:function", '
        f"a Hub id or a folder.{suggestion(name, known)}"
    )


def _names_a_function(name: str) -> str:
    if registry.plugin_parts(name):
        return name
    raise ValueError(f'"{name}" is not of the form "file.py:function".')


def _count_as_classes(value: object) -> object:
    if type(value) is not int:
        return value
    if not 2 <= value <= _MOST_CLASSES:
        raise ValueError(f"{value} is not a number of classes from 2 to {_MOST_CLASSES:,}.")
    return list(range(value))


def _valid_seeds(value: object) -> object:
    each, least = (value, 0) if isinstance(value, list) else ([value], 1)
    if each and all(type(seed) is int and seed >= least for seed in each):
        return value
    raise ValueError(f"{value!r} is not a number of seeds, or a list of them.")


def _path_as_text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


def _local_folder(path: str) -> str:
    if "://" in path:
        raise ValueError(f'"{path}" is an address. Logs stay on this machine, so name a folder.')
    return path


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f'"{name}" is no encoding of text. Try "cp1252" or "utf-16".') from None
    return name


def _valid_missing(value: object) -> object:
    for values in map(one_as_list, value.values() if isinstance(value, dict) else [value]):
        if not isinstance(values, list) or not all(
            isinstance(v, str | int | float) for v in values
        ):
            raise ValueError(f"{value!r} is not a list of spellings, or a table of them by column.")
    return value


_Side = Annotated[int, Field(ge=4, le=2048)]
_Values = Annotated[list[str | bool | int | float], BeforeValidator(one_as_list)]
_Classes = Annotated[
    list[str | bool | int | float], Field(min_length=2), BeforeValidator(_count_as_classes)
]
_Augmentation = Literal["flip", "vertical-flip", "crop", "rotate", "colour"]
_Path = Annotated[str, BeforeValidator(_path_as_text)]
_Plugin = Annotated[str, pydantic.AfterValidator(_names_a_function)]


class DataConfig(Section):
    path: _Path | None = None
    test: _Path | None = None
    loader: _Plugin | None = None
    columns: Names | None = None
    rename: dict[str, str] = {}
    encoding: Annotated[str, pydantic.AfterValidator(_known_encoding)] = "utf-8"
    decimal: Literal[".", ","] | None = None
    sheet: str | None = None
    images: _Path | None = None
    image_size: (
        Annotated[list[_Side], BeforeValidator(one_as_list), Field(min_length=1, max_length=2)]
        | None
    ) = None
    features: Names | None = None
    ignore: Annotated[list[str], BeforeValidator(one_as_list)] | None = None
    categories: Annotated[list[str], BeforeValidator(one_as_list)] | None = None
    levels: dict[str, _Values] = {}
    min_category_rows: PositiveInt = 5
    ranges: dict[str, Annotated[list[float], Field(min_length=2, max_length=2)]] = {}
    accept_differences: Annotated[list[str], BeforeValidator(one_as_list)] = []
    missing: Annotated[_Values | dict[str, _Values], BeforeValidator(_valid_missing)] = []
    label: str | None = None
    labels: dict[str, _Values] | None = None
    time: str | None = None
    classes: _Classes | None = None
    task: Literal["classification", "regression"] | None = None
    group: str | None = None
    prompt: str | None = None
    response: str | None = None
    messages: str | None = None
    chat: bool | None = None
    text: Annotated[Names, Field(max_length=2)] | None = None
    site: str | None = None
    split: Literal["iid", "dirichlet"] | None = None
    sites: int | None = Field(default=None, ge=2)
    alpha: PositiveFloat = 0.5
    test_share: float = Field(default=0.2, ge=0, lt=1)
    split_by: Literal["position", "content"] | None = None

    @pydantic.model_validator(mode="after")
    def _check_sites_and_labels(self) -> Self:
        if self.site and self.split:
            raise ValueError("site and split both say how to form the sites. Keep one of them.")
        if self.site == self.label_column:
            raise ValueError(f'site and label are both "{self.site}". They must differ.')
        listed = [str(value) for values in (self.labels or {}).values() for value in values]
        if repeated := [value for value in listed if listed.count(value) > 1]:
            raise ValueError(f'labels lists "{repeated[0]}" twice.')
        for name, (low, high) in self.ranges.items():
            if low >= high:
                raise ValueError(f'The range of "{name}" must be [low, high], not {[low, high]}.')
        return self

    @property
    def label_column(self) -> str:
        return self.label or "label"


class ModelConfig(Section):
    name: Annotated[_Path, pydantic.AfterValidator(_known_model)] | None = None
    tune: Literal["lora", "all", "head"] | None = None
    revision: str | None = None
    quantization: Literal["none", "nf4"] = "none"
    options: dict[str, pydantic.JsonValue] = {}
    targets: Names | None = None
    lora_dropout: float | None = Field(default=None, ge=0, lt=1)
    adapter: _Path | None = None
    warm_start: _Path | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    max_length: int | None = Field(default=None, ge=8, le=2**20)
    vocabulary: int = Field(default=16_384, ge=2, le=2**22)
    reference: dict[str, str | bool | int | float] = {}
    ridge: NonNegativeFloat = 0.0
    site_effects: bool = False
    curves_by: str | None = None
    times: Annotated[list[PositiveFloat], Field(min_length=1, max_length=1000)] | None = None


class TrainConfig(Section):
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    batch_size: PositiveInt = 10
    micro_batch_size: PositiveInt | None = None
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: PositiveFloat = Field(
        default_factory=lambda known: 0.001 if known.get("optimizer") == "adamw" else 0.05
    )
    head_lr: PositiveFloat | None = None
    momentum: float = Field(default=0.0, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.0
    loss: _Plugin | None = None
    class_weights: Literal["balanced"] | dict[str, PositiveFloat] | None = None
    warmup_steps: NonNegativeInt = 0
    lr_schedule: Literal["constant", "cosine", "linear", "exponential"] = "constant"
    lr_decay: float = Field(default=0.95, gt=0, le=1)
    lr_decay_every: PositiveInt = 1
    max_grad_norm: PositiveFloat | None = None
    freeze_statistics: bool = True
    augment: Annotated[list[_Augmentation], BeforeValidator(one_as_list)] | None = None
    gradient_checkpointing: bool = False
    device: str = "auto"
    workers: int | None = Field(default=None, ge=1, le=1024)

    @pydantic.model_validator(mode="after")
    def _epochs_or_steps(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("epochs and steps both say how long to train. Keep one of them.")
        if self.momentum and self.optimizer != "sgd":
            raise ValueError('momentum is for optimizer = "sgd" only.')
        return self


class EvalConfig(Section):
    rows: NonNegativeInt | None = None
    metrics: _Plugin | None = None
    answers: NonNegativeInt = 16
    max_new_tokens: PositiveInt = 64
    mmlu: _Path | None = None
    shots: NonNegativeInt = 5
    error: bool = False
    folds: int | None = Field(default=None, ge=2, le=100)
    leave_one_site_out: bool = False
    validation_share: float = Field(default=0.0, ge=0, le=0.5)
    alone: bool | None = None

    @property
    def extra_training(self) -> str | None:
        """A key that is set, of those that use the training rows for more than the one model."""
        keys = ("folds", "validation_share", "leave_one_site_out", "alone")
        return next((key for key in keys if getattr(self, key)), None)

    def check_private(self) -> None:
        """Raises a ConfigError if these settings would void differential privacy."""
        if self.extra_training:
            raise ConfigError(
                f"eval.{self.extra_training} uses the training rows again, which no ε would "
                "cover. Remove it, or train without differential privacy."
            )


class PrivacyConfig(Section):
    epsilon: PositiveFloat | None = None
    noise: PositiveFloat | None = None
    clip: PositiveFloat = 1.0
    delta: float = Field(default=1e-5, gt=0, lt=1)
    statistics_share: float = Field(default=0.15, gt=0, le=0.5)

    @pydantic.model_validator(mode="after")
    def _epsilon_or_noise(self) -> Self:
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


class AuditConfig(Section):
    colluders: list[str] = []


class LogConfig(Section):
    tensorboard: bool = False
    mlflow: Annotated[_Path, pydantic.AfterValidator(_local_folder)] | None = None


class DeployConfig(Section):
    absence: Literal["wait", "continue"] = "wait"
    deadline: PositiveFloat = 3600
    silence: float = Field(default=15, ge=1)
    start_wait: NonNegativeFloat = 600
    return_wait: NonNegativeFloat = 60
    upload_memory: PositiveFloat = 512


class Config(Section):
    """A study's settings, checked and immutable. docs/config.md describes each key.

    Example:
        `Config(rounds=5, method={"name": "fedper"})`

    Args:
        **settings: The keys of a config file, with a dict for each of its tables.

    Raises:
        ConfigError: With a line for each setting that is unknown, invalid or in conflict.
    """

    rounds: PositiveInt = 30
    seed: int = Field(default=0, ge=0, lt=2**63)
    fraction: float = Field(default=1.0, gt=0, le=1)
    min_sites: int = Field(default=3, ge=2)  # If unset, `resolved` lowers it for two sites.
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    method: Annotated[SerializeAsAny[MethodSettings], BeforeValidator(parse_method_table)] = Field(
        default_factory=lambda: method_table()()
    )
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    protection: ProtectionConfig = ProtectionConfig()
    privacy: PrivacyConfig = PrivacyConfig()
    deploy: DeployConfig = DeployConfig()
    audit: AuditConfig = AuditConfig()
    log: LogConfig = LogConfig()
    sweep: SweepConfig = Field(default=SweepConfig(), exclude=True)  # Not a single run's.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _task_defaults(cls, settings: dict[str, Any]) -> dict[str, Any]:
        evaluation = settings.get("eval")
        if isinstance(evaluation, dict) and evaluation.get("folds"):
            settings = merged({"data": {"test_share": 0}}, settings)
        model, method = _given(settings, "model", "name"), _given(settings, "method", "name")
        if _given(settings, "data", "time") and not model:
            settings, model = merged(settings, {"model": {"name": "cox"}}), "cox"
        task = registry.task_of(model, method, _given(settings, "model", "tune"))
        settings = merged(task.defaults, settings) | task.fixed if task else settings
        privacy = settings.get("privacy")
        privacy = dict(privacy) if isinstance(privacy, dict | PrivacyConfig) else {}
        # The usual default would void ε, and would ignore a lambda, which only Ditto has.
        has_lambda = isinstance(table := settings.get("method"), dict) and "lambda" in table
        if privacy.get("epsilon") or privacy.get("noise") or has_lambda:
            settings = merged({"method": {"name": "ditto"}}, settings)
        return settings

    @pydantic.model_validator(mode="after")
    def _sections_are_compatible(self) -> Self:
        name, method, data = self.method.name, self.method.traits, self.data
        self.task.check(self)
        if self.task.trains == "adapter" and method.trains == "model":
            suitable = [
                key
                for key, each in registry.methods().items()
                if each.trains in ("adapter", "either")
            ]
            raise ValueError(
                f'method.name is "{name}", which averages whole models, and model.tune is "lora". '
                f"Remove model.tune, or use one of {', '.join(suitable)}."
            )
        needs_adapter = method.trains == "adapter" or data.prompt or data.response or data.messages
        if needs_adapter and self.task.trains != "adapter":
            raise ValueError(
                "These settings tune a language model, so model.name must be a Hub id or a "
                'folder, as in "HuggingFaceTB/SmolLM2-135M".'
            )
        pretrained = self.model.model_dump(include=_PRETRAINED, exclude_defaults=True)
        if pretrained and not self.task.model_folders(self):
            raise ValueError(f"model.{min(pretrained)} is for a pretrained model. Remove it.")
        if self.train.head_lr and "head_lr" not in self.task.defaults.get("train", {}):
            raise ValueError('train.head_lr is for an image model with model.tune = "all".')
        if self.model.warm_start and self.task.trains == "adapter":
            raise ValueError("To go on from a saved adapter, use model.adapter, not warm_start.")
        if not self.task.takes_own_code and (keys := list(self.own_code())):
            raise ValueError(f'{keys[0]} does not apply to the model "{self.model.name}".')
        self.protection.check(sums_adapters=method.trains == "adapter")
        if self.privacy.on and method.clear_steps:
            raise ValueError(
                f"{name} reads the data without noise to choose what to hide, so no ε would "
                "hold. Use a method that encrypts everything, or remove [privacy]."
            )
        if self.privacy.on and method.validates:
            raise ValueError(
                f"{name} reads the data without noise to choose how long to train, so no ε would "
                "hold. Use ditto or finetune, or remove [privacy]."
            )
        if self.privacy.on and method.pools:
            raise ValueError(
                f"{name} puts all sites' rows together, so no site's ε would hold. "
                "Use another method, or remove [privacy]."
            )
        if self.privacy.on and method.adds_noise:
            raise ValueError(
                f"{name} adds its own noise. Remove privacy.epsilon and privacy.noise."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _validation_is_possible(self) -> Self:
        if not (asked := self.eval.extra_training):
            return self
        if self.privacy.on or self.method.traits.adds_noise:
            self.eval.check_private()
        if self.fraction < 1 and asked in ("folds", "validation_share"):
            raise ValueError(
                f"eval.{asked} needs the same sites in every round, and fraction is "
                f"{self.fraction}. Remove one of them."
            )
        return self

    @property
    def task(self) -> "Task":
        """The kind of task, which follows from model.name, or else from method.name."""
        model = self.model
        return registry.task_of(model.name, self.method.name, model.tune) or registry.tasks()[0]

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except pydantic.ValidationError as error:
            problems = [e for e in error.errors() if e["type"] != "default_factory_not_called"]
            raise ConfigError("\n".join(map(_explain, problems))) from None

    @classmethod
    def load(cls, path: str | Path | None = None, overrides: Iterable[str] = ()) -> Self:
        """Read a config file.

        Args:
            path: A TOML file, whose paths are relative to it. None gives the demo's settings.
            overrides: As in "train.lr=0.1". Their paths are relative to the working folder.

        Returns:
            The checked settings.

        Raises:
            ConfigError: If the file cannot be read, or a setting is wrong.
        """
        settings = dict(DEMO) if path is None else read(Path(path))
        return cls.changed(settings, overrides)

    @classmethod
    def changed(cls, settings: Mapping[str, Any], overrides: Iterable[str]) -> Self:
        """From nested dicts, with "key=value" overrides applied."""
        return cls(**changed(settings, overrides))

    @classmethod
    def of(cls, source: "Self | Mapping[str, Any] | str | Path | None") -> Self:
        """From whatever `sealfed.run` takes as its config."""
        if isinstance(source, Mapping):
            return cls(**source)
        return cls.load(source) if isinstance(source, str | Path | None) else source

    def resolved(self, sites: int) -> Self:
        """With the defaults that depend on the study filled in, as a run of `sites` uses them."""
        return self.with_defaults(max(2, min(self.min_sites, sites)), "content")

    def with_defaults(self, min_sites: int, split_by: str) -> Self:
        """Fill in min_sites and, under differential privacy, data.split_by, unless they are set."""
        if "min_sites" in self.model_fields_set:
            min_sites = self.min_sites
        data = self.data
        if self.privacy.on and not data.split_by:
            data = data.model_copy(update={"split_by": split_by})
        return self.model_copy(update={"min_sites": min_sites, "data": data})

    def updated(self, section: str, **changes: Any) -> Self:
        """A copy with these keys of one section changed. It is not validated again."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=changes)})

    def own_code(self) -> dict[str, Any]:
        """Those of data.loader, train.loss, eval.metrics and model.options that are set."""
        return {key: value for key in registry.OWN_CODE if (value := attrgetter(key)(self))}

    def plugins(self) -> dict[str, tuple[Path, str]]:
        """For each setting that names a user's own code, the file and the name in it."""
        names = {key: attrgetter(key)(self) or "" for key in registry.PLUGINS}
        return {key: parts for key, name in names.items() if (parts := registry.plugin_parts(name))}

    def to_toml(self) -> str:
        """The text of a config file with every setting, and absolute paths."""
        unset = {"min_sites"} - self.model_fields_set
        return tomli_w.dumps(anchored(self.model_dump(exclude=unset, exclude_none=True), Path()))


def _given(settings: Mapping[str, Any], section: str, key: str) -> str | None:
    """A setting that is text, before anything has been checked."""
    table = settings.get(section)
    value = _path_as_text(table.get(key) if isinstance(table, dict) else getattr(table, key, None))
    return value if isinstance(value, str) else None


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
        kind = method_table() if field.annotation is MethodSettings else field.annotation
        if isinstance(kind, type) and issubclass(kind, Section):
            yield from _keys(kind, f"{name}.")
