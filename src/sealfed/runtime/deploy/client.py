"""`sealfed join`: connect one site to the server, and answer its messages until the run ends."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from sealfed.base import wire
from sealfed.learning.models import Builder
from sealfed.learning.own_metrics import Metrics
from sealfed.learning.supervised import Loss
from sealfed.methods import MethodSource
from sealfed.output.run_folder import claimed
from sealfed.runtime.deploy.connection import Connection
from sealfed.runtime.deploy.deployed_site import CHECKPOINTS, DeployedSite
from sealfed.runtime.deploy.kits import Kit
from sealfed.runtime.result import Result
from sealfed.runtime.site_host import deterministic


def join(
    kit: str | Path,
    data: Any,
    out: str | Path,
    *,
    config: str | Path | None = None,
    overrides: Iterable[str] = (),
    overwrite: bool = False,
    model: Builder | None = None,
    loss: Loss | None = None,
    metrics: Metrics | None = None,
    method: MethodSource | None = None,
    on_round: Callable[[dict[str, Any]], object] | None = None,
    accept_members: Collection[str] = (),
) -> Result:
    """Take part in a federation as one site, until its run ends.

    Args:
        kit: This site's folder from `provision`.
        data: This site's data, a path as in `data.path`, or its entry of the `sites` of `run`.
        out: The folder for its models. If that holds its unfinished run, the run goes on.
        config: Another study than the kit's.
        overrides: Settings, as in "data.label=outcome".
        overwrite: Replace a run that `out` already holds.
        model: As for `run`, and so are the next three. All sites must give the same.
        loss: In place of `train.loss`.
        metrics: In place of `eval.metrics`.
        method: In place of `method.name`.
        on_round: Is called with each line of rounds.jsonl as its round ends.
        accept_members: All the sites' names, to agree in advance to summing this data with them,
            although an exact study has summed it with others.

    Returns:
        The global model, this site's own, and the scores.

    Raises:
        ConfigError: This site is not set up as the server or the other sites are.
        DataError: The data cannot be trained on.
        FederationError: The run stopped, or the server and the site do not accept each other.
    """
    code: dict[str, Any] = {"model": model, "loss": loss, "metrics": metrics, "method": method}
    unfinished = not overwrite and not Path(out, "summary.json").exists()
    with claimed(Path(out), overwrite, unfinished, CHECKPOINTS) as folder, deterministic():
        opened = Kit.open(kit, "site")
        connection = Connection(opened)
        site = DeployedSite(
            opened, data, config, overrides, folder, on_round, accept_members, **code
        )
        with site.host.saving_on_error(), connection.connected(site.config.deploy.silence):
            while site.result is None:
                _exchange(connection, site)
        return site.result


def check(
    kit: str | Path,
    data: str | Path,
    *,
    config: str | Path | None = None,
    overrides: Iterable[str] = (),
) -> dict[str, Any]:
    """Try the kit, the config, the data and the model with no server, and say what was read."""
    with deterministic():
        return DeployedSite(Kit.open(kit, "site"), data, config, overrides, None).open_alone()


def _exchange(connection: Connection, site: DeployedSite) -> None:
    """Answer one message. Whatever stops this site, the server hears only that it is out."""
    token, data = connection.receive()
    try:
        reply = site.handle(data)
    except Exception:
        connection.reply(token, wire.pack("out", {"topic": wire.unpack(data).id}), retry=False)
        raise
    connection.reply(token, reply, retry=site.result is None)
