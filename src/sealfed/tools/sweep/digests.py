"""Digests of the local files that a run reads, so that a sweep repeats it when they change."""

import glob
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from sealfed.base.errors import SealfedError
from sealfed.config import compatibility
from sealfed.config.settings import Config, DataConfig
from sealfed.data.readers import layouts, sources
from sealfed.data.readers.sheets import ReadOptions
from sealfed.tools.sweep import object_digests

# The settings that decide which images a table's cells name.
_READING = {"columns", "rename", "label", "encoding", "decimal", "sheet", "images", "loader"}


class Digests:
    """Reads each file once, however many runs use it. What cannot be read is left to the run."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = [[name, object_digests.digest(given[name])] for name in sorted(given)]
        self._files: dict[Path, str] = {}
        self._sources: dict[tuple[str, str], list[str]] = {}

    def of_run(self, config: Config) -> list[list[str]]:
        data = config.data
        found = [self._of_source(path, data) for path in (data.path, data.test) if path]
        if mmlu := config.eval.mmlu:
            tables = (file for part in ("dev", "test") for file in Path(mmlu, part).glob("*.csv"))
            found.append([] if "://" in mmlu else [self._of_files(tables)])
        found += [[self._of_file(file)] for file, _ in config.plugins().values()]
        for folder in config.task.model_folders(config):
            if names := glob.glob(f"{glob.escape(folder)}/*"):  # noqa: PTH207
                found.append([self._of_files(filter(Path.is_file, map(Path, names)))])
        return found + self._given

    def _of_source(self, path: str, data: DataConfig) -> list[str]:
        key = path, data.model_dump_json(include=_READING)
        if key not in self._sources and data.loader:
            self._sources[key] = [self._of_files(_files_under(path))]
        if key not in self._sources:
            found = self._sources[key] = []
            with suppress(SealfedError):
                for file in [] if "://" in path else sources.files(path):
                    if file.is_file():
                        found.append(self._of_file(file))
                    if others := set(_other_files(file, data)):
                        found.append(self._of_files(others))
        return self._sources[key]

    def _of_files(self, files: Iterable[Path]) -> str:
        return compatibility.digest([(str(file), self._of_file(file)) for file in sorted(files)])

    def _of_file(self, file: Path) -> str:
        if file not in self._files:
            self._files[file] = ""
            with suppress(OSError, ValueError), file.open("rb") as content:
                self._files[file] = hashlib.file_digest(content, xxhash.xxh3_64).hexdigest()
        return self._files[file]


def _files_under(path: str) -> Iterator[Path]:
    """All that a user's loader might read."""
    for match in [path] if Path(path).exists() else glob.glob(path, recursive=True):  # noqa: PTH207
        yield from filter(Path.is_file, [Path(match), *Path(match).rglob("*")])


def _other_files(source: Path, data: DataConfig) -> Iterator[Path]:
    """The images that a folder holds or a table names, and CelebA's list of people."""
    if source.name == layouts.CELEBA:
        yield source.with_name(layouts.CELEBA_PEOPLE)
    with suppress(SealfedError):
        table = sources.read(str(source), ReadOptions(data, [data.label_column], as_text=True)).rows
        for _, column in table.items():
            cells = column.dropna()
            if len(cells) and (first := _image_name(cells.iloc[0])):
                from sealfed.data.images import existing_file, folder_of

                folder = folder_of(str(source), first, data.images)
                for name in filter(None, map(_image_name, cells)):
                    yield Path(existing_file(folder, name) or folder / name)


def _image_name(cell: object) -> str | None:
    name = cell.get("path") if isinstance(cell, dict) and not cell.get("bytes") else cell
    return name if isinstance(name, str) and name.lower().endswith(layouts.IMAGES) else None
