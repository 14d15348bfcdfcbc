"""A study's settings. `make docs` copies the docstring under each key to docs/settings.md."""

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
    """Where the examples are, how to read them, and how to divide them among the sites."""

    path: _Path | None = None
    """A file, a folder, a glob pattern, or a data set such as `hf://owner/name`."""
    test: _Path | None = None
    """A separate test set, which is used in place of `test_share`. Its rows go to the sites that
    its site column or its file names give, or else are divided evenly."""
    loader: _Plugin | None = None
    """Your own function that reads one site's data, as `"file.py:function"`."""
    columns: Names | None = None
    """The names of the columns, for files that have no header."""
    rename: dict[str, str] = {}
    """Maps the column names in the files to the names that the config uses."""
    encoding: Annotated[str, pydantic.AfterValidator(_known_encoding)] = "utf-8"
    """The character encoding of text files, such as `"cp1252"` or `"utf-16"`."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. It is needed only if every number is ambiguous, as 1,234 is."""
    sheet: str | None = None
    """The sheet to read from a workbook. By default it is the one with the label's column."""
    images: _Path | None = None
    """The folder that a table's image file names are relative to. By default it is the table's."""
    image_size: (
        Annotated[list[_Side], BeforeValidator(one_as_list), Field(min_length=1, max_length=2)]
        | None
    ) = None
    """Images are stretched to this side, or to this height and width. By default they keep their
    size if all have the same one, of at most 256 pixels a side. Otherwise they get their mean size,
    reduced to at most 64. `leaf-celeba` uses 84, and a pretrained model its own size."""
    features: Names | None = None
    """The only columns to use as inputs. They are used even if they look like personal details."""
    ignore: Annotated[list[str], BeforeValidator(one_as_list)] | None = None
    """Columns that are never used."""
    categories: Annotated[list[str], BeforeValidator(one_as_list)] | None = None
    """Columns to treat as categories, even if they hold numbers or up to about 1,000 values."""
    levels: dict[str, _Values] = {}
    """Lists a column's categories, as in `{ ward = ["icu", "day"] }`, so that the sites need not
    tell each other which ones they have."""
    min_category_rows: PositiveInt = 5
    """How many of a site's rows must hold a label or a category before the site tells the others of
    it."""
    ranges: dict[str, Annotated[list[float], Field(min_length=2, max_length=2)]] = {}
    """Gives a column's usual range, as in `{ age = [18, 90] }`. The column is then centred on the
    middle of the range and divided by a quarter of its width."""
    accept_differences: Annotated[list[str], BeforeValidator(one_as_list)] = []
    """Columns in which this site really differs from the others, so that it does not stop for them.
    `"updates"` in the list also accepts unusually large updates."""
    missing: Annotated[_Values | dict[str, _Values], BeforeValidator(_valid_missing)] = []
    """More spellings of a missing value. In a table by column, `"*"` stands for every column, as in
    `{ "*" = "n/k", chol = 0 }`."""
    label: str | None = None
    """The column to predict. By default it is the one named `label`."""
    labels: dict[str, _Values] | None = None
    """Merges and renames labels, as in `{ absent = 0, present = [1, 2, 3, 4] }`. Labels that it
    does not list stay as they are."""
    time: str | None = None
    """For a survival study, the column of times to the event or to censoring. The label then says
    whether the event happened, and the default model is `cox`."""
    classes: _Classes | None = None
    """Lists the labels, so that the sites need not tell each other which ones they have. A count
    such as 62 means 0 to 61. By default they are those of the training rows."""
    task: Literal["classification", "regression"] | None = None
    """Whether the label is a class or a quantity. By default its values decide."""
    group: str | None = None
    """A column, such as the patient, whose rows must stay together: at one site under `split`, and
    on one side of the test split at all sites. Each group is held out with probability
    `test_share`."""
    prompt: str | None = None
    """For a language model, the column that holds the prompt, or a template of columns such as
    `"Q: {question}"`. Write `{{` for a brace. A line break is added unless it ends in white
    space."""
    response: str | None = None
    """For a language model, the column or template of the answer to learn. If a cell is a list of
    texts, the first is learnt, and ROUGE-L counts all of them as right."""
    messages: str | None = None
    """For a language model, the column that holds whole chats."""
    chat: bool | None = None
    """Whether the prompt and the response go through the model's chat template. By default they do
    if their cells hold messages."""
    text: Annotated[Names, Field(max_length=2)] | None = None
    """The column of text to classify, or for a language model to continue. A language model also
    takes a template, or two columns to classify as a pair."""
    site: str | None = None
    """The column that names the site of each row. With neither this nor `split`, each file is a
    site."""
    split: Literal["iid", "dirichlet"] | None = None
    """Divides one data set among simulated sites: at random (`"iid"`), or so that each site has its
    own mix of labels (`"dirichlet"`)."""
    sites: int | None = Field(default=None, ge=2)
    """Under `split`, the number of sites, by default 10. Otherwise only this many of the largest
    sites are kept."""
    alpha: PositiveFloat = 0.5
    """The concentration of the Dirichlet split. A lower value makes the sites more unlike."""
    test_share: float = Field(default=0.2, ge=0, lt=1)
    """The share of each site's rows that is held out for testing."""
    split_by: Literal["position", "content"] | None = None
    """How rows are assigned to sites and to the test set. `"position"` shuffles them and cuts at
    the exact share. `"content"` decides from each row's own values, so that adding a row moves no
    other. The default is `"content"` under differential privacy, and otherwise `"position"`."""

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
    """Which model is trained, and what it starts from."""

    name: Annotated[_Path, pydantic.AfterValidator(_known_model)] | None = None
    """A built-in network, a regression, a pretrained model's Hub id or folder, or your own
    `"file.py:function"`. The default is `cnn` for images, `lstm` for text, and otherwise `mlp`."""
    tune: Literal["lora", "all", "head"] | None = None
    """What is trained in a pretrained image model: a LoRA adapter and the head, all weights, or
    only the head. The default is `"all"` under a method for whole models, and otherwise
    `"lora"`."""
    revision: str | None = None
    """A pretrained model's branch, tag or commit on the Hub, by default `main`. The saved models
    record the commit, and are loaded with it."""
    quantization: Literal["none", "nf4"] = "none"
    """`"nf4"` holds a pretrained model's frozen linear layers in four bits, as QLoRA does. It needs
    the `quantization` extra."""
    options: dict[str, pydantic.JsonValue] = {}
    """Keyword arguments for your own model's function. A function with an argument named `options`
    gets the whole table."""
    targets: Names | None = None
    """The layers that LoRA adapts, by the ends of their names, or `"all-linear"`. The default is
    PEFT's for the architecture, or else the query and value layers, or else all. Routed experts,
    and Mamba's `dt_proj` and `out_proj`, cannot be adapted."""
    lora_dropout: float | None = Field(default=None, ge=0, lt=1)
    """The dropout on a LoRA adapter's inputs. The default is that of `adapter`, or else 0."""
    adapter: _Path | None = None
    """The folder or Hub id of a PEFT LoRA adapter to start from. It brings its own targets, and may
    use rsLoRA and a rank for each layer. DoRA and other variants are refused."""
    warm_start: _Path | None = None
    """An earlier run's folder, one of its model folders, or a `.safetensors` file to start from."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The number type of a pretrained model's frozen weights. `"auto"` is bfloat16 on a GPU that
    supports it, and otherwise float32. Adapters are always float32."""
    max_length: int | None = Field(default=None, ge=8, le=2**20)
    """The most tokens in an example. The default is 128 for `lstm`, 25 for `leaf-sent140`, and 512
    for a language model, or less if the model takes less."""
    vocabulary: int = Field(default=16_384, ge=2, le=2**22)
    """For `lstm` and `leaf-sent140`, the rows of the embedding that words are hashed to. Words that
    share a row cannot be told apart."""
    reference: dict[str, str | bool | int | float] = {}
    """For a regression, the level of each column that its other levels are compared with, by
    default the first. A column named here is a category. For the label, give the value that is not
    the event."""
    ridge: NonNegativeFloat = 0.0
    """For a regression, λ in a penalty of λ/2 · ‖β‖² on all but the intercepts. Numbers and
    yes-or-no columns are standardised for it. Intervals then come from the penalised information
    matrix, and are approximate."""
    site_effects: bool = False
    """For a regression, fits an intercept for each site, which never leaves the site and is part of
    its personal model. The global model has one intercept that fits all sites. `cox` does not need
    this, since it is stratified by site."""
    curves_by: str | None = None
    """For `cox`, a categorical input. Each of its levels gets its own survival curve."""
    times: Annotated[list[PositiveFloat], Field(min_length=1, max_length=1000)] | None = None
    """For `cox`, the times at which the survival curves are estimated. By default there are up to
    60, evenly spaced at round numbers."""


class TrainConfig(Section):
    """How each site trains in a round."""

    epochs: PositiveInt | None = None
    """Passes over a site's data in each round. With neither this nor `steps`, there is one."""
    steps: PositiveInt | None = None
    """Batches in each round, in place of `epochs`."""
    batch_size: PositiveInt = 10
    """Examples in a batch. If the model has batch normalisation, a last batch of one example joins
    the batch before it."""
    micro_batch_size: PositiveInt | None = None
    """Examples in one forward pass. Gradients accumulate over the batch, so a small value saves
    memory and leaves the step the same."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    """The optimiser, whose state is reset in each round. `lstm` and `leaf-sent140` default to
    `"adamw"`."""
    lr: PositiveFloat = Field(
        default_factory=lambda known: 0.001 if known.get("optimizer") == "adamw" else 0.05
    )
    """The learning rate. The default is 0.05 for SGD and 0.001 for AdamW. For `lstm` and
    `leaf-sent140` it is 0.003, unless `optimizer` is set."""
    head_lr: PositiveFloat | None = None
    """For an image model under `model.tune = "all"` and AdamW, the learning rate of the new head.
    `lr` is then that of the pretrained weights."""
    momentum: float = Field(default=0.0, ge=0, lt=1)
    """The momentum of SGD."""
    weight_decay: NonNegativeFloat = 0.0
    """The optimiser's weight decay, as in PyTorch."""
    loss: _Plugin | None = None
    """Your own loss, as `"file.py:function"`. It takes outputs and targets, and returns the batch's
    mean."""
    class_weights: Literal["balanced"] | dict[str, PositiveFloat] | None = None
    """Weights each class in the training loss: `"balanced"`, or a weight for each label. Scores are
    never weighted."""
    warmup_steps: NonNegativeInt = 0
    """The learning rate rises from 0 over this many of a site's steps, counted across rounds."""
    lr_schedule: Literal["constant", "cosine", "linear", "exponential"] = "constant"
    """How the learning rate falls from round to round. `"cosine"` and `"linear"` would reach 0 one
    round after the last, so such a run cannot be resumed with more rounds. Fine-tuning after the
    last round keeps its own rate."""
    lr_decay: float = Field(default=0.95, gt=0, le=1)
    """Under the exponential schedule, the factor by which the learning rate is multiplied."""
    lr_decay_every: PositiveInt = 1
    """Under the exponential schedule, the rounds from one decay to the next."""
    max_grad_norm: PositiveFloat | None = None
    """Clips each batch's gradient to this norm, before any proximal term is added. It gives no
    differential privacy: see `privacy.clip` for that."""
    freeze_statistics: bool = True
    """Whether a frozen normalisation layer also keeps its running statistics. If not, they follow
    the data and are averaged."""
    augment: Annotated[list[_Augmentation], BeforeValidator(one_as_list)] | None = None
    """Random changes to each training image. `flip` is left to right, `crop` keeps 70% to 100% of
    each side, `rotate` turns by up to 15°, and `colour` changes contrast and brightness."""
    gradient_checkpointing: bool = False
    """Recomputes a pretrained model's activations in the backward pass, to save memory."""
    device: str = "auto"
    """A torch device, such as `"cpu"` or `"cuda:1"`. `"auto"` takes a GPU if there is one."""
    workers: int | None = Field(default=None, ge=1, le=1024)
    """The number of processes that run a simulation's sites. By default there is one for each core,
    once the job is large enough to gain from them."""

    @pydantic.model_validator(mode="after")
    def _epochs_or_steps(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("epochs and steps both say how long to train. Keep one of them.")
        if self.momentum and self.optimizer != "sgd":
            raise ValueError('momentum is for optimizer = "sgd" only.')
        return self


class EvalConfig(Section):
    """How the models are scored."""

    rows: NonNegativeInt | None = None
    """The test rows that a site scores after each round, by default all. With 0, rounds are not
    scored. The final scores always use all test rows."""
    metrics: _Plugin | None = None
    """Your own metrics, as `"file.py:function"`. The function takes outputs and targets, and
    returns `{name: one value for each example}`."""
    answers: NonNegativeInt = 16
    """The test rows at each site that a language model generates answers to, for ROUGE-L."""
    max_new_tokens: PositiveInt = 64
    """The most tokens in a generated answer, also in `sealfed predict`."""
    mmlu: _Path | None = None
    """Scores a language model on the MMLU benchmark. Give `hf://cais/mmlu`, or a folder whose
    `test/` and `dev/` hold its CSV files."""
    shots: NonNegativeInt = 5
    """The worked examples before each MMLU question. Fewer are used where they do not fit."""
    error: bool = False
    """In a simulation, measures how far each securely aggregated mean is from the exact one, as
    `l1_error`. All sites then run in one process. A sweep turns this on by default."""
    folds: int | None = Field(default=None, ge=2, le=100)
    """Cross-validates in this many folds. `data.test_share` then defaults to 0."""
    leave_one_site_out: bool = False
    """In a simulation, scores each site with a model that only the other sites trained."""
    validation_share: float = Field(default=0.0, ge=0, le=0.5)
    """The share of each site's training rows that is set aside for choosing the best round and
    model."""
    alone: bool | None = None
    """Whether each site also trains a model on its own rows alone, for comparison. By default it
    does on a table, with `mlp` or your own model."""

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
    """Differential privacy by DP-SGD. It is on if `epsilon` or `noise` is set."""

    epsilon: PositiveFloat | None = None
    """The privacy budget ε that a site may spend over the whole run. Each site chooses its noise to
    fit."""
    noise: PositiveFloat | None = None
    """The noise multiplier, in place of `epsilon`. The summary then gives the ε that was spent."""
    clip: PositiveFloat = 1.0
    """The norm to which each example's gradient is clipped."""
    delta: float = Field(default=1e-5, gt=0, lt=1)
    """The δ of the guarantee. Keep it well below one over a site's number of examples."""
    statistics_share: float = Field(default=0.15, gt=0, le=0.5)
    """The share of the budget that is spent on scaling, class counts and categories. At 0.15, the
    noise in training is about 8% larger for it."""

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
    """The runs that `sealfed sweep` compares. The other commands ignore this table."""

    seeds: Annotated[list[int] | int, BeforeValidator(_valid_seeds)] = 1
    """How many seeds each setting is run with, counting up from `seed`, or a list of them."""
    baseline: bool = True
    """Whether each setting is also run in plaintext, with `protection.name = "none"`."""
    tolerance: float = Field(default=0.01, ge=0, lt=1)
    """How much worse than plaintext a setting may score and still count as equal: a difference in
    AUC, accuracy or concordance, or a share of an error."""
    vary: dict[str, Any] = {}
    """Lists of values by key, as in `vary.train.lr = [0.01, 0.1]`. Every combination is run.
    `--vary` replaces the list for its key."""
    cases: dict[str, dict[str, Any]] = {}
    """Named tables of settings. Each is applied on top of the config and `--set`, is crossed with
    `vary` for the keys that it does not set, and may have its own `vary`."""


class AuditConfig(Section):
    """What a simulation keeps for `sealfed audit`."""

    colluders: Annotated[list[str], BeforeValidator(one_as_list)] = []
    """Sites that the audit treats as colluding with the server. Their keys and every site's updates
    are written to the run's folder, so this needs a simulation with `--record`."""


class LogConfig(Section):
    """Where a run's figures are copied to, on the local disk."""

    tensorboard: bool = False
    """Writes TensorBoard's event files to `tracking/` in the run's folder."""
    mlflow: Annotated[_Path, pydantic.AfterValidator(_local_folder)] | None = None
    """A folder for MLflow's SQLite database, `mlflow.db`. Runs that share it appear side by side in
    the experiment `sealfed`."""


class DeployConfig(Section):
    """How long a deployment waits, and what it does about a missing site."""

    absence: Literal["wait", "continue"] = "wait"
    """With `"wait"`, the run waits for a missing site. With `"continue"`, a round goes on without
    it if `min_sites` are left, and sites may join late. The other sites can then estimate the
    updates of those that come and go. Every party must have the same value."""
    deadline: PositiveFloat = 3600
    """The seconds that a site has for each step of a round, including training. Time spent waiting
    for the server to accept its upload does not count."""
    silence: float = Field(default=15, ge=1)
    """A site that sends no heartbeat for this many seconds counts as missing."""
    start_wait: NonNegativeFloat = 600
    """The seconds to wait for the other sites once `min_sites` have joined, and later for a site
    that goes missing."""
    return_wait: NonNegativeFloat = 60
    """The seconds to wait for sites that the run could do without: after a resume, before a retry,
    and at the end."""
    upload_memory: PositiveFloat = 512
    """The megabytes of uploads that the server receives at one time. It always accepts at least two
    uploads."""


class Config(Section):
    """A study's settings, checked and immutable. docs/settings.md describes each key.

    Example:
        `Config(rounds=5, method={"name": "fedper"})`

    Args:
        **settings: The keys of a config file, with a dict for each of its tables.

    Raises:
        ConfigError: With a line for each setting that is unknown, invalid or in conflict.
    """

    rounds: PositiveInt = 30
    """The number of rounds. In each, the sites train locally and their updates are averaged."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Fixes the test split, the initial weights, the order of the batches and the sampling of
    sites."""
    fraction: float = Field(default=1.0, gt=0, le=1)
    """The share of the sites that is sampled for each round, and never fewer than `min_sites`. In a
    deployment, a value below 1 needs `deploy.absence = "continue"`."""
    min_sites: int = Field(default=3, ge=2)
    """The fewest sites whose values may be added together. With fewer, the run stops. If it is
    unset, a study of two sites uses 2, and each can then work out the other's update."""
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
