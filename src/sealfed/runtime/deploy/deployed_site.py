"""A deployed site, which obeys its own config and keeps its state across restarts."""

import json
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sealfed.base import wire
from sealfed.base.errors import ConfigError, FederationError, explain
from sealfed.config import compatibility
from sealfed.config.settings import Config
from sealfed.data.file_data import FileData
from sealfed.learning.task import SiteIdentity
from sealfed.output.console import brief_scores
from sealfed.output.run_folder import MEMBERS, RunFolder, read_json
from sealfed.output.run_log import RunLog
from sealfed.protection.requests import drive
from sealfed.protocol.coordinator import sample_size
from sealfed.protocol.membership import Membership
from sealfed.protocol.outcome import RoundOutcome
from sealfed.protocol.state import State
from sealfed.runtime.deploy import agreement, history
from sealfed.runtime.deploy.kits import Kit
from sealfed.runtime.local_site import LocalSite
from sealfed.runtime.result import Result
from sealfed.runtime.site_host import SiteHost, common_state
from sealfed.runtime.study import prepare

log = logging.getLogger(__name__)

# A site can be a round ahead of the server, which can itself go back a round.
CHECKPOINTS = 3


class DeployedSite:
    """It takes bytes and gives bytes. Once the run has ended, it has a `result`."""

    def __init__(
        self,
        kit: Kit,
        data: Any,
        config: str | Path | None,
        overrides: Iterable[str],
        folder: RunFolder | None,
        on_round: Callable[[dict[str, Any]], object] | None = None,
        accept_members: Collection[str] = (),
        min_sites: int = 2,
        min_rows: int = 1,
        **code: Any,
    ) -> None:
        """`data` and `code` are as `join` takes them. The minimums are the site's policy's."""
        self._on_round = on_round
        self._history, self._accepted = kit.keys.file.with_suffix(history.SUFFIX), accept_members
        self._name, self._sites = kit.name, kit.sites
        self.config = self.settings(kit, data, config, overrides, folder)
        identity, sites = SiteIdentity(kit.name, kit.sites, min_rows), _own_entry(data, kit.name)
        self._draft = prepare(self.config, sites=sites, identity=identity, **code)
        self._draft.code_terms = compatibility.of_objects(**code)
        self._run_log = RunLog(folder)
        self._run_log.expect(len(kit.sites))
        self._run_log.allows_absence = may_change = self.config.deploy.absence == "continue"
        self.host = SiteHost(self._draft, self._run_log)
        file = folder.path / MEMBERS if folder else None
        membership = Membership(
            kit.roster, max(self.config.min_sites, min_sites), may_change, file, self.on_members
        )
        if folder and folder.keeps_spending:
            membership.load()
        self._site = LocalSite(
            kit.identity,
            self._draft,
            membership,
            self.config.protection.chosen.site_side,
            self.host.spending,
            agreement.CheckedProgram,
        )
        self.result: Result | None = None
        self._outcome = RoundOutcome("", 0, [])
        self._run: str | None = None
        self._has_saved = bool(folder and folder.resumes)

    @staticmethod
    def settings(
        kit: Kit,
        data: Any,
        config: str | Path | None,
        overrides: Iterable[str],
        folder: RunFolder | None = None,
    ) -> Config:
        """This runs none of the study's code."""
        if _own_entry(data, kit.name) is None:
            overrides = [*overrides, f"data.path={json.dumps(str(data), ensure_ascii=False)}"]
        return kit.config(config, overrides, folder)

    @property
    def rows(self) -> int:
        """Those that it trains on."""
        return self._draft.local_data.size(self._name)

    def stored_result(self) -> Result:
        """Of the finished run in its folder."""
        folder = self._run_log.folder
        if not (folder and (last := folder.checkpoints.latest())):
            raise ConfigError("The run has finished, and its checkpoints are gone.")
        agreement.require_fit(self._draft, common_state(last))
        self.host.restore(last)
        return replace(
            self.host.result(save=False), summary=read_json(folder.path / "summary.json")
        )

    def open_alone(self) -> dict[str, Any]:
        play = self._site.program.play("open", 0, State({}))
        next(drive(play, lambda request: (request.numbers, 1)), None)
        local_data = self._draft.local_data
        return self.host.study.account(local_data.left_out) | {"disclosed": local_data.disclosed()}

    def on_members(self, stage: str, members: Sequence[str]) -> None:
        """Called before this site first uploads in a round. It refuses the members by raising."""
        if stage != "open":
            return
        log.info("The members are %s.", ", ".join(members))
        data, config = self._draft.local_data, self.config
        # Any table's opening has exact counts and means, unless differential privacy adds noise.
        if isinstance(data, FileData) and data.is_table and not config.privacy.on:
            history.admit(
                self._history,
                Path(config.data.path or ""),
                data.pool.table.drop(columns=config.data.label_column, errors="ignore"),
                members,
                accepted=self._accepted,
                is_exact=config.task.is_exact,
            )

    def handle(self, data: bytes) -> bytes:
        """Answer the server. An error that this raises ends the site's process."""
        message, name = wire.unpack(data), [self._name]
        if message.kind == "round":
            stage, number = message.field("stage", str), message.field("round", int)
            if (stage, number) != (self._outcome.stage, self._outcome.round):
                self._run_log.start_round()
                self._outcome = RoundOutcome(stage, number, name, name, majority=name)
        self._run_log.count("down", name, data)
        if message.kind == "end":
            if message.field("finished", bool) and self._site.holds <= self.config.rounds:
                return wire.pack("behind", {"topic": message.id})
            self.result = self._end(message)
            return wire.pack("done", {"topic": message.id})
        if message.kind == "hello":
            self._hello(message)
        reply = self._answer(message, data)
        self._run_log.count("up", name, reply)
        return reply

    def _hello(self, message: wire.Message) -> None:
        own = compatibility.of_server(self.config)
        if odd := compatibility.differences(own, message.field("terms", dict), "at the server"):
            raise ConfigError(f"This site obeys its own config, and the server's differs: {odd}.")
        self._site.require_compatible(message)
        run, number = message.field("run", str), message.field("round", int)
        kept = number + message.field("is_recovering", bool)
        if run != self._run or self._site.holds > kept:
            self._run = run
            self._go_back_to(kept, number)
            log.info("Joined as %s.", self._name)

    def _go_back_to(self, number: int, servers_round: int) -> None:
        """The server may have stopped before it recorded a round that this site saw to its end."""
        self._site.state, folder = State({}), self._run_log.folder
        self._outcome = RoundOutcome("", 0, [])
        if not (folder and self._has_saved and (last := folder.checkpoints.latest())):
            return
        ours = (last.facts.get("run"), *last.facts.get("trained", ())) == (self._run, self._name)
        if last.round and not ours:
            raise ConfigError(
                f"{folder.path} holds another run than the server's. If the server was meant to go "
                "on, start it with --resume. If not, choose another folder or pass --overwrite."
            )
        if ours and last.round > servers_round + 1:
            raise FederationError(
                f"The server is at round {servers_round}, as from an old copy of its folder, and "
                f"this site at round {last.round}. Going back would lose the rounds between."
            )
        if ours and (kept := folder.checkpoints.latest(number)):
            agreement.require_fit(self._draft, common_state(kept))
            [self._site.state] = self.host.restore(kept).values()
        else:
            self._run_log.rounds.clear()
            folder.cut_back([], 0)
        folder.checkpoints.drop_after(number if ours else -1)

    def _answer(self, message: wire.Message, data: bytes) -> bytes:
        site, before = self._site, self._site.state
        self._outcome.sums += message.kind == "total"
        reply = site.handle(data)
        self.host.receive(site.name, site.report())
        if site.state is before:
            return reply
        if message.kind in ("state", "final-state"):
            agreement.require_fit(self._draft, site.state)
            self.host.global_state = site.state
            self.host.begin()
            return reply
        # The round is stored before the server hears of it, so the server is never ahead.
        self.host.begin()
        expected = sample_size(self.config, len(self._sites))
        absences = max(0, expected - min(self._run_log.round_sums, default=expected))
        self.host.end_round(self._outcome, absences=absences)
        self.host.save(self._outcome, run=self._run)
        self._has_saved = True
        log.info("%s is done.%s", self._outcome.name, self._progress())
        if self._on_round and self._outcome.stage == "train":
            self._on_round(self._run_log.rounds[-1])
        return reply

    def _progress(self) -> str:
        scores = self._outcome.stage == "train" and brief_scores(self._run_log.rounds[-1])
        return f" Scores: {scores}." if scores else ""

    def _end(self, message: wire.Message) -> Result:
        if not message.field("finished", bool):
            failure = self._site.failure
            why = f" This site last abstained because of: {explain(failure)}" if failure else ""
            reason = message.header.get("reason", "Too few sites took part.")
            raise FederationError(
                f"The server stopped the run: {reason!r}.{why} "
                "If it is resumed, join again with the same command."
            )
        self.host.begin()
        if not (closed := self.host.has_final_scores):
            name = [self._name]
            self.host.save(RoundOutcome("close", self._site.state.round, name, name), run=self._run)
        return self.host.finish([] if closed else [self._name], self._attendance(message))

    def _attendance(self, end: wire.Message) -> dict[str, Any]:
        """What this site saw, and the server's counts, which cover the rounds that it missed."""
        seen = self._run_log.attendance()
        told = {key: value for key, value in end.header.items() if type(value) is int}
        sizes = filter(None, [seen["smallest_sum"], told.get("smallest_sum")])
        return {
            "sites": max(seen["sites"], told.get("sites", 0)),
            "smallest_sum": min(sizes, default=None),
            **{key: max(seen[key], told.get(key, 0)) for key in ("absences", "redos")},
        }


def _own_entry(data: Any, name: str) -> dict[str, Any] | None:
    """The `sites=` of a simulation, with this site alone. None if `data` is a path."""
    if isinstance(data, str | Path):
        return None
    if isinstance(data, Mapping) and name not in data:
        raise ConfigError(f'data has no entry for this site, "{name}".')
    return {name: data[name] if isinstance(data, Mapping) else data}
