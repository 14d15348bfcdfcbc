"""`sealfed serve`: listen for the sites, and lead them through a run."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sealfed.config import compatibility
from sealfed.output.run_folder import claimed
from sealfed.output.run_log import RunLog
from sealfed.runtime.deploy import fleet
from sealfed.runtime.deploy.kits import Kit
from sealfed.runtime.deploy.mailbox import Mailbox
from sealfed.runtime.deploy.server_run import ServerRun

log = logging.getLogger(__name__)


def serve(
    kit: str | Path,
    out: str | Path,
    *,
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
        out: The folder for the server's checkpoints and summary. They hold no model.
        config: Another study than the kit's.
        overrides: Settings, as in "rounds=50".
        listen: HOST:PORT, if that is not the kit's address.
        record: Keep every message that the server sent or got.
        overwrite: Replace a run that `out` already holds.
        resume: Go on from the last whole round in `out`.

    Returns:
        The server's summary: who took part, bytes and times.

    Raises:
        ConfigError: The kit, the settings or the folder cannot be used.
        FederationError: The run stopped. It can be resumed.
    """
    opened = Kit.open(kit, "server")
    with claimed(Path(out), overwrite, resume) as folder:
        settings = compatibility.for_server(opened.config(config, overrides, folder))
        mailbox = Mailbox(opened.sites, settings.deploy)
        run = ServerRun(settings, opened.roster, mailbox, RunLog(folder, record))
        with fleet.serving(opened, mailbox, listen or opened.address):
            log.info("Serving at %s.", opened.address)
            return run.run()
