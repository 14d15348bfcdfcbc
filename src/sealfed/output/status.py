"""`sealfed status`: where a run stands. A health check calls it often, so it imports little."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import filelock

from sealfed.base.errors import DataError

LOCK, STATUS, LOG = ".sealfed.lock", "status.json", "run.log"

_OF_A_PARTY = ("role", "name", "release", "fingerprint", "started", "waiting_for", "error")


def status(folder: str | Path) -> dict[str, Any]:
    """Read where a run stands, whether or not its process is still there.

    Args:
        folder: The `out` of `run`, `serve` or `join`.

    Returns:
        What `sealfed status --json` prints. `state` is "waiting", "running", "finished" or
        "stopped", and `round` is the last whole one of `rounds`. docs/formats.md has the rest.

    Raises:
        DataError: If the folder holds no run.
    """
    folder = Path(folder)
    files = [folder / name for name in (LOG, "rounds.jsonl", "summary.json", STATUS)]
    is_live, written = _is_locked(folder), [file.stat().st_mtime for file in files if file.exists()]
    if not (is_live or written):
        raise DataError(f"{folder} holds no run. Name the --out of sealfed run, serve or join.")
    stored = stored_status(folder)
    found = {key: stored.get(key) for key in _OF_A_PARTY}
    if is_live:
        state = "waiting" if stored.get("state") == "waiting" else "running"
        rounds = stored.get("rounds") or _configured_rounds(folder)
    else:
        state = "finished" if (folder / "summary.json").exists() else "stopped"
        rounds = _configured_rounds(folder) or stored.get("rounds")
    if state != "waiting":
        found["waiting_for"] = []
    if state != "stopped":
        found["error"] = None
    elif stored and not found["error"]:
        found["error"] = "The process was killed, or its machine went down."
    updated = datetime.fromtimestamp(max(written), UTC) if written else None
    return {
        "state": state,
        "round": _last_round(folder),
        "rounds": rounds,
        **found,
        "updated": updated and updated.isoformat(timespec="seconds"),
    }


def stored_status(folder: Path) -> dict[str, Any]:
    """What a server or a site last said of itself. A simulation says nothing."""
    try:
        return dict(json.loads((folder / STATUS).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def rows(found: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "State", found["state"]
    yield "Round", f"{found['round']} of {found['rounds'] or 'an unknown number'}"
    titles = {
        "name": "Party",
        "waiting_for": "Waiting for",
        "error": "Cause",
        "started": "Started",
        "updated": "Last activity",
        "release": "Release",
        "fingerprint": "Fingerprint",
    }
    for key, title in titles.items():
        if value := found[key]:
            yield title, ", ".join(value) if isinstance(value, list) else str(value)


def _is_locked(folder: Path) -> bool:
    """The system frees a run's lock when its process dies, however that happens."""
    if not (folder / LOCK).exists():
        return False
    try:
        with filelock.FileLock(folder / LOCK, timeout=0.05, poll_interval=0.01):
            return False
    except filelock.Timeout:
        return True


def _last_round(folder: Path) -> int:
    with suppress(FileNotFoundError, IndexError, KeyError, ValueError, TypeError):
        return int(json.loads((folder / "rounds.jsonl").read_bytes().split(b"\n")[-2])["round"])
    return 0


def _configured_rounds(folder: Path) -> int | None:
    with suppress(FileNotFoundError, KeyError, ValueError):
        return int(tomllib.loads((folder / "config.toml").read_text(encoding="utf-8"))["rounds"])
    return None
