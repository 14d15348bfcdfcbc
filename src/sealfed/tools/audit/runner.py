"""One audit, from a run's folder to audit.json and its page."""

import logging
import time
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from sealfed.base.errors import ConfigError, DataError
from sealfed.output.collusion_record import CollusionRecord
from sealfed.output.reports import page
from sealfed.output.run_folder import (
    AUDIT,
    AUDIT_PAGE,
    FORMAT,
    given_from_python,
    read_config,
    write_json,
)
from sealfed.output.run_log import MEMBERS_CHANGE
from sealfed.runtime.site_host import deterministic
from sealfed.tools.audit import collusion_verdict, ground_truth, verdict
from sealfed.tools.audit.collusion import Attack, CollusionAudit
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

    If the run had `audit.colluders`, the server also tries with those sites' secrets.

    Args:
        folder: A run that was made with `record=True`.
        site: The site to attack. By default, the first that uploaded and is no colluder.
        round: The round to attack. By default the first, or for a new LoRA adapter the second.
        sites: The data of a run that got it from Python. It is used only to score the attacks.

    Returns:
        The contents of audit.json. Without the sites' data, or an attack on this kind of model,
        it has only the inventory of what the server could read.

    Raises:
        DataError: If the folder has no transcript, or a damaged one or record of the colluders.
        ConfigError: If the transcript has no upload from that site in that round, or the site
            is a colluder.
    """
    started, folder = time.perf_counter(), Path(folder)
    transcript, config = Transcript(folder), read_config(folder)
    # While B is zero, A does not move, and B is zero until a new adapter's first step.
    is_new_adapter = config.task.trains == "adapter" and not config.model.adapter
    record = CollusionRecord(folder)
    colluders = {each.site for each in record.secrets}
    number, site = transcript.pick(round, site, 1 + is_new_adapter, colluders)
    attack: Attack | None = None
    unscored = None
    with deterministic():
        try:
            if sites is None and "sites" in given_from_python(folder):
                raise DataError("The data came from Python. Pass it to sealfed.audit as sites=.")
            if (module := config.task.resolved(config).attacks) is None:
                raise ConfigError("There is no attack on this kind of study.")
            known = ground_truth.of_update(folder, config, sites, number, site)
        except (ConfigError, DataError) as error:
            unscored = str(error)
            log.warning("There is only the inventory. %s", error)
        else:
            of_task = import_module(module).findings
            attack = partial(of_task, config, number=number, site=site, truth=known)
        findings = attack(transcript) if attack else []
        collusion = CollusionAudit(config, record, transcript).run(number, site, attack)

    alone = verdict.attacks(findings)
    inventory = [message.described() for message in transcript.messages]
    readable = sum(
        message["readable_values"] for message in inventory if message["direction"] == "up"
    )
    sentences, notes = [verdict.sentence(alone, readable)], [verdict.CAVEAT, verdict.PRIVATE]
    if collusion:
        sentences += collusion_verdict.sentences(collusion.public, site)
        notes.append(collusion_verdict.PRIVATE)
    else:
        notes.append(collusion_verdict.NOTHING_KEPT if colluders else collusion_verdict.UNTRIED)
        if len({tuple(each.members) for each in transcript.attempts()}) > 1:
            notes.append(f"The members changed during the run. {MEMBERS_CHANGE}")
    result = {
        "format": FORMAT,
        "site": site,
        "round": number,
        "examples": None if unscored else len(known.rows),
        "leak": bool(verdict.winners(alone) or (collusion and collusion.public["leak"])),
        "verdict": "\n".join(sentences),
        "notes": notes,
        "unscored": unscored,
        **alone,
        "collusion": collusion and collusion.public,
        "readable_values": readable,
        "seconds": time.perf_counter() - started,
        "inventory": inventory,
    }
    write_json(folder / AUDIT, result)
    party = "the server and the colluders" if collusion else "the server"
    title = f"What {party} could recover from {site}, in round {number}"
    page.write(
        folder / AUDIT_PAGE,
        "audit.html",
        private=True,
        title=title,
        audit=result,
        findings=findings,
        collusion=collusion,
        verdict=verdict,
        collusion_verdict=collusion_verdict,
    )
    return result
