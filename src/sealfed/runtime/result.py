"""What a run gives back."""

import shutil
from dataclasses import asdict, dataclass, field
from functools import reduce
from itertools import starmap
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from sealfed.base.arrays import Tensors
from sealfed.base.errors import ConfigError
from sealfed.base.files import writing
from sealfed.config import loading
from sealfed.config.settings import Config
from sealfed.data import scaling
from sealfed.data.schema import Schema
from sealfed.learning import selection
from sealfed.learning.weights import Weights
from sealfed.output import notebook
from sealfed.output.run_folder import CARD, FORMAT, RunFolder, write_json
from sealfed.protocol.state import State
from sealfed.runtime.site_training import models


@dataclass
class Result:
    """The models and scores of a finished run, as `run` and `join` return them.

    A notebook shows it as a table of the summary.

    Attributes:
        config: The settings, with the defaults that depend on the data filled in.
        schema: The model's inputs and labels, as the sites agreed on them.
        folder: The run's folder, if it has one.
        summary: The contents of summary.json.
        rounds: The lines of rounds.jsonl.
        site_scores: For each site in this process, the models' scores on its own test rows.
    """

    config: Config
    schema: Schema
    folder: Path | None
    weights: Weights = field(repr=False)
    states: dict[str, State] = field(repr=False)
    summary: dict[str, Any] = field(default_factory=dict)
    rounds: list[dict[str, Any]] = field(default_factory=list, repr=False)
    site_scores: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)

    def _repr_html_(self) -> str:
        return notebook.of_run(self.summary)

    def to_dataframe(self) -> pd.DataFrame:
        """The figures of each round.

        Returns:
            A row for each of `rounds`, indexed by the round's number. Scores and the method's
            figures have a column each, under a dotted name such as "global.accuracy".
        """
        rows = []
        for line in self.rounds:
            groups = {name: line.get(name) or {} for name in ("global", "personal", "figures")}
            rows.append({k: v for k, v in line.items() if k not in groups} | loading.flat(groups))
        return pd.DataFrame(rows, columns=None if rows else ["round"]).set_index("round")

    def tensors(self, site: str | None = None) -> Tensors | None:
        """Like `state_dict`, without frozen tensors and with tied ones only once."""
        if site is None:
            return models(self._latest(), self.weights)["global"]
        return selection.current(self.states[site].shared | self.states[site].personal)

    def state_dict(self, site: str | None = None) -> Tensors | None:
        """A model's weights, for `load_state_dict`.

        Args:
            site: The site whose final model is wanted. None means the global model.

        Returns:
            The weights, or None if the method has no global model, as with local and fedper.
        """
        tensors = self.tensors(site)
        return None if tensors is None else self.weights.export(tensors)

    def model(self, site: str | None = None) -> nn.Module:
        """A model as a new module on the CPU, in evaluation mode.

        Args:
            site: The site whose final model is wanted. None means the global model.

        Returns:
            The module. It takes inputs that have been through `standardise`.

        Raises:
            ConfigError: No site is named, and the method has no global model.
        """
        state = self.tensors(site)
        if state is None:
            raise ConfigError("This method has no global model. Name a site, as in model('north').")
        return self.weights.module(state).eval()

    @property
    def scaling(self) -> Tensors:
        """The mean and std of each column or channel. Empty for data that came from Python."""
        return self._latest().scaling

    def standardise(self, inputs: torch.Tensor) -> torch.Tensor:
        """A batch of raw inputs, scaled as they were for training."""
        return scaling.standardise(self.scaling, inputs) if self.scaling else inputs

    def save(self, folder: RunFolder) -> None:
        """Write each model with all that `predict` needs, so that its folder can be moved."""
        card = {"format": FORMAT, "model": self.config.model.name, **asdict(self.schema)}
        card["scaling"] = {name: part.tolist() for name, part in self.scaling.items()} or None
        if own_code := self.config.own_code():
            settings = reduce(loading.merged, starmap(loading.nested, own_code.items()))
            card["own_code"] = loading.anchored(settings, Path())
        places = {site: folder.path / "sites" / name for site, name in folder.names.items()}
        for site, place in [(None, folder.path / "global"), *places.items()]:
            if (state := self.tensors(site)) is None:
                continue
            scores = self.site_scores.get(site) if site else None
            with writing(place):
                self._replace(place, state, card | {"site": site, "scores": scores})

    def _replace(self, place: Path, state: Tensors, card: dict[str, Any]) -> None:
        """The model that is there stays whole until every file of the new one is written."""
        draft = place / ".part"
        draft.mkdir(parents=True, exist_ok=True)
        try:
            self.weights.save(state, draft)
            write_json(draft / CARD, card)
            for file in list(draft.iterdir()):
                file.replace(place / file.name)
        finally:
            shutil.rmtree(draft)

    def _latest(self) -> State:
        return max(self.states.values(), key=lambda state: state.round)
