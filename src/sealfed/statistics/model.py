"""A fitted regression as a PyTorch module, so that it is scored and saved as any model is."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from sealfed.base.arrays import Floats, Tensors
from sealfed.base.errors import DataError
from sealfed.config.settings import Config
from sealfed.data.agreement import secure_sums
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.examples import Examples
from sealfed.data.schema import Schema
from sealfed.learning.supervised import Loss, Supervised
from sealfed.learning.training import Scores, Sums
from sealfed.statistics import cox, likelihoods
from sealfed.statistics.design import Design, made_alike
from sealfed.statistics.likelihoods import FAMILIES


class Regression(nn.Module):
    """From standardised inputs to two logits, a mean, or a hazard relative to the centre's."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.design = Design(**schema.found["design"])
        weights = torch.tensor(schema.found["weights"], dtype=torch.float64)
        self.intercept = nn.Parameter(weights[:1].clone())
        self.weight = nn.Parameter(weights[1:].clone())

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        linear = inputs[:, self.design.inputs] @ self.weight[:, None] + self.intercept
        if self.design.family == "logistic":
            return torch.cat([torch.zeros_like(linear), linear], 1)
        return linear if self.design.family == "linear" else linear.exp()


def _poisson_loss(means: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Half the mean deviance."""
    return (torch.xlogy(counts, counts / means) - counts + means).mean()


_LOSSES: dict[str, Loss] = {
    "linear": nn.functional.mse_loss,
    "poisson": _poisson_loss,
    "cox": lambda hazards, outcomes: hazards.sum(),  # Only a trial: Cox's is not one for each row.
}


class RegressionTrainer(Supervised):
    """It takes Newton steps over all sites, and never a gradient step of its own."""

    def __init__(self, config: Config, schema: Schema) -> None:
        model = Regression(schema)
        self.design, self._rows = model.design, schema.found.get("fit", {}).get("rows")
        on_the_cpu = config.train.model_copy(update={"device": "cpu"})
        super().__init__(model, on_the_cpu, _LOSSES.get(self.design.family), schema)

    def refitted(self, state: Tensors, examples: Examples) -> Summing[Tensors]:
        """The fit to all sites' examples. On all complete rows, it is the one from the opening."""
        if (yield from secure_sums.total(len(examples))) > self._rows - 0.5:
            return state
        try:
            _, weights = yield from self.design.fit(*self._arrays(examples), _weights(state))
        except DataError as error:
            raise DataError(f"In one of eval.folds: {error}") from None
        alike = torch.from_numpy((yield from made_alike(weights)))
        return {"intercept": alike[:1], "weight": alike[1:]}

    def site_effect(self, state: Tensors, examples: Examples) -> Tensors:
        """The site's own intercept, if the model has site effects."""
        if not self.design.site_effects or self.design.family == "cox":
            return {}
        (x, y), family = self._arrays(examples), FAMILIES[self.design.family]
        own = likelihoods.site_effect(family, y[:, 0], x @ _weights(state)[1:])
        intercept = state["intercept"]
        return {"intercept": intercept if own is None else torch.full_like(intercept, own)}

    def _sums(self, examples: Examples, rows: torch.Tensor, final: bool) -> Sums:
        if self.design.family != "cox":
            return super()._sums(examples, rows, final)
        (x, y), weights = self._arrays(examples, rows), _weights(self.weights.read())
        with np.errstate(all="ignore"):
            loss = -cox.partial_likelihood(x, *y.T)(weights[1:]).log_likelihood
        pairs = cox.concordant_pairs(self.design.linear_predictor(x, weights), *y.T)
        return {"count": len(rows), "loss": loss, "pairs": pairs}

    def _scores(self, sums: Mapping[str, Any], loss: float | None) -> Scores:
        if self.design.family != "cox":
            return super()._scores(sums, loss)
        return {"accuracy": None} | cox.scores(sums["pairs"])

    def _arrays(self, examples: Examples, rows: Any = None) -> tuple[Floats, Floats]:
        x, y = examples.batch(torch.arange(len(examples)) if rows is None else rows)
        return x.numpy()[:, self.design.inputs], (y if y.ndim > 1 else y[:, None]).double().numpy()


def _weights(state: Tensors) -> Floats:
    return torch.cat([state["intercept"], state["weight"]]).numpy()
