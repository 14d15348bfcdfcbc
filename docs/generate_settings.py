"""Writes settings.md from the settings' classes and the docstring under each field: `make docs`.

The docstrings are read here, and not by pydantic, which would parse the source at every start.
"""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from sealfed.config import registry
from sealfed.config.loading import flat
from sealfed.config.protections import PROTECTIONS
from sealfed.config.section import Section
from sealfed.config.settings import Config
from sealfed.runtime.deploy.policy import Policy

PAGE = Path(__file__).with_name("settings.md")

INTRODUCTION = """\
<!-- Made by `make docs`. To change a description, edit the docstring under its field in src/. -->
# Settings

These are all the keys of a [config file](config.md). `train.lr` is the key `lr` in the table
`[train]`, and `--set train.lr=0.1` changes it for one command.

- Where no default is shown, the key is unset, and its description says if anything takes its place.
  Some [defaults depend on the model](#defaults-that-depend-on-the-model).
- A list of strings may be written as one string if it has only one.
- A key that the chosen method or protection does not use is ignored, so one file can serve to
  compare several.
"""

# For each table, the pages that explain its use.
GUIDES = {
    "data": "[Your own data](data.md) and [Language models](language.md#data)",
    "model": "[the built-in networks](config.md#models), [regressions](statistics.md#regression), "
    "and pretrained [language](language.md) and [image](images.md) models",
    "method": "[Methods](methods.md), [LoRA across sites](lora.md) and [Baselines](baselines.md)",
    "train": "[Running a study](config.md)",
    "eval": "[Validation](validation.md) and [a language model's scores](language.md#scores)",
    "protection": "[which protection to choose](security.md#which-protection-to-choose)",
    "privacy": "[Differential privacy](privacy.md)",
    "deploy": "[Deployment](deployment.md#faults)",
    "audit": "[Audit](audit.md#colluding-sites)",
    "log": "[Tracking](tracking.md)",
    "sweep": "[Sweeps](compare.md#sweep)",
}

# The least settings that select each kind of model with defaults of its own.
KINDS_OF_MODEL = {
    "A language model, or LoRA on an image model": {"model": {"name": "owner/model"}},
    "An image model that is tuned whole": {"model": {"name": "owner/model", "tune": "all"}},
    "An image model whose head is tuned": {"model": {"name": "owner/model", "tune": "head"}},
    "A regression": {"model": {"name": "logistic"}},
}

# Keys whose values are checked against a registry, which their types do not show.
CHOICES = {
    "method.name": [*registry.METHODS, "file.py:function"],
    "protection.name": [*PROTECTIONS],
}

NOUNS = {
    "string": ("string", "strings"),
    "integer": ("integer", "integers"),
    "number": ("number", "numbers"),
    "boolean": ("true or false", "booleans"),
    "array": ("list", "lists"),
    "object": ("table", "tables"),
}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def code(value: object) -> str:
    return f"`{json.dumps(value, ensure_ascii=False)}`"


def values(schema: dict[str, Any], *, plural: bool = False) -> str:
    """What a JSON schema allows, in words."""
    if "anyOf" in schema:
        options = [option for option in schema["anyOf"] if option.get("type") != "null"]
        if plural and len(options) > 2:
            return "values"
        return ", or ".join(values(option, plural=plural) for option in options)
    if choices := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        return ", ".join(map(code, choices))
    if "type" not in schema:
        return "values"
    noun = NOUNS[schema["type"]][plural]
    if isinstance(inner := schema.get("items") or schema.get("additionalProperties"), dict):
        return f"{noun} of {values(inner, plural=True)}"
    bounds = [f"{sign} {schema[bound]:,}" for bound, sign in BOUNDS.items() if bound in schema]
    return f"{noun} {' and '.join(bounds)}".strip()


def descriptions(section: type[Section]) -> dict[str, str]:
    """The docstring under each field that this class itself declares."""
    [definition] = ast.parse(inspect.getsource(section)).body
    found = {}
    for statement, following in pairwise(definition.body):
        match statement, following:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = " ".join(text.split())
    return found


def rows(section: type[Section], prefix: str = "") -> Iterator[str]:
    """A table's row for each key that this class itself declares."""
    described, schemas = descriptions(section), section.model_json_schema()["properties"]
    for name in inspect.get_annotations(section):
        if section is Config and name in GUIDES:
            continue
        field = section.model_fields[name]
        key, schema = prefix + (field.alias or name), schemas[field.alias or name]
        if name not in described:
            raise ValueError(f"{section.__name__}.{name} needs a docstring on the line below it.")
        allowed = values({"enum": CHOICES[key]} if key in CHOICES else schema)
        default = "" if schema.get("default") in (None, [], {}) else code(schema["default"])
        yield f"| `{key}` | {allowed} | {default} | {described[name]} |"


def table(title: str, introduction: str, lines: list[str]) -> str:
    header = ["| Key | Values | Default | Description |", "|---|---|---|---|"]
    return "\n".join([f"## {title}", "", introduction, "", *header, *lines, ""])


def method_classes() -> list[type[Section]]:
    """Every class that declares keys of [method], each before its subclasses."""
    classes = (cls for each in registry.methods().values() for cls in each.settings.__mro__[::-1])
    return [cls for cls in dict.fromkeys(classes) if cls not in Section.__mro__]


def config_tables() -> Iterator[str]:
    yield table("General", "These keys come before the file's first table.", [*rows(Config)])
    for name, guides in GUIDES.items():
        if name == "method":
            classes, about = method_classes(), "The federated algorithm and its own settings."
        else:
            classes = [Config.model_fields[name].annotation]
            about = classes[0].__doc__
        lines = [row for section in classes for row in rows(section, f"{name}.")]
        yield table(f"`[{name}]`", f"{about} See {guides}.", lines)


def model_defaults() -> str:
    usual = flat(Config().model_dump(), depth=1)
    lines = ["## Defaults that depend on the model", "", "| Model | Defaults |", "|---|---|"]
    for kind, settings in KINDS_OF_MODEL.items():
        own = flat(Config(**settings).model_dump(exclude={"model"}), depth=1)
        changed = [
            f"`{key} = {json.dumps(value)}`" for key, value in own.items() if value != usual[key]
        ]
        lines.append(f"| {kind} | {', '.join(changed)} |")
    return "\n".join([*lines, ""])


def page() -> str:
    """The text of settings.md.

    Raises:
        ValueError: If a setting has no docstring.
    """
    policy = table("A site's policy", Policy.__doc__, [*rows(Policy)])
    return "\n".join([INTRODUCTION, *config_tables(), model_defaults(), policy])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
