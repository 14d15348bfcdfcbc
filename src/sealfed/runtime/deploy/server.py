"""`sealfed serve`: the coordinator, with sites that come and go."""

import logging
import secrets
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from sealfed.base.errors import ConfigError, FederationError, UpdateError
from sealfed.config import compatibility
from sealfed.output.checkpoints import Checkpoint
from sealfed.output.reports import run_report
from sealfed.output.run_folder import RunFolder, claimed
from sealfed.output.run_log import RunLog
from sealfed.protocol.coordinator import Coordinator, MostAbstained, RoundOutcome
from sealfed.runtime.deploy import fleet
from sealfed.runtime.deploy.kits import Kit
from sealfed.runtime.deploy.mailbox import Mailbox
from sealfed.runtime.resume import require_same_terms

log = logging.getLogger(__name__)

_ATTEMPTS = 3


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
    """Run the federation to its end, and return the server's summary."""
    opened = Kit.open(kit, "server")
    with claimed(Path(out), overwrite, resume) as folder:
        server = _Server(opened, config, overrides, RunLog(folder, record))
        with fleet.serving(opened, server.post, listen or opened.address):
            log.info("Serving at %s.", opened.address)
            return server.run()


class _Server:
    def __init__(
        self, kit: Kit, config: str | Path | None, overrides: Iterable[str], run_log: RunLog
    ) -> None:
        self._config = compatibility.for_server(kit.config(config, overrides, run_log.folder))
        self._sites, self._run_log = kit.sites, run_log
        self.post = Mailbox(self._sites, self._config.deploy)
        self._coordinator = Coordinator(
            self._config, self._sites, kit.roster.digest, run_log.counted(self.post), run_log.timer
        )
        self._terms = compatibility.of_server(self._config)
        self._facts: dict[str, Any] = {
            "run": secrets.token_hex(8),
            "server": self._terms,
            "key": kit.roster.digest,
        }
        self._round = -1  # The last whole one.
        self._resumed_at: int | None = None
        self._greeted: dict[str, str | None] = {}
        self._admitted: set[str] = set()

    def run(self) -> dict[str, Any]:
        config, coordinator, folder = self._config, self._coordinator, self._run_log.folder
        assert folder is not None
        if folder.resumes:
            self._resume(folder)
        folder.begin(config, self._sites)
        self._run_log.expect(len(self._sites))
        try:
            if self._round < 0:
                self._gather(config.deploy.start_wait, forever=True)
                self._play(coordinator.open)
            elif self._round <= config.rounds:
                self._gather(config.deploy.return_wait, forever=True)
            else:
                self._gather(config.deploy.return_wait, least=0)
            while self._round < config.rounds + 1:
                if self._round < config.rounds:
                    self._play(lambda: coordinator.train(self._round + 1, self._present()))
                else:
                    self._gather(config.deploy.return_wait)
                    self._play(coordinator.close)
        except FederationError as error:
            coordinator.dismiss(self._present(), {"reason": str(error)}, finished=False)
            raise
        self._greet()
        coordinator.dismiss(self._present(), self._run_log.attendance(), finished=True)
        summary = self._run_log.summary(config, self._facts["unscored"])
        folder.finish(summary)
        run_report.write(folder.path)
        return summary

    def _resume(self, folder: RunFolder) -> None:
        checkpoint = folder.checkpoints.latest()
        assert checkpoint is not None
        facts = checkpoint.facts
        if facts.get("key") != self._facts["key"] or "server" not in facts:
            raise ConfigError(f"{folder.path} holds a run that this server did not make.")
        if (folder.path / "summary.json").exists():
            raise ConfigError(f"The run in {folder.path} is finished.")
        require_same_terms(self._terms, facts["server"])
        self._restore(checkpoint)
        self._resumed_at = checkpoint.round

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._run_log.restore(checkpoint)
        self._coordinator.restore(checkpoint.facts["digest"], ())
        self._facts, self._round = checkpoint.facts, checkpoint.round
        log.info("Going on after round %d.", self._round)

    def _play(self, stage: Callable[[], RoundOutcome]) -> None:
        """A round that loses its quorum is played again once enough sites are back."""
        for attempt in range(1, _ATTEMPTS + 1):
            self._run_log.start_round()
            self._greet()
            try:
                outcome = stage()
                break
            except (FederationError, UpdateError) as error:
                if isinstance(error, MostAbstained) and self._go_back(error):
                    return
                # Any site that finished the round must go back to before it.
                self._greet(again=True)
                if attempt == _ATTEMPTS:
                    raise FederationError(
                        f"{error} If sites sat out, their own logs say why."
                    ) from None
                log.warning("%s It will be tried again.", error)
                self._gather(self._config.deploy.return_wait)
        self._run_log.attend(outcome)
        if outcome.stage == "train":
            self._run_log.end_round(outcome, {"global": None, "personal": None, "figures": {}})
        self._facts |= {"digest": self._coordinator.digest, "unscored": outcome.absent}
        self._run_log.save(outcome.round, self._facts, {})
        self._round = outcome.round
        absent = f" Absent: {', '.join(outcome.absent)}." if outcome.absent else ""
        log.info("%s is done, with %d sites.%s", outcome.name, len(outcome.sites), absent)

    def _go_back(self, error: MostAbstained) -> bool:
        """Returns whether it has gone back a round, which it does at most once."""
        if not (earlier := self._run_log.checkpoint_before(self._resumed_at, self._round, error)):
            return False
        self._resumed_at = None
        self._restore(earlier)
        self._greet(again=True)
        return True

    def _gather(self, patience: float, *, forever: bool = False, least: int | None = None) -> None:
        """Wait for enough sites, and then for up to `patience` seconds for the rest."""
        least = self._config.min_sites if least is None else least
        began, enough_since, told = time.monotonic(), None, False
        while True:
            self._greet()
            present, now = self._present(), time.monotonic()
            enough_since = None if len(present) < least else enough_since or now
            if len(present) == len(self._sites) or (
                enough_since and now - enough_since >= patience
            ):
                return
            if not enough_since and not forever and now - began > self._config.deploy.start_wait:
                raise FederationError(
                    f"Only {len(present)} site(s) came back, and min_sites is {least}. "
                    "Go on later with --resume."
                )
            if not told:
                log.info("Waiting for %s.", ", ".join(sorted(set(self._sites) - set(present))))
                told = True
            time.sleep(0.1)

    def _greet(self, *, again: bool = False) -> None:
        """Tell each site that is new, or has restarted, where the run stands."""
        sessions = self.post.present()
        new = [name for name in sessions if self._greeted.get(name) != sessions[name]]
        if again:
            self._greeted.clear()
        if not (asked := list(sessions) if again else new):
            return
        facts = {"run": self._facts["run"], "round": self._round, "terms": self._terms}
        admitted = self._coordinator.greet(asked, facts)
        for name in new:
            if name in admitted:
                log.info("%s has joined.", name)
            else:
                log.warning("%s did not join. Its own log says why.", name)
        self._greeted |= sessions
        self._admitted = self._admitted.difference(asked) | admitted

    def _present(self) -> list[str]:
        sessions = self.post.present()
        return [
            name
            for name in sessions
            if name in self._admitted and self._greeted.get(name) == sessions[name]
        ]
