"""What a method is, and what it has to work with."""

from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from sealfed.base import arrays
from sealfed.base.arrays import Tensors
from sealfed.base.timing import Timer
from sealfed.config.settings import Config, MethodConfig
from sealfed.data.examples import Examples
from sealfed.learning.dp.account import Account
from sealfed.learning.training import Parameters, Trainer, TrainingOptions
from sealfed.learning.weights import Weights
from sealfed.methods.outliers import Movement
from sealfed.protection.requests import ClearRequest, MeanRequest, SumRequest, share

Round = Generator[MeanRequest | ClearRequest | SumRequest, Any, None]


@dataclass
class Learner:
    """One site during one round. What a method leaves in `shared` and `personal` is kept.

    `shared` must end up the same at every site. The site's own model is `shared | personal`.
    Entries that are not the model's are kept too, so a method can store its own tensors there.
    """

    name: str
    round: int
    rounds_trained: int
    config: Config
    shared: Tensors
    personal: Tensors
    data: Examples
    trainer: Trainer
    timer: Timer
    secret: Callable[[str], bytes]  # For a purpose, 32 bytes that all sites and no server know.
    account: Account  # Of the privacy that this site has spent.
    rank: int | None = None  # Of this site's adapter, if the model has one.
    budget: int | None = None  # The columns of each matrix that it can afford to hide.
    present: int = 0  # The number of sites in the last sum.
    figures: dict[str, Any] = field(default_factory=dict)  # For rounds.jsonl and the summary.
    movement: Movement | None = None  # In the round's first training.

    @property
    def settings(self) -> MethodConfig:
        return self.config.method

    @property
    def examples(self) -> int:
        return len(self.data)

    def train(
        self,
        start: Tensors,
        *,
        epochs: int | None = None,
        lr: float | None = None,
        anchor: Tensors | None = None,
        pull: float = 0.0,
        penalty: Callable[[Parameters], torch.Tensor] | None = None,
        frozen: Collection[str] = (),
    ) -> Tensors:
        """The model after training on this site's data, drawn towards `anchor` by `pull`.

        `penalty` maps the live parameters to a term for the loss. It must not read the data.
        """
        course = TrainingOptions(epochs, lr, anchor, pull, penalty, frozen, self.rounds_trained)
        if self.config.privacy.on:
            from sealfed.learning.dp import dpsgd  # Opacus is slow to import.

            course = replace(course, gradients=partial(dpsgd.gradients, self.config, self.account))
        trained = self.timer("train", self.trainer.train, start, self.data, course)
        for name, tensor in trained.items():
            arrays.peak(name, arrays.to_numpy(tensor))
        # Clipping, or Adam's scaling, already bounds how far any data can move a model.
        train, weights = self.config.train, self.trainer.weights
        if self.movement is None and train.optimizer == "sgd" and not weights.guarded:
            effort = self.trainer.steps(self.examples, epochs) * (train.lr if lr is None else lr)
            self.movement = Movement.of(start, trained, weights.parameters, effort)
        return trained

    def average(self, trained: Tensors) -> Generator[MeanRequest, Any, Tensors]:
        """`shared`, with its tensors replaced by the sites' mean of `trained`, weighted by size."""
        values = {name: trained[name] for name in self.shared if name in trained}
        # Buffers travel whole: as changes, variances can come back negative.
        buffers = [name for name in self.trainer.weights.buffers if name in values]
        origin = {name: self.shared[name] for name in values.keys() - buffers}
        mean: Tensors = yield share(values, self.examples, origin=origin, precise=buffers)
        return self.shared | with_true_variances(mean)


def with_true_variances(mean: Tensors) -> Tensors:
    """Only ckks-classic has noise that can take a variance of 0 below it."""
    return {name: t.relu() if name.endswith("running_var") else t for name, t in mean.items()}


Steps = Callable[[Learner], Round | None]


@dataclass(frozen=True)
class Method:
    """A round, and optionally which tensors never leave a site and a last step at home."""

    round: Steps
    private: Callable[[MethodConfig, Weights], Collection[str]] | None = None
    finish: Steps | None = None
    # For spreading privacy.epsilon: calls of `train` in a round, and epochs in `finish`.
    trainings: int = 1
    last_epochs: Callable[[MethodConfig], int] | None = None
    adds_noise: bool = False


def if_never_sampled(personalise: Callable[[Learner], object]) -> Steps:
    """A last step that gives a personal model to each site that no round has."""

    def finish(site: Learner) -> None:
        if not site.rounds_trained:
            personalise(site)

    return finish
