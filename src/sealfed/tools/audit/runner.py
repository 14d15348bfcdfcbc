"""One audit, from a run's folder to audit.json and its page."""

import logging
import time
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from sealfed.base.errors import ConfigError, DataError
from sealfed.output.reports import page
from sealfed.output.run_folder import (
    AUDIT,
    AUDIT_PAGE,
    FORMAT,
    given_from_python,
    read_config,
    write_json,
)
from sealfed.runtime.site_host import deterministic
from sealfed.tools.audit import ground_truth, verdict
from sealfed.tools.audit.findings import Finding
from sealfed.tools.audit.transcript import Transcript

log = logging.getLogger(__name__)


def audit(
    folder: str | Path,
    *,
    site: str | None = None,
    round: int | None = None,
    sites: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Attack one site's update as a curious server could, and write audit.json and audit.html.

    Args:
        folder: A run that was made with `record=True`.
        site: The site to attack. By default, the first that uploaded in the round.
        round: The round to attack. By default the first, or for a new LoRA adapter the second.
        sites: The data of a run that got it from Python. It is used only to score the attacks.

    Returns:
        The contents of audit.json. Without the sites' data, or an attack on this kind of model,
        it has only the inventory of what the server could read.

    Raises:
        DataError: If the folder has no transcript, or a damaged one.
        ConfigError: If the transcript has no upload from that site in that round.
    """
    started, folder = time.perf_counter(), Path(folder)
    transcript, config = Transcript(folder), read_config(folder)
    # While B is zero, A does not move, and B is zero until a new adapter's first step.
    is_new_adapter = config.task.trains == "adapter" and not config.model.adapter
    number, site = transcript.pick(round, site, usual=1 + is_new_adapter)
    findings: list[Finding] = []
    unscored = None
    with deterministic():
        try:
            if sites is None and "sites" in given_from_python(folder):
                raise DataError("The data came from Python. Pass it to sealfed.audit as sites=.")
            if (module := config.task.resolved(config).attacks) is None:
                raise ConfigError(f'There is no attack on the model "{config.model.name}".')
            known = ground_truth.of_update(folder, config, sites, number, site)
        except (ConfigError, DataError) as error:
            unscored = str(error)
            log.warning("There is only the inventory. %s", error)
        else:
            findings = import_module(module).findings(config, transcript, number, site, known)

    attacks = [finding.public() for finding in findings]
    blind = attacks.pop() if attacks else None
    inventory = [message.described() for message in transcript.messages]
    readable = sum(
        message["readable_values"] for message in inventory if message["direction"] == "up"
    )
    result = {
        "format": FORMAT,
        "site": site,
        "round": number,
        "examples": None if unscored else len(known.rows),
        "leak": any(verdict.beats(each, blind) for each in attacks if blind),
        "verdict": verdict.sentence(attacks, blind, readable),
        "notes": [verdict.CAVEAT, verdict.PRIVATE],
        "unscored": unscored,
        "attacks": attacks,
        "blind_guess": blind,
        "readable_values": readable,
        "seconds": time.perf_counter() - started,
        "inventory": inventory,
    }
    write_json(folder / AUDIT, result)
    tables = {"scores": verdict.scores(result), "inventory": verdict.inventory(result)}
    title = f"What the server could recover from {site}, in round {number}"
    page.write(
        folder / AUDIT_PAGE,
        "audit.html",
        private=True,
        title=title,
        audit=result,
        findings=findings,
        **tables,
    )
    return result
