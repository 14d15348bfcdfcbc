"""Which settings all sites must share, which the server needs, and which are a site's own."""

import dis
import json
import sys
from collections.abc import Mapping
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import xxhash

from sealfed.config.loading import DATA_PATHS, flat
from sealfed.config.settings import Config

Terms = dict[str, Any]
"""Settings and digests that two parties, or a run and its resumption, must have in common."""

# How a machine does its work, which changes the result by no more than rounding.
_EXECUTION_SETTINGS = (
    "train.device",
    "train.micro_batch_size",
    "train.gradient_checkpointing",
    "train.workers",
    "eval.error",
    "eval.alone",
    "eval.leave_one_site_out",
    "deploy.",
    "audit.",
    "log.",
)
_READING = ("columns", "rename", "encoding", "decimal", "sheet", "missing", "label", "ignore")
_DIVIDING = ("site", "split", "sites", "alpha", "test_share", "group")
_CHOICES = ("labels", "accept_differences", "min_category_rows", "split_by")
_SITE_SPECIFIC = (
    *(f"data.{key}" for key in _READING + _DIVIDING + _CHOICES),
    "model.dtype",
    "model.quantization",
    "eval.shots",
)

_SERVER_SETTINGS = ("rounds", "seed", "fraction", "min_sites", "protection")
_LIBRARIES = ("sealfed", "torch")  # Known by name, since an upgrade changes their code.
_DEEPEST = 6
_FIRST_BEHAVIOUR = {
    "data.split_by": "position",
    "train.freeze_statistics": False,
}  # Of release 0.1.


def of_run(config: Config) -> Terms:
    """What must stay as it was for a run to be resumed. It may be given more rounds."""
    settings = flat(config.model_dump(), depth=1)
    terms = {
        k: v
        for k, v in settings.items()
        if not k.startswith(_EXECUTION_SETTINGS) and k not in (*DATA_PATHS, "rounds")
    }
    if config.privacy.epsilon:
        terms["the rounds that privacy.epsilon is spread over"] = config.rounds
    if config.train.lr_schedule in ("cosine", "linear"):
        terms["the rounds that train.lr_schedule is spread over"] = config.rounds
    if config.model.warm_start:  # Its place may differ. The study's fingerprint has its digest.
        terms["model.warm_start"] = "set"
    for key, (file, name) in config.plugins().items():
        code = file.read_bytes().replace(b"\r\n", b"\n")
        terms[key] = f"{name}, in a file of digest {xxhash.xxh3_64_hexdigest(code)}"
    return terms | config.task.model_terms(config)


def of_sites(config: Config) -> Terms:
    """What all sites must share: the run's terms, less each site's own way to read its data."""
    return {key: value for key, value in of_run(config).items() if key not in _SITE_SPECIFIC}


def of_code(**given: Any) -> Terms:
    """Digests of a model, loss or method from Python. Bytecode is compared within a version."""
    found: Terms = {}
    for part, value in given.items():
        name = getattr(value, "__name__", type(value).__name__)
        found[f"{part}="] = value if isinstance(value, str | None) else name
        python = "Python {}.{}".format(*sys.version_info)
        found[f"the code of {part}= in {python}"] = digest(_fingerprint(value, _DEEPEST))
    return found


def of_objects(**given: Any) -> Terms:
    """As `of_code`, for sites, which need the same Python only for what they do give."""
    objects = {part: value for part, value in given.items() if value is not None}
    return {f"{part}=": None for part in given} | of_code(**objects)


def for_server(config: Config) -> Config:
    """The config with only the settings that a server needs."""
    kept: dict[str, Any] = dict.fromkeys([*_SERVER_SETTINGS, "deploy"], True)
    settings = config.model_dump(include=kept)
    if for_clear_steps := _clear_step_settings(config):
        settings["method"] = for_clear_steps
        if config.method.traits.trains != "model":
            settings["model"] = {"name": "not/disclosed"}  # Any Hub id lets the method validate.
    return Config(**settings)


def of_server(config: Config) -> Terms:
    """What a site and the server must agree on."""
    found = flat(config.model_dump(include=set(_SERVER_SETTINGS)), depth=1)
    return found | {"the steps in clear": _clear_step_settings(config)}


def _clear_step_settings(config: Config) -> dict[str, Any] | None:
    method = config.method.traits
    if not method.clear_steps:
        return None
    return config.method.model_dump(include={"name", *method.server_settings})


def known_to(stored: Mapping[str, Any], terms: Terms) -> Terms:
    """Drop the terms that an older release did not store: new digests, and unchanged defaults."""
    defaults = flat(Config().model_dump(), depth=1) | _FIRST_BEHAVIOUR
    kinds = set(map(_kind, stored))
    return {
        key: value
        for key, value in terms.items()
        if _kind(key) in kinds or value != defaults.get(key, value)
    }


def changes(terms: Terms, stored: Mapping[str, Any], where: str) -> str:
    """The differences from stored terms, among those that this release and that one both have."""
    kinds = set(map(_kind, terms))
    still_terms = {key: value for key, value in stored.items() if _kind(key) in kinds}
    return differences(known_to(stored, terms), still_terms, where)


def differences(here: Mapping[str, Any], there: Mapping[str, Any], where: str) -> str:
    """The first few terms that differ, as a phrase. It is empty if there are none."""
    odd = [key for key in {**here, **there} if here.get(key) != there.get(key)]
    return "; ".join(
        f"{key} is {here.get(key, 'absent')!r} here and {there.get(key, 'absent')!r} {where}"
        for key in odd[:5]
    )


def digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def _fingerprint(value: Any, depth: int) -> Any:
    """What tells code from other code in any process: its instructions and its fixed values.

    Lists, dicts and variables that the code assigns are left out, since a run may change them.
    """
    is_array = hasattr(value, "tolist") and not callable(value)
    if is_array or isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if not depth or not (callable(value) or isinstance(value, tuple | CodeType)):
        fields = getattr(value, "__dataclass_fields__", {}) if depth else {}
        names = [name for name, field in fields.items() if field.metadata.get("digested", True)]
        return [type(value).__name__, *(_fingerprint(getattr(value, n), depth - 1) for n in names)]
    return [_fingerprint(part, depth - 1) for part in _parts(value)]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, partial):
        return [value.func, *value.args, *sorted(value.keywords.items())]
    if isinstance(value, MethodType):
        return [value.__func__]
    if isinstance(value, FunctionType | type) and _is_library_code(value):
        return [value.__name__]
    if isinstance(value, FunctionType):
        code = value.__code__
        assigned = {op.argval for op in dis.get_instructions(code) if op.opname == "STORE_DEREF"}
        cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
        captured = [c.cell_contents for name, c in cells if name not in assigned and _is_bound(c)]
        return [code, value.__defaults__, *sorted((value.__kwdefaults__ or {}).items()), *captured]
    if isinstance(value, type):
        return [part for part in vars(value).values() if isinstance(part, FunctionType)]
    own = getattr(value, "__dict__", {})
    settings = [item for item in own.items() if not item[0].startswith(("_", "training"))]
    return [getattr(value, "__name__", type(value)), *settings, *own.get("_buffers", {}).items()]


def _is_bound(cell: CellType) -> bool:
    return cell != CellType()


def _is_library_code(value: FunctionType | type) -> bool:
    return (value.__module__ or "").partition(".")[0] in _LIBRARIES


def _kind(key: str) -> str:
    """Terms such as 'the column "age"' and 'the column "sex"' are of one kind."""
    return key.partition('"')[0]
