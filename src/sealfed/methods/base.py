"""`Method` declares an algorithm, and `Learner` is the site that it runs on.

A server imports every method to check its config, so torch is imported only inside functions.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from sealfed.base import arrays, seeds
from sealfed.base.arrays import Tensors
from sealfed.base.timing import Timer
from sealfed.config.method_settings import MethodSettings
from sealfed.methods import server_optimizers
from sealfed.protection.requests import ClearRequest, MeanRequest, SumRequest, share

if TYPE_CHECKING:
    import torch

    from sealfed.config.settings import Config
    from sealfed.data.examples import Examples
    from sealfed.learning.dp.account import Account
    from sealfed.learning.training import Parameters, Trainer, TrainingOptions
    from sealfed.learning.weights import Weights
    from sealfed.methods.outliers import UpdateSize

Round = Generator[MeanRequest | ClearRequest | SumRequest, Any, None]

Arrays = Mapping[str, Any]
ServerStep = Callable[[Any, Sequence[Arrays], Sequence[float]], Arrays]
"""Maps the [method] settings, and each site's arrays and weight, to what every site gets back."""


@dataclass(frozen=True, kw_only=True)
class SiteResources:
    """What only a real site has. An audit replays a round from its totals, without these."""

    data: Examples  # The training examples, standardised.
    trainer: Trainer
    account: Account  # Of the privacy budget that this site has spent.
    secret: Callable[[str], bytes]  # For a purpose, 32 bytes that all sites and no server know.
    groups: torch.Tensor | None = None  # With data.group, a number for each example's group.
    # For a method that `pools`: the latest model by its round. The process's sites share this dict.
    pooled_model: dict[int, Tensors] = field(default_factory=dict)


@dataclass(kw_only=True)
class Learner:
    """One site during one round, as a method sees it.

    Only `shared` and `personal` outlive the round. The site's own model is `shared | personal`.
    A method may keep tensors that are not the model's in either.

    Attributes:
        name: The site's name.
        round: The round's number, from 1.
        config: The study's settings.
        shared: The global state. It must end each round the same at every site.
        personal: The state that never leaves this site.
        rounds_trained: How many earlier rounds this site took part in.
        rank: The rank of this site's LoRA adapter, if the model has one.
        budget: How many columns of each LoRA matrix this site can afford to encrypt.
        figures: Values for the method to report in rounds.jsonl and the summary.
    """

    name: str
    round: int
    config: Config
    shared: Tensors
    personal: Tensors = field(default_factory=dict)
    rounds_trained: int = 0
    rank: int | None = None
    budget: int | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    resources: SiteResources | None = None
    timer: Timer = field(default_factory=Timer)
    update_size: UpdateSize | None = None  # How far the round's first `train` moved the model.

    @property
    def settings(self) -> MethodSettings:
        """The config's [method] table."""
        return self.config.method

    @property
    def local(self) -> SiteResources:
        """This site's data, trainer, privacy account and secret."""
        assert self.resources is not None, "A replayed round has no local data."
        return self.resources

    @property
    def data(self) -> Examples:
        """The training examples."""
        return self.local.data

    @property
    def trainer(self) -> Trainer:
        """The training loop, which holds the live model."""
        return self.local.trainer

    @property
    def examples(self) -> int:
        """The number of training examples."""
        return len(self.data)

    @property
    def buffers(self) -> Collection[str]:
        """The names of the model's buffers, such as batch statistics."""
        return self.trainer.weights.buffers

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
        """Train on this site's data with a new optimiser, by DP-SGD if [privacy] is set.

        Args:
            start: The model's state to start from. It is not changed.
            epochs: Replaces train.epochs or train.steps.
            lr: Replaces train.lr. The schedule and the warm-up apply to it too.
            anchor: The centre of a proximal term, pull / 2 · ‖w - anchor‖², as in FedProx.
            pull: That term's weight, μ.
            penalty: Maps the live parameters to a term for the loss. It must not read the data.
            frozen: The names of parameters to leave as they are.

        Returns:
            The model's state after training.

        Raises:
            UpdateError: If training gave values that are not finite.
        """
        from sealfed.methods.outliers import UpdateSize

        options = replace(
            self._options(epochs, lr),
            proximal_center=anchor,
            proximal_mu=pull,
            penalty=penalty,
            frozen=frozen,
        )
        if self.config.privacy.on:
            from sealfed.learning.dp import dpsgd  # Opacus is slow to import.

            private = partial(dpsgd.gradients, self.config, self.local.account)
            options = replace(options, gradients=private)
        trained = self.timer("train", self.trainer.train, start, self.data, options)
        for name, tensor in trained.items():
            arrays.peak(name, arrays.to_numpy(tensor))  # Raises if a value is not finite.
        # Clipping, or Adam's scaling, already bounds how far any data can move a model.
        train, weights = self.config.train, self.trainer.weights
        if self.update_size is None and train.optimizer == "sgd" and not weights.is_private:
            lr_sum = self.trainer.steps(self.examples, epochs) * (train.lr if lr is None else lr)
            self.update_size = UpdateSize.of(start, trained, weights.parameters, lr_sum)
        return trained

    def lr_sum(self) -> float:
        """The sum of the learning rates over the steps of `train`, in this round."""
        return sum(self.trainer.learning_rates(self.examples, self._options()))

    def _options(self, epochs: int | None = None, lr: float | None = None) -> TrainingOptions:
        from sealfed.learning import schedules
        from sealfed.learning.training import TrainingOptions

        factor = schedules.of_round(self.config, self.round)
        return TrainingOptions(
            epochs=epochs, lr=lr, lr_factor=factor, rounds_trained=self.rounds_trained
        )

    def average(self, trained: Tensors) -> Generator[MeanRequest, Any, Tensors]:
        """FedAvg's aggregation: `site.shared = yield from site.average(trained)`.

        Args:
            trained: This site's tensors. Only those that `shared` also has are sent.

        Returns:
            `shared`, with those tensors replaced by the sites' mean, weighted by examples.
            With method.server_optimizer, the parameters take its step towards that mean.
        """
        return self.server_step((yield from self.mean(trained)))

    def mean(self, trained: Tensors) -> Generator[MeanRequest, Any, Tensors]:
        """The first half of `average`: the sites' mean of those tensors that `shared` also has."""
        values = {name: trained[name] for name in self.shared if name in trained}
        # Buffers travel whole: as changes, variances can come back negative.
        buffers = [name for name in self.buffers if name in values]
        origin = {name: self.shared[name] for name in values.keys() - buffers}
        mean: Tensors = yield share(values, self.examples, origin=origin, precise=buffers)
        return clamp_variances(mean)

    def server_step(self, mean: Tensors) -> Tensors:
        """The second half of `average`: the next `shared`, with the server optimiser's state."""
        names = [name for name in self.trainer.weights.parameters if name in mean]
        return server_optimizers.step(self.settings, self.round, self.shared, mean, names)


def step_seed(config: Config, site: str, round: int, step: int) -> int:
    """Each site, round and step has its own random stream. A step ends at each request."""
    return seeds.derive(config.seed, site, round, step)


def clamp_variances(mean: Tensors) -> Tensors:
    """The noise of ckks-classic can take a running variance of 0 below zero."""
    return {name: t.relu() if name.endswith("running_var") else t for name, t in mean.items()}


RoundFunction = Callable[[Learner], Round | None]

# Checkpoints hold a digest of a method from Python. These fields are not part of that digest.
_TRAIT = {"digested": False}


@dataclass(frozen=True)
class Method:
    """A federated algorithm: one site's round, its hooks, and its traits.

    Args:
        round: Takes a `Learner`. It is a generator that yields requests for sums, or a plain
            function if nothing is shared.
        private: `private(settings, weights)` names the tensors that start in `personal`.
        finish: Like `round`, and run once at every site after the last round.
        trainings: How often a round calls `train`, for spreading privacy.epsilon.
        last_epochs: `last_epochs(settings)` is how long `finish` trains, for the same purpose.
        adds_noise: Whether the method adds its own noise for privacy, in place of DP-SGD.
        begin: Like `round`, and run once before the first. It may change only `shared`.

    The other fields count only for a method that is listed in `config.registry`.

    Attributes:
        settings: The keys that it adds to the [method] table.
        trains: Whether it needs a whole model or a LoRA adapter, takes either, or fits a
            regression exactly.
        pools: Whether a site's `data` is the rows of all sites, which needs a simulation.
        validates: Whether it scores models on the training rows, which DP-SGD does not cover.
        trains_first: Whether a round trains before its first request. An audit then knows from
            the seed which rows were used.
        turning_points: `turning_points(settings)` lists the rounds that work otherwise than the
            round before. `plan` prices each of them.
        clear_steps: By name, the server's side of each `ClearRequest` that it makes. A method
            with any is selective: the server can read part of each update.
        server_settings: The keys that those steps read. The server is told no others.
    """

    round: RoundFunction
    private: Callable[[Any, Weights], Collection[str]] | None = None
    finish: RoundFunction | None = None
    trainings: int = 1
    last_epochs: Callable[[Any], int] | None = None
    adds_noise: bool = False
    _: KW_ONLY
    begin: RoundFunction | None = field(default=None, metadata=_TRAIT)
    validates: bool = field(default=False, metadata=_TRAIT)
    pools: bool = field(default=False, metadata=_TRAIT)
    settings: type[MethodSettings] = field(default=MethodSettings, metadata=_TRAIT)
    trains: Literal["model", "adapter", "either", "regression"] = field(
        default="model", metadata=_TRAIT
    )
    trains_first: bool = field(default=True, metadata=_TRAIT)
    turning_points: Callable[[Any], list[int]] | None = field(default=None, metadata=_TRAIT)
    clear_steps: Mapping[str, ServerStep] = field(default_factory=dict, hash=False, metadata=_TRAIT)
    server_settings: Collection[str] = field(default=(), metadata=_TRAIT)


def if_never_sampled(personalise: Callable[[Learner], object]) -> RoundFunction:
    """A `finish` hook that gives a personal model to each site that was sampled in no round."""

    def finish(site: Learner) -> None:
        if not site.rounds_trained:
            personalise(site)

    return finish
