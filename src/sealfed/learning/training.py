"""Local training. One trainer, and so one live model, serves all simulated sites."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import islice, starmap
from typing import Any

import torch
from torch import nn

from sealfed.base.arrays import Tensors
from sealfed.base.errors import ConfigError
from sealfed.base.wording import listed, loosely
from sealfed.config.settings import TrainConfig
from sealfed.data import generators
from sealfed.data.examples import Examples
from sealfed.data.schema import Schema
from sealfed.learning import layers, optimizers, schedules
from sealfed.learning.weights import Weights

Sums = dict[str, Any]
"""Numbers or arrays, summed over test examples, which add up across sites.

Each has a "loss" and its "count".
"""

Scores = dict[str, Any]
"""By name, a number or None. A name that ends in _ci has a 95% interval, as [low, high]."""


Parameters = Mapping[str, nn.Parameter]
Gradients = Callable[["Trainer", Examples, Parameters, int], AbstractContextManager[Iterator[None]]]
"""Gives a number of steps, each of which leaves a batch's gradient in the parameters."""


@contextmanager
def _plain_gradients(
    trainer: "Trainer", examples: Examples, parameters: Parameters, steps: int
) -> Iterator[Iterator[None]]:
    yield starmap(trainer.backward, examples.prefetched(islice(trainer.batches(examples), steps)))


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """For one local training, on the loss + μ / 2 · ‖w - proximal_center‖² + penalty(w)."""

    epochs: int | None = None
    lr: float | None = None
    lr_factor: float = 1.0  # The schedule's, for this round.
    proximal_center: Tensors | None = None
    proximal_mu: float = 0.0
    penalty: Callable[[Parameters], torch.Tensor] | None = None
    frozen: Collection[str] = ()
    rounds_trained: int = 0
    gradients: Gradients = _plain_gradients


class Trainer(ABC):
    """The training loop. A subclass defines the loss and the scores."""

    loss_by_row = False  # Whether a batch's loss is known to be the mean of its rows' own.

    def __init__(self, weights: Weights, config: TrainConfig, schema: Schema) -> None:
        self.weights, self.model = weights, weights.model
        self.device = next(iter(weights.parameters.values())).device
        self._config = config
        chosen = _class_weights(config, schema)
        self.class_weights = None if chosen is None else torch.tensor(chosen, device=self.device)
        self._normalises = any(
            isinstance(module, nn.modules.batchnorm._BatchNorm) for module in self.model.modules()
        )

    @abstractmethod
    def losses(self, examples: Any, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        """A loss for each micro-batch. They add up to the batch's mean loss."""

    @abstractmethod
    def _sums(self, examples: Any, rows: torch.Tensor, final: bool) -> Sums:
        """Sums over these rows. They have the same keys for any rows, even for none."""

    @abstractmethod
    def _scores(self, sums: Mapping[str, Any], loss: float | None) -> Scores:
        """The scores other than the loss."""

    def class_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The weighted sum of cross-entropies, for training. Scores are never weighted."""
        weights = None if self.class_weights is None else self.class_weights.to(logits)
        return nn.functional.cross_entropy(logits, labels, weights, reduction="sum")

    def seed(self, seed: int) -> None:
        generators.seed_all(seed)
        # torch.manual_seed also prepares each kind of accelerator, which takes milliseconds.
        if self.device.type != "cpu":
            torch.manual_seed(seed)

    def train(self, start: Tensors, examples: Examples, options: TrainingOptions) -> Tensors:
        """Train from `start`, with a new optimiser."""
        self.weights.load(start)
        self.weights.training_mode(options.frozen)
        config, center, size = self._config, options.proximal_center, len(examples)
        live = {
            name: p for name, p in self.weights.parameters.items() if name not in options.frozen
        }
        optimizer = optimizers.build(config, list(live.values()), self.weights.new_head)
        proximal_pairs = [
            (parameter, center[name].to(parameter))
            for name, parameter in live.items()
            if center and options.proximal_mu and name in center
        ]
        rates = self.learning_rates(size, options)
        gradients = options.gradients(self, examples, live, len(rates))
        # Only SGD on the loss alone can use sparse gradients, as of nn.Embedding(sparse=True).
        additions = config.weight_decay, config.max_grad_norm, proximal_pairs, options.penalty
        dense = config.optimizer != "sgd" or any(additions)
        with self.weights.restored(), gradients as steps:
            for lr, _ in zip(rates, steps, strict=False):  # A spent privacy budget ends it early.
                if dense:
                    _make_dense(live.values())
                if config.max_grad_norm:
                    nn.utils.clip_grad_norm_(live.values(), config.max_grad_norm)
                if options.penalty:
                    options.penalty(live).backward()
                for parameter, target in proximal_pairs:
                    if parameter.grad is None:
                        parameter.grad = torch.zeros_like(parameter)
                    parameter.grad.add_(parameter.detach() - target, alpha=options.proximal_mu)
                optimizer(lr)
            return self.weights.read(start)

    def learning_rates(self, size: int, options: TrainingOptions) -> list[float]:
        """The rate of each step in one training on `size` examples."""
        lr = options.lr_factor * (self._config.lr if options.lr is None else options.lr)
        taken, steps = options.rounds_trained * self.steps(size), self.steps(size, options.epochs)
        return [lr * factor for factor in schedules.of_steps(self._config, taken, steps)]

    def steps(self, size: int, epochs: int | None = None) -> int:
        """The number of steps in one training on `size` examples. `epochs` overrides the config."""
        config = self._config
        if config.steps and not epochs:
            return config.steps
        batches = len(self._split(torch.arange(size), config.batch_size))
        return (epochs or config.epochs or 1) * batches

    def batches(self, examples: Examples) -> Iterator[torch.Tensor]:
        """Batches of row numbers, from endless shuffled epochs."""
        while True:
            yield from self._split(torch.randperm(len(examples)), self._config.batch_size)

    def backward(self, examples: Examples, rows: torch.Tensor) -> None:
        """Leave the gradient of these rows' mean loss in the parameters."""
        for parameter in self.weights.parameters.values():
            parameter.grad = None
        for loss in self.losses(examples, rows):
            loss.backward()

    def gradient(self, state: Tensors, examples: Examples, rows: int) -> Tensors:
        """The gradient of the loss at `state`, on one random batch of `rows` examples."""
        self.weights.load(state)
        self.weights.training_mode()
        with self.weights.restored():
            self.backward(examples, torch.randperm(len(examples))[:rows])
        return self.weights.gradients()

    @torch.no_grad()
    def score(self, state: Tensors | None, examples: Examples, rows: int, final: bool) -> Sums:
        """Sums over the first `rows` examples, or zeros with no model. Slow ones need `final`."""
        if state:
            self.weights.load(state)
        self.model.eval()
        chosen = torch.arange(min(rows, len(examples)) if state else 0)
        with self.weights.restored():
            sums = self._sums(examples, chosen, final)
        finite = abs(sums["loss"]) < torch.finfo(torch.float32).max
        return sums | {"loss": sums["loss"] if finite else 0.0, "diverged": not finite}

    def report(self, sums: Mapping[str, Any]) -> Scores | None:
        if not sums["count"]:
            return None
        loss = None if sums["diverged"] else sums["loss"] / sums["count"]
        return {"loss": loss} | self._scores(sums, loss)

    @torch.no_grad()
    def check_examples(self, examples: Examples) -> None:
        """Raise now whatever the model and the loss would raise on these examples."""
        self.model.eval()
        float(sum(self.losses(examples, examples.trial_rows())))

    def trace(self, examples: Examples) -> None:
        """Find the order in which the model uses its parameters."""
        with self.weights.restored(), layers.ParameterUse(self.weights.parameters.items()) as use:
            self.check_examples(examples)
        self.weights.order_of_use = use.order

    def _split(self, rows: torch.Tensor, size: int) -> list[torch.Tensor]:
        batches = list(rows.split(size))
        # Batch normalisation cannot train on a last batch of one.
        if self._normalises and len(batches[-1]) == 1:
            batches[-2:] = [torch.cat(batches[-2:])]
        return batches


def _make_dense(parameters: Iterable[nn.Parameter]) -> None:
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()


def _class_weights(config: TrainConfig, schema: Schema) -> list[float] | None:
    """Scaled to a mean of 1 over the training rows, so that the learning rate keeps its meaning."""
    if config.class_weights is None:
        return None
    if not (schema.labels and schema.counts):
        raise ConfigError("train.class_weights needs classes, read from a table or from files.")
    names, weights = list(map(loosely, schema.labels)), [1 / count for count in schema.counts]
    if isinstance(config.class_weights, dict):
        given = {loosely(name): weight for name, weight in config.class_weights.items()}
        if odd := given.keys() - set(names):
            raise ConfigError(
                f"train.class_weights names {listed(odd)}. The labels are {listed(schema.labels)}."
            )
        weights = [given.get(name, 1.0) for name in names]
    total = sum(weight * count for weight, count in zip(weights, schema.counts, strict=True))
    return [weight * sum(schema.counts) / total for weight in weights]


def device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f'train.device is "{name}", which cannot be used: {reason}') from None
