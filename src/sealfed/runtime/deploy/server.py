"""`sealfed serve`: listen for the sites, and lead them through a run."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sealfed.config import compatibility
from sealfed.output.run_folder import claimed
from sealfed.output.run_log import RunLog
from sealfed.runtime.deploy import fleet, repeats
from sealfed.runtime.deploy.event_log import EventLog
from sealfed.runtime.deploy.kits import Kit
from sealfed.runtime.deploy.mailbox import Mailbox
from sealfed.runtime.deploy.server_run import ServerRun

log = logging.getLogger(__name__)


def serve(
    kit: str | Path,
    out: str | Path,
    *,
    identity: str | Path | None = None,
    passphrase: str | None = None,
    config: str | Path | None = None,
    overrides: Iterable[str] = (),
    listen: str | None = None,
    record: bool = False,
    overwrite: bool = False,
    resume: bool = False,
) -> dict[str, Any]:
    """Run a federation's server until the run ends.

    Args:
        kit: The server's folder from `provision`.
        out: The folder for the server's checkpoints and summary. They hold no model. If it
            holds this study's run, that goes on, or its summary is returned.
        identity: The folder that `identity` made. A trial's kit needs none.
        passphrase: Of the private key, if it has one.
        config: Another study than the kit's.
        overrides: Settings, as in "rounds=50".
        listen: HOST:PORT, if that is not the kit's address.
        record: Keep every message that the server sent or got.
        overwrite: Replace a run that `out` already holds.
        resume: Go on with the run in `out` even if the roster or the study has changed.

    Returns:
        The server's summary: who took part, bytes and times.

    Raises:
        ConfigError: The kit, the settings or the folder cannot be used.
        FederationError: The run stopped. It can be resumed.
    """
    opened = Kit.open(kit, "server", identity, passphrase)
    overrides, out, fingerprint = list(overrides), Path(out), opened.fingerprint(config)
    resume = resume or (not overwrite and repeats.server_goes_on(out, fingerprint))
    with claimed(out, overwrite, resume) as folder:
        settings = compatibility.for_server(opened.config(config, overrides, folder))
        mailbox = Mailbox(opened.sites, settings.deploy, events := EventLog(out))
        run_log = RunLog(folder, record)
        run_log.about = repeats.about(kit, config, overrides)
        run = ServerRun(settings, opened.roster, mailbox, run_log, events)
        recording = events.recording(opened.name, fingerprint, settings.rounds)
        with recording, fleet.serving(opened, mailbox, listen):
            log.info("Serving at %s.", opened.address)
            return run.run()
