"""The server's way through a run: rounds, retries, checkpoints and the end."""

import logging
import secrets
from collections.abc import Callable
from typing import Any

from sealfed.base.errors import ConfigError, FederationError, UpdateError
from sealfed.base.files import write_atomically
from sealfed.config import compatibility
from sealfed.config.settings import Config
from sealfed.output.checkpoints import Checkpoint
from sealfed.output.reports import run_report
from sealfed.output.run_folder import FINAL_STATE, read_json
from sealfed.output.run_log import RunLog
from sealfed.protocol.coordinator import Coordinator
from sealfed.protocol.identity import Roster
from sealfed.protocol.membership import TO_GO_ON_WITHOUT
from sealfed.protocol.outcome import MembersAway, MostAbstained, RoundOutcome
from sealfed.runtime.deploy.attendance import Attendance, Sessions
from sealfed.runtime.deploy.event_log import EventLog
from sealfed.runtime.resume import require_same_terms

log = logging.getLogger(__name__)

_MOST_FAILURES = 3  # Of one round.
_MOST_ATTEMPTS = 20  # Of one round, counting those that a member's restart cut short.


class ServerRun:
    def __init__(
        self,
        config: Config,
        roster: Roster,
        mailbox: Sessions,
        run_log: RunLog,
        events: EventLog | None = None,
    ) -> None:
        assert run_log.folder is not None
        self._config, self._sites = config, sorted(roster.sites)
        self._run_log, self._folder = run_log, run_log.folder
        self._may_change = run_log.allows_absence = config.deploy.absence == "continue"
        self._coordinator = Coordinator(
            config, roster, run_log.counted(mailbox), run_log.timer, may_change=self._may_change
        )
        self._events = events or EventLog()
        self._attendance = Attendance(mailbox, self._greet, self._events)
        self._terms = compatibility.of_server(config)
        self._facts: dict[str, Any] = {"run": secrets.token_hex(16), "server": self._terms}
        self._resumed_at: int | None = None
        self._is_recovering = False
        self._gathered: list[str] = []

    def run(self) -> dict[str, Any]:
        if self._folder.resumes:
            self._resume()
        if (self._folder.path / "summary.json").exists() and self._folder.resumes:
            return self._end_for_latecomers(read_json(self._folder.path / "summary.json"))
        self._folder.begin(self._config, self._sites)
        self._run_log.expect(len(self._sites))
        try:
            self._play_all()
        except FederationError as error:
            self._attendance.refresh()
            self._stop(self._attendance.present(), str(error))
            raise
        summary = self._run_log.summary(self._config, self._facts["unscored"])
        summary["unreached"] = self._end()
        self._folder.finish(summary)
        run_report.write(self._folder.path)
        return summary

    @property
    def _round(self) -> int:
        return self._coordinator.round

    def _play_all(self) -> None:
        config, coordinator, waits = self._config, self._coordinator, self._config.deploy
        if self._round < 0:
            self._gather(waits.start_wait, forever=True)
            self._play(self._open)
        elif self._round <= config.rounds:
            self._recover()
        while self._round <= config.rounds:
            if self._round < config.rounds:
                self._play(lambda: coordinator.train(self._round + 1, self._attendance.present()))
            else:
                self._gather(waits.return_wait)
                self._play(coordinator.close)

    def _open(self) -> RoundOutcome:
        self._coordinator.compare_settings(self._gathered)
        return self._coordinator.open()

    def _resume(self) -> None:
        checkpoint = self._folder.checkpoints.latest()
        assert checkpoint is not None
        if "server" not in checkpoint.facts:
            raise ConfigError(f"{self._folder.path} holds a run that a server did not make.")
        require_same_terms(self._terms, checkpoint.facts["server"])
        self._restore(checkpoint)
        self._resumed_at = checkpoint.round
        if not self._may_change:
            # An older checkpoint names no members, so those of its last round stand in.
            last = self._run_log.rounds[-1]["sites"] if self._run_log.rounds else None
            self._coordinator.members = checkpoint.facts.get("members", last)

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._run_log.restore(checkpoint)
        self._coordinator.restore(checkpoint.round)
        self._facts = checkpoint.facts
        log.info("Going on after round %d.", self._round)

    def _recover(self) -> None:
        """A round that sites finished stands if it can: other members would reveal an update."""
        self._is_recovering = True
        self._gather(self._config.deploy.return_wait, forever=True)
        if outcome := self._coordinator.recover(self._attendance.present()):
            self._record(outcome)
        self._is_recovering = False
        self._attendance.refresh(again=True)

    def _play(self, stage: Callable[[], RoundOutcome]) -> None:
        """A round that fails is played again once its members, or enough sites, are there."""
        failures = 0
        for attempt in range(1, _MOST_ATTEMPTS + 1):
            self._events.running()
            self._run_log.start_round()
            self._attendance.refresh()
            try:
                self._record(stage())
                return
            except (FederationError, UpdateError) as error:
                if isinstance(error, MostAbstained) and self._go_back(error):
                    return
                is_failure = not isinstance(error, MembersAway)
                failures += is_failure
                # A site that refuses its part in the opening's statistics has exited.
                is_refused = is_failure and self._round < 0 and self._coordinator.members
                # Any site that finished the round must go back to before it.
                self._attendance.refresh(again=True)
                if is_refused or failures == _MOST_FAILURES or attempt == _MOST_ATTEMPTS:
                    reason = f"{error} If sites abstained, their own logs say why."
                    raise FederationError(reason + self._remedy()) from None
                log.warning("%s It will be tried again.", error)
                waits = self._config.deploy
                self._gather(waits.start_wait if self._round < 0 else waits.return_wait)

    def _record(self, outcome: RoundOutcome) -> None:
        self._run_log.attend(outcome)
        if outcome.stage == "train":
            self._run_log.end_round(outcome, {"global": None, "personal": None, "figures": {}})
        self._facts |= {"members": self._coordinator.members, "unscored": outcome.absent}
        self._run_log.save(outcome.round, self._facts, {})
        absent = f" Absent: {', '.join(outcome.absent)}." if outcome.absent else ""
        log.info("%s is done, with %d sites.%s", outcome.name, len(outcome.sites), absent)

    def _go_back(self, error: MostAbstained) -> bool:
        """Returns whether it has gone back a round, which it does at most once."""
        if not (earlier := self._run_log.checkpoint_before(self._resumed_at, self._round, error)):
            return False
        self._resumed_at = None
        self._restore(earlier)
        self._attendance.refresh(again=True)
        return True

    def _gather(self, patience: float, *, forever: bool = False) -> None:
        """Wait for every member or, if there are none yet, for a quorum and then for the rest."""
        coordinator, least = self._coordinator, self._config.min_sites

        def is_enough(present: list[str]) -> bool:
            members = coordinator.members
            return set(members) <= set(present) if members else len(present) >= least

        if removed := sorted(set(coordinator.members or ()) - set(self._sites)):
            raise FederationError(
                f"{', '.join(removed)} is no longer on the roster.{self._remedy()}"
            )
        limit = None if forever else self._config.deploy.start_wait
        has_enough = self._attendance.wait(self._expected, is_enough, patience, limit)
        self._gathered = present = self._attendance.present()
        if not has_enough:
            missing = ", ".join(sorted(set(self._expected()) - set(present)))
            raise FederationError(
                f"The run cannot go on without {missing}. When it is back, add --resume to the "
                f"server's command, and join again.{self._remedy()}"
                if coordinator.members
                else f"Only {len(present)} site(s) came back, and min_sites is {least}. "
                "Go on later with --resume."
            )

    def _expected(self) -> list[str]:
        return self._coordinator.members or self._sites

    def _remedy(self) -> str:
        return "" if self._may_change or self._round < 0 else f" {TO_GO_ON_WITHOUT}"

    def _greet(self, sites: list[str]) -> set[str]:
        facts = {"round": self._round, "is_recovering": self._is_recovering, "terms": self._terms}
        admitted = self._coordinator.greet(sites, self._facts["run"], facts)
        late = [] if self._may_change else sorted(admitted - set(self._expected()))
        if late:
            reason = f"The run's members were fixed before this site joined.{self._remedy()}"
            self._stop(late, reason)
        return admitted.difference(late)

    def _stop(self, sites: list[str], reason: str) -> None:
        self._coordinator.dismiss(sites, {"reason": reason}, finished=False)

    def _end(self) -> list[str]:
        """Returns the sites that were away. The final model is kept for them, under their keys."""
        closers = [site for site in self._expected() if site not in self._facts["unscored"]]
        self._wait_briefly(closers)
        if unscored := [site for site in self._expected() if site not in closers]:
            self._keep_final_state(unscored, closers)
        present = self._attendance.present()
        told = self._coordinator.dismiss(present, self._run_log.attendance(), finished=True)
        told |= self._dismiss_late(sorted(set(present) - told))  # They restarted just then.
        if away := sorted(set(self._expected()) - told):
            log.warning(
                "%s did not hear that the run has finished. When it is back, repeat the server's "
                "command with --resume, and it gets the final model.",
                ", ".join(away),
            )
        return away

    def _keep_final_state(self, sites: list[str], holders: list[str]) -> None:
        """No holder may be dismissed before this, or the others could never get the model."""
        file = self._folder.path / FINAL_STATE
        for _ in range(_MOST_FAILURES):
            if file.exists():
                return
            if message := self._coordinator.final_state_for(sites):
                write_atomically(file, message)
                return
            self._wait_briefly(holders)
        raise FederationError(
            f"Only {', '.join(holders)} can pass the final model on to {', '.join(sites)}. When "
            "one of them is back, repeat the server's command."
        )

    def _end_for_latecomers(self, summary: dict[str, Any]) -> dict[str, Any]:
        """For a finished run, whose other sites may have left long ago."""
        away = summary.get("unreached", [])
        summary["unreached"] = sorted(set(away) - self._dismiss_late(away))
        self._folder.finish(summary)
        return summary

    def _dismiss_late(self, sites: list[str]) -> set[str]:
        self._wait_briefly(sites)
        back, file = set(self._attendance.present()) & set(sites), self._folder.path / FINAL_STATE
        final_state = file.read_bytes() if back and file.exists() else None
        return self._coordinator.dismiss_late(sorted(back), self._run_log.attendance(), final_state)

    def _wait_briefly(self, sites: list[str]) -> None:
        self._attendance.wait(lambda: sites, lambda _: True, self._config.deploy.return_wait, None)
