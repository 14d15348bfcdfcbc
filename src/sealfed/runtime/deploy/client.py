"""`sealfed join`: one site, which obeys its own config and keeps its state across restarts."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sealfed.base import wire
from sealfed.base.errors import ConfigError, FederationError, explain
from sealfed.config import compatibility
from sealfed.learning.task import SiteIdentity
from sealfed.output.console import brief_scores
from sealfed.output.run_folder import RunFolder, claimed
from sealfed.output.run_log import RunLog
from sealfed.protection.requests import drive
from sealfed.protection.secret import SiteKeys
from sealfed.protocol.coordinator import RoundOutcome, sample_size
from sealfed.protocol.state import State
from sealfed.runtime.deploy import agreement
from sealfed.runtime.deploy.connection import Connection
from sealfed.runtime.deploy.kits import Kit
from sealfed.runtime.local_site import LocalSite
from sealfed.runtime.result import Result
from sealfed.runtime.site_host import SiteHost, common_state, deterministic
from sealfed.runtime.study import prepare

log = logging.getLogger(__name__)

# A site can be a round ahead of the server, which can itself go back a round.
_CHECKPOINTS = 3


def join(
    kit: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    config: str | Path | None = None,
    overrides: Iterable[str] = (),
    overwrite: bool = False,
) -> Result:
    """Take part until the run ends. If `out` holds this site's unfinished run, it goes on."""
    unfinished = not overwrite and not Path(out, "summary.json").exists()
    with claimed(Path(out), overwrite, unfinished, _CHECKPOINTS) as folder, deterministic():
        return _Member(kit, data, config, overrides, folder).run()


def check(
    kit: str | Path,
    data: str | Path,
    *,
    config: str | Path | None = None,
    overrides: Iterable[str] = (),
) -> dict[str, Any]:
    """Try the kit, the config, the data and the model with no server, and say what was read."""
    with deterministic():
        return _Member(kit, data, config, overrides, None).open_alone()


class _Member:
    def __init__(
        self,
        kit: str | Path,
        data: str | Path,
        config: str | Path | None,
        overrides: Iterable[str],
        folder: RunFolder | None,
    ) -> None:
        opened = Kit.open(kit, "site")
        self._card, self._node = opened, Connection(opened)
        path = f"data.path={json.dumps(str(data), ensure_ascii=False)}"
        self._config = opened.config(config, [*overrides, path], folder)
        keys = SiteKeys()
        self._draft = prepare(
            self._config, identity=SiteIdentity(self._card.name, self._card.sites)
        )
        self._run_log = RunLog(folder)
        self._run_log.expect(len(self._card.sites))
        self._host = SiteHost(self._draft, self._run_log)
        side, spending = self._config.protection.chosen.site_side(keys), self._host.spending
        self._site = LocalSite(
            self._card.name, self._draft, keys, side, spending, agreement.CheckedProgram
        )
        self._outcome = RoundOutcome("open", 0, [])
        self._run: str | None = None
        self._has_saved = bool(folder and folder.resumes)

    def open_alone(self) -> dict[str, Any]:
        play = self._site.program.play("open", 0, State({}))
        next(drive(play, lambda request: (request.numbers, 1)), None)
        local_data = self._draft.local_data
        return self._host.study.account(local_data.left_out) | {"disclosed": local_data.disclosed()}

    def run(self) -> Result:
        with self._host.saving_on_error(), self._node.connected(self._config.deploy.silence):
            while (result := self._exchange()) is None:
                pass
        return result

    def _exchange(self) -> Result | None:
        """Answer one message. Whatever stops this site, the server hears only that it is out."""
        token, data = self._node.receive()
        message, name = wire.unpack(data), [self._card.name]
        if message.kind == "round":
            self._run_log.start_round()
        self._run_log.count("down", name, data)
        try:
            if message.kind == "end":
                self._node.reply(token, wire.pack("done", {"topic": message.id}), retry=False)
                return self._end(message)
            reply = self._hello(message) if message.kind == "hello" else self._answer(message, data)
        except Exception:
            self._node.reply(token, wire.pack("out", {"topic": message.id}), retry=False)
            raise
        self._run_log.count("up", name, reply)
        self._node.reply(token, reply)
        return None

    def _hello(self, message: wire.Message) -> bytes:
        own = compatibility.of_server(self._config)
        if odd := compatibility.differences(own, message.field("terms", dict), "at the server"):
            raise ConfigError(f"This site obeys its own config, and the server's differs: {odd}.")
        self._run = message.field("run", str)
        self._go_back_to(message.field("round", int))
        log.info("Joined as %s.", self._card.name)
        return wire.pack("done", {"topic": message.id, "digest": self._site.digest})

    def _go_back_to(self, number: int) -> None:
        """The server may have stopped before it recorded a round that this site saw to its end."""
        self._site.state, folder = State({}), self._run_log.folder
        if not (folder and self._has_saved and (last := folder.checkpoints.latest())):
            return
        ours = (last.facts.get("run"), *last.facts.get("trained", ())) == (
            self._run,
            self._card.name,
        )
        if last.round and not ours:
            raise ConfigError(
                f"{folder.path} holds another run than the server's. If the server was meant to go "
                "on, start it with --resume. If not, choose another folder or pass --overwrite."
            )
        if ours and last.round > number + 1:
            raise FederationError(
                f"The server is at round {number}, as from an old copy of its folder, and this "
                f"site at round {last.round}. Going back would lose the rounds between."
            )
        if ours and (kept := folder.checkpoints.latest(number)):
            agreement.require_fit(self._draft, common_state(kept))
            [self._site.state] = self._host.restore(kept).values()
        else:
            self._run_log.rounds.clear()
            folder.cut_back([], 0)
        folder.checkpoints.drop_after(number if ours else -1)

    def _answer(self, message: wire.Message, data: bytes) -> bytes:
        site, before = self._site, self._site.state
        if self._run is None:
            raise FederationError("The server sent work before it had said what the run is.")
        if message.kind == "round":
            name = [self._card.name]
            stage, number = message.field("stage", str), message.field("round", int)
            self._outcome = RoundOutcome(stage, number, name, name, majority=name)
        self._outcome.sums += message.kind == "total"
        reply = site.handle(data)
        self._host.receive(site.name, site.report())
        if site.state is before:
            return reply
        if message.kind == "state":
            agreement.require_fit(self._draft, site.state)
            self._host.global_state = site.state
            self._host.begin()
            return reply
        # The round is stored before the server hears of it, so the server is never ahead.
        self._host.begin()
        expected = sample_size(self._config, len(self._card.sites))
        absences = max(0, expected - min(self._run_log.round_sums, default=expected))
        self._host.end_round(self._outcome, absences=absences)
        self._host.save(self._outcome, run=self._run)
        self._has_saved = True
        log.info("%s is done.%s", self._outcome.name, self._progress())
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
        if self._site.state.round <= self._config.rounds:
            raise FederationError("The run ended before this site could get the final model.")
        self._host.begin()
        closed = self._host.has_final_scores
        return self._host.finish([] if closed else [self._card.name], self._attendance(message))

    def _attendance(self, end: wire.Message) -> dict[str, Any]:
        """What this site saw, and the server's counts, which cover the rounds that it missed."""
        seen = self._run_log.attendance()
        told = {key: value for key, value in end.header.items() if type(value) is int}
        sizes = filter(None, [seen["smallest_sum"], told.get("smallest_sum")])
        return {
            "sites": max(seen["sites"], told.get("sites", 0)),
            "smallest_sum": min(sizes, default=None),
            "absences": max(seen["absences"], told.get("absences", 0)),
        }
