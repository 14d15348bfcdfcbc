"""Leave-one-site-out validation: how a model does at a site that had no part in it.

Its totals differ by exactly one site, which would give away that site's, so it is never deployed.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from sealfed.base.errors import ConfigError, DataError, FederationError, explain
from sealfed.config.settings import Config
from sealfed.data import scaling
from sealfed.data.examples import SiteData
from sealfed.data.schema import Schema
from sealfed.learning.task import LocalData, Setup
from sealfed.learning.training import Scores
from sealfed.runtime.result import Result
from sealfed.runtime.site_training import models
from sealfed.runtime.study import Study, StudyDraft

log = logging.getLogger(__name__)

Simulate = Callable[[StudyDraft], Result]


def scores(draft: StudyDraft, study: Study, simulate: Simulate) -> dict[str, Scores | None]:
    """By site, the scores on all its rows of the global model that the other sites train.

    The others agree on their own categories and scaling too. If they cannot train, it is None.

    Raises:
        ConfigError: There are under three sites, or the method has no global model.
    """
    if len(study.sites) < 3:
        raise ConfigError("eval.leave_one_site_out needs three sites, so that two are left.")
    if models(study.start, study.trainer.weights)["global"] is None:
        raise ConfigError(
            f'eval.leave_one_site_out needs a global model, and "{draft.config.method.name}" has '
            "none. Remove it, or use a method such as fedavg."
        )
    found: dict[str, Scores | None] = {}
    for index, name in enumerate(sorted(study.sites), 1):
        log.info("Leaving out %s: site %d of %d.", name, index, len(study.sites))
        try:
            with _without_traces(draft.local_data):
                found[name] = _at_new_site(draft, name, simulate)
        except (ConfigError, DataError, FederationError) as error:
            log.warning("Without %s, no model could be scored. %s", name, explain(error))
            found[name] = None
    return found


def _at_new_site(draft: StudyDraft, name: str, simulate: Simulate) -> Scores | None:
    others = _Others(draft.local_data, name)

    def adapted(config: Config) -> Config:
        only_training = {"folds": None, "leave_one_site_out": False, "alone": False, "rows": 0}
        fewer = config.model_copy(update={"min_sites": min(config.min_sites, len(others.names))})
        return fewer.updated("eval", **only_training, error=False)

    def equip(schema: Schema) -> Setup:
        setup = draft.equip(schema)
        return replace(setup, config=adapted(setup.config))

    smaller = replace(
        draft,
        config=adapted(draft.config),
        local_data=cast(LocalData, others),
        equip=equip,
        study=None,
    )
    result = simulate(smaller)
    assert smaller.study is not None
    trainer, site = smaller.study.trainer, draft.local_data.examples(result.schema)[name]
    parts = [
        trainer.score(result.tensors(), scaling.applied(result.scaling, part), len(part), True)
        for part in (site.train, site.test)
    ]
    return trainer.report({key: sum(part[key] for part in parts) for key in parts[0]})


class _Others:
    """The local data, less one site."""

    def __init__(self, whole: LocalData, left_out: str) -> None:
        self._whole = whole
        self.names = [name for name in whole.names if name != left_out]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    def examples(self, schema: Schema) -> dict[str, SiteData]:
        sites = self._whole.examples(schema)
        return {name: sites[name] for name in self.names}


@contextmanager
def _without_traces(local_data: LocalData) -> Iterator[None]:
    """A smaller study would repeat the whole one's warnings, and recount its rows left out."""
    logger, left_out = logging.getLogger("sealfed"), Counter(local_data.left_out)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
        local_data.left_out.clear()
        local_data.left_out.update(left_out)
