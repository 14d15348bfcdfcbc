"""`sealfed join`: connect one site to the server, and answer its messages until the run ends."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from sealfed.base import wire
from sealfed.learning.models import Builder
from sealfed.learning.own_metrics import Metrics
from sealfed.learning.supervised import Loss
from sealfed.methods import MethodSource
from sealfed.output.run_folder import claimed
from sealfed.runtime.deploy import consent, repeats
from sealfed.runtime.deploy.connection import Connection
from sealfed.runtime.deploy.deployed_site import CHECKPOINTS, DeployedSite
from sealfed.runtime.deploy.event_log import EventLog
from sealfed.runtime.deploy.identities import SERVER
from sealfed.runtime.deploy.kits import Kit
from sealfed.runtime.deploy.policy import Policy, code_of, refuse
from sealfed.runtime.result import Result
from sealfed.runtime.site_host import deterministic

log = logging.getLogger(__name__)


def join(
    kit: str | Path,
    data: Any,
    out: str | Path,
    *,
    identity: str | Path | None = None,
    passphrase: str | None = None,
    policy: Mapping[str, Any] | str | Path | None = None,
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
        out: The folder for its models. If that holds its unfinished run, the run goes on. If it
            holds the finished one, that is returned.
        identity: The folder that `identity` made. A trial's kit needs none.
        passphrase: Of the private key, if it has one.
        policy: This site's limits: a TOML file, or its keys, as in {"min_sites": 4}. With none,
            the server must not be able to read updates, and the site needs ten training rows.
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
        ConfigError: The study breaks the policy, or this site is not set up as the others are.
        DataError: The data cannot be trained on.
        FederationError: The run stopped, or the server and the site do not accept each other.
    """
    code: dict[str, Any] = {"model": model, "loss": loss, "metrics": metrics, "method": method}
    opened, limits = Kit.open(kit, "site", identity, passphrase), Policy.of(policy)
    overrides, out = list(overrides), Path(out)
    settings = DeployedSite.settings(opened, data, config, overrides)
    refuse(limits.objections(settings, len(opened.sites), code_of(settings, opened.folder)))
    has_finished = not overwrite and repeats.site_has_finished(kit, out, config, overrides)
    resume = has_finished or not (overwrite or (out / "summary.json").exists())
    with claimed(out, overwrite, resume, CHECKPOINTS) as folder, deterministic():
        site = DeployedSite(
            opened,
            data,
            config,
            overrides,
            folder,
            on_round,
            accept_members,
            limits.min_sites,
            limits.min_rows,
            **code,
        )
        if has_finished:
            return site.stored_result()
        # A method from Python has only now taken its place in the config.
        refuse(limits.objections(site.host.draft.config, len(opened.sites), {}))
        refuse(limits.objections_to_rows(site.rows))
        site.host.run_log.about = repeats.about(kit, config, overrides)
        connection = Connection(opened, events := EventLog(out))
        with events.recording(opened.name, opened.fingerprint(config), site.config.rounds):
            log.info("The roster's sites are %s.", ", ".join(opened.sites))
            events.waiting([SERVER])
            with site.host.saving_on_error(), connection.connected(site.config.deploy.silence):
                while site.result is None:
                    _exchange(connection, site, events)
        return site.result


def check(
    kit: str | Path,
    data: str | Path,
    *,
    identity: str | Path | None = None,
    passphrase: str | None = None,
    policy: Mapping[str, Any] | str | Path | None = None,
    config: str | Path | None = None,
    overrides: Iterable[str] = (),
) -> dict[str, Any]:
    """Say what a site would agree to by joining, and try its data and the model, with no server.

    The study's code is run, unless the policy has not approved it. Nothing is written or sent.

    Args:
        kit, data, identity, passphrase, policy, config, overrides: As for `join`.

    Returns:
        The facts on the page that `sealfed join --check` prints. `objections` lists each reason
        for which `join` would refuse the study.

    Raises:
        ConfigError: The kit, the identity, the policy or the settings cannot be used.
        DataError: The data cannot be trained on.
    """
    opened, limits = Kit.open(kit, "site", identity, passphrase), Policy.of(policy)
    overrides = list(overrides)
    settings = DeployedSite.settings(opened, data, config, overrides)
    code = code_of(settings, opened.folder)
    found = consent.terms(opened, opened.fingerprint(config), settings, overrides, limits, code)
    objections = limits.objections(settings, len(opened.sites), code)
    if not limits.objections_to_code(code):
        with deterministic():
            site = DeployedSite(opened, data, config, overrides, None)
            found |= site.open_alone()
        found["model"] = site.host.study.config.model.name
        objections += limits.objections_to_rows(site.rows)
    return found | {"objections": objections}


def _exchange(connection: Connection, site: DeployedSite, events: EventLog) -> None:
    """Answer one message. Whatever stops this site, the server hears only that it is out."""
    token, data = connection.receive()
    message = wire.unpack(data)
    if message.kind == "hello":  # The server is gathering its sites.
        events.waiting([])
    else:
        events.running()
    try:
        reply = site.handle(data)
    except Exception:
        connection.reply(token, wire.pack("out", {"topic": message.id}), retry=False)
        raise
    connection.reply(token, reply, retry=site.result is None)
