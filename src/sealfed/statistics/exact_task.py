"""What all studies with exact results have in common. A server imports this, so no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sealfed.base.errors import ConfigError
from sealfed.learning.task import Task, TaskInputs

if TYPE_CHECKING:
    from sealfed.config.settings import Config


class ExactTask(Task):
    is_exact = True
    fixed = {"rounds": 1, "fraction": 1.0}

    def check(self, config: Config) -> None:
        name = f'"{config.model.name if self.has_model else self.method}"'
        if config.privacy.on:
            raise ValueError(
                f"{name} gives exact results, which have no ε. Remove [privacy], or train a "
                'model such as "mlp" by DP-SGD.'
            )
        if config.deploy.absence == "continue":
            raise ValueError(
                f"{name} gives exact results, so sums with and without a site would differ by "
                'exactly that site\'s data. Set deploy.absence = "wait".'
            )

    def require_files(self, inputs: TaskInputs) -> None:
        if any(part is not None for part in (inputs.model, inputs.sites, inputs.loss)):
            raise ConfigError(
                "Exact statistics need named columns, and take no model=, sites= or loss=. "
                "Write each site's table to a file, and name the files in data.path."
            )
