"""A run's folder. docs/formats.md describes its files."""

import json
import shutil
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sealfed.errors import ConfigError, DataError
from sealfed.result import Result
from sealfed.study import Study

FORMAT = 1
CARD = "model.json"

_CONTENTS = ("summary.json", "config.toml", "global", "sites", "transcript", "rounds.jsonl")
_LONGEST_NAME = 200


class RunFolder:
    def __init__(self, path: Path, overwrite: bool) -> None:
        """Checks the place, and touches nothing until `begin`."""
        self.path = path
        self._names: dict[str, str] = {}
        self._early: list[tuple[int, str, str, bytes]] = []  # Messages from before `begin`.
        self._old = [path / name for name in _CONTENTS if (path / name).exists()]
        if self._old and not (path / "rounds.jsonl").exists():
            raise ConfigError(
                f"{self._old[0]} is not part of a run, and a run would replace it. "
                "Choose another folder."
            )
        if self._old and not overwrite:
            raise ConfigError(
                f"{path} already holds a run. Choose another folder, or replace the run with "
                "--overwrite (from Python, overwrite=True)."
            )

    def begin(self, study: Study, from_python: Collection[str]) -> None:
        self._names = _file_names(study.sites)
        note = f"# Given from Python, in place of the settings: {', '.join(from_python)}\n"
        settings = f"# A sealfed run, format {FORMAT}\n" + note * bool(from_python)
        settings += study.config.to_toml()
        try:
            for old in self._old:
                shutil.rmtree(old) if old.is_dir() and not old.is_symlink() else old.unlink()
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / "rounds.jsonl").touch(exist_ok=False)
            (self.path / "config.toml").write_text(settings, encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"Cannot write the run to {self.path}: {error.strerror}.") from None
        while self._early:
            self.record(*self._early.pop())

    def add_round(self, line: Mapping[str, Any]) -> None:
        with (self.path / "rounds.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps(line), file=file)

    def record(self, exchange: int, way: str, site: str, message: bytes) -> None:
        if not self._names:
            self._early.append((exchange, way, site, message))
            return
        (self.path / "transcript").mkdir(exist_ok=True)
        name = f"{exchange:06}-{way}-{self._names[site]}.sfed"
        (self.path / "transcript" / name).write_bytes(message)

    def save_models(self, result: Result) -> None:
        """Each model gets all that it takes to predict, so its folder can travel alone."""
        card = {"format": FORMAT, "model": result.config.model.name, **asdict(result.schema)}
        card["scaling"] = {name: part.tolist() for name, part in result.scaling.items()} or None
        places = {site: self.path / "sites" / name for site, name in self._names.items()}
        for site, place in [(None, self.path / "global"), *places.items()]:
            if (state := result.tensors(site)) is None:
                continue
            place.mkdir(parents=True)
            result.weights.save(state, place)
            scores = result.site_scores.get(site) if site else None
            _write_json(place / CARD, card | {"site": site, "scores": scores})

    def finish(self, summary: Mapping[str, Any]) -> None:
        """summary.json comes last and whole, so it marks a finished run."""
        draft = self.path / "summary.json.part"
        _write_json(draft, summary)
        draft.replace(self.path / "summary.json")


def _file_names(sites: Collection[str]) -> dict[str, str]:
    """Percent-encoded, so that no name is a path and no two share a file on any file system."""
    names: dict[str, str] = {}
    taken: dict[str, str] = {}
    for site in sites:
        name = names[site] = quote(site, safe="").replace(".", "%2E" if site.endswith(".") else ".")
        if len(name) > _LONGEST_NAME:
            raise DataError(f'The site name "{site[:40]}..." is too long for a folder. Shorten it.')
        if (other := taken.setdefault(name.lower(), site)) != site:
            raise DataError(f'The sites "{other}" and "{site}" differ only in case. Rename one.')
    return names


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")
