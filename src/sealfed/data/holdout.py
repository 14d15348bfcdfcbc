"""Divides a site's training examples into folds, and sets a share aside for validation."""

from dataclasses import replace

import torch

from sealfed.base import seeds
from sealfed.base.errors import DataError
from sealfed.config.settings import Config
from sealfed.data.examples import Examples, SiteData

_STEPS = 10**6  # Of a group's number, in deciding whether it is for validation.


def divided(sites: dict[str, SiteData], config: Config) -> list[dict[str, SiteData]]:
    """The sites' examples for the study's own model, and then for each of eval.folds.

    Raises:
        DataError: A fold would leave a site nothing to train on.
    """
    by_site = [
        [_with_validation(each, name, config) for each in (site, *_folds(site, name, config))]
        for name, site in sites.items()
    ]
    return [dict(zip(sites, parts, strict=True)) for parts in zip(*by_site, strict=True)]


def halves(examples: Examples, groups: torch.Tensor | None) -> list[Examples]:
    """Two random halves, each in a random order. A group's examples stay together."""
    order = torch.randperm(len(examples))
    numbers = torch.arange(len(order))
    if groups is not None:
        numbers = groups[order].unique(return_inverse=True)[1]  # A group's number is random too.
    return [examples.subset(order[numbers % 2 == half]) for half in range(2)]


def _with_validation(site: SiteData, name: str, config: Config) -> SiteData:
    """Move eval.validation_share of the training examples aside. Some are always left."""
    if not (share := config.eval.validation_share):
        return site
    if site.groups is None:
        places = _places(site.train, seeds.derive(config.seed, "validation", name)).double()
        held = ((places + 1) * share + 0.5).floor() > (places * share + 0.5).floor()
    else:
        held = site.groups // _STEPS % _STEPS < share * _STEPS
    training, validation = _divided(site, held & ~held.all())
    return replace(training, validation=validation)


def _folds(site: SiteData, name: str, config: Config) -> list[SiteData]:
    """Each training example is tested in one fold. A group has the same fold at every site."""
    if not (count := config.eval.folds):
        return []
    seed, numbers = seeds.derive(config.seed, "folds", name), site.groups
    if numbers is None:
        # The offset keeps small sites from all filling the first folds.
        numbers = _places(site.train, seed) + seed % count
    parts = [_divided(site, numbers % count == fold) for fold in range(count)]
    if not all(len(training.train) for training, _ in parts):
        raise DataError(
            f'Site "{name}" has too few training rows, or groups of them, for eval.folds: they '
            "all fall in one fold. Leave the site out, or remove eval.folds."
        )
    return [replace(rest, test=held) for rest, held in parts]


def _places(examples: Examples, seed: int) -> torch.Tensor:
    """Each example's place in a random order, class by class, so every nth is a fair sample."""
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(seed))
    if examples.has_classes():
        order = order[examples.targets()[order].argsort(stable=True)]
    return order.argsort()


def _divided(site: SiteData, held: torch.Tensor) -> tuple[SiteData, Examples]:
    [kept], [moved] = torch.where(~held), torch.where(held)
    groups = None if site.groups is None else site.groups[kept]
    return replace(site, train=site.train.subset(kept), groups=groups), site.train.subset(moved)
