"""The lists of built-in methods and kinds of task. Each new one adds a line here.

They live in higher packages, so they are named by module and imported on first use. Checking a
config imports all of them, also on a server, so none may import torch at its top level.
"""

from __future__ import annotations

import re
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sealfed.learning.task import Task
    from sealfed.methods.base import Method

# Each module defines METHOD.
METHODS = {
    "local": "sealfed.methods.local",
    "pooled": "sealfed.methods.pooled",
    "fedavg": "sealfed.methods.fedavg",
    "fedprox": "sealfed.methods.fedprox",
    "scaffold": "sealfed.methods.scaffold",
    "finetune": "sealfed.methods.finetune",
    "finetune-cv": "sealfed.methods.finetune_cv",
    "fedper": "sealfed.methods.fedper",
    "ditto": "sealfed.methods.ditto",
    "nbafl": "sealfed.methods.nbafl",
    "lora": "sealfed.methods.lora",
    "cka-lora": "sealfed.methods.cka_lora",
    "she-lora": "sealfed.methods.she_lora",
    "hetlora": "sealfed.methods.hetlora",
    "ffa-lora": "sealfed.methods.ffa_lora",
    "slora": "sealfed.methods.slora",
    "maskcrypt": "sealfed.methods.maskcrypt",
    "describe": "sealfed.methods.describe",
    "newton": "sealfed.methods.newton",
}

# Each module defines TASK. The first is the default.
TASKS = [
    "sealfed.learning.supervised_task",
    "sealfed.learning.language.task",
    "sealfed.learning.vision.task",
    "sealfed.statistics.regression_task",
    "sealfed.statistics.cohort_task",
]

TEXT_MODELS = ("lstm", "leaf-sent140")
DIGITS = "sklearn://digits"

# The settings that only a task which `takes_own_code` has, and all that can name a user's file.
OWN_CODE = ("data.loader", "train.loss", "eval.metrics", "model.options")
PLUGINS = ("model.name", "method.name", "data.loader", "train.loss", "eval.metrics")

_PLUGIN = re.compile(r"(.+\.py):(\w+)")


@cache
def methods() -> dict[str, Method]:
    return {name: import_module(module).METHOD for name, module in METHODS.items()}


@cache
def tasks() -> list[Task]:
    return [import_module(module).TASK for module in TASKS]


def model_names() -> list[str]:
    return [name for task in tasks() for name in task.models]


def task_for(model: str) -> Task | None:
    """The kind of task that this model.name belongs to. Built-in names come before folders."""
    candidates = [task for task in tasks() if model in task.models] or tasks()
    return next((task for task in candidates if task.accepts(model)), None)


def task_of(model: str | None, method: str | None, tune: str | None) -> Task | None:
    """As `task_for`, unless the method needs no model, or another way to train this one."""
    by_method = (task for task in tasks() if not task.has_model and method == task.method)
    task = next(by_method, None) or task_for(model or "")
    return task and task.variant(method, tune)


def plugin_parts(name: str) -> tuple[Path, str] | None:
    """The file and the name in it, if `name` has the form "file.py:function"."""
    match = _PLUGIN.fullmatch(name)
    return (Path(match[1]), match[2]) if match else None
