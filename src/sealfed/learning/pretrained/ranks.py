"""Each site's rank, and the global adapter that a run starts from."""

from collections.abc import Collection
from itertools import cycle

from sealfed.base import lowrank, seeds
from sealfed.base.arrays import Tensors
from sealfed.base.errors import ConfigError
from sealfed.base.wording import suggestion
from sealfed.config.settings import Config
from sealfed.learning.pretrained import lora_state
from sealfed.learning.pretrained.adapter import Adapter
from sealfed.learning.task import SiteIdentity

_DEFAULT_RANK = 8


def of_sites(
    config: Config, names: Collection[str], identity: SiteIdentity | None
) -> dict[str, int]:
    return by_site("rank", config.method.ranks or [_DEFAULT_RANK], names, identity)


def start(adapter: Adapter, config: Config, ranks: dict[str, int]) -> dict[str, int]:
    """Bring the adapter to the largest rank, as an SVD. Returns the ranks that the sites train."""
    state = adapter.read()
    # A saved adapter keeps its whole rank, even if no site trains at it.
    saved = lora_state.rank(state) if config.model.adapter else 0
    if saved and not config.method.ranks:
        ranks = dict.fromkeys(ranks, saved)
    adapter.load(_as_svd(state, max(saved, *ranks.values()), config.seed))
    return ranks


def by_site(
    noun: str,
    setting: list[int] | dict[str, int],
    names: Collection[str],
    identity: SiteIdentity | None,
) -> dict[str, int]:
    key = f"method.{noun}s"
    if identity:
        # A table may name sites that were added after this one's kit was made.
        names = [identity.name, *setting] if isinstance(setting, dict) else identity.everyone
    if isinstance(setting, list):
        if len(setting) > len(names):
            raise ConfigError(f"{key} has {len(setting)} {noun}s for {len(names)} sites.")
        return dict(zip(sorted(names), cycle(setting)))
    if unknown := setting.keys() - set(names):
        name = min(unknown)
        raise ConfigError(f'{key} names "{name}", which is no site.{suggestion(name, names)}')
    if missing := set(names) - setting.keys():
        raise ConfigError(f'{key} has no {noun} for the site "{min(missing)}".')
    return dict(sorted(setting.items()))


def _as_svd(state: Tensors, rank: int, seed: int) -> Tensors:
    return state | lora_state.tensors(
        {
            name: lowrank.truncated(factors, rank, seeds.derive(seed, "start", name))
            for name, factors in lora_state.matrices(state).items()
        }
    )
