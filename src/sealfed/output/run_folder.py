"""A run's folder. docs/formats.md describes its files."""

import json
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import filelock

from sealfed.base.errors import ConfigError, DataError, WriteError
from sealfed.base.files import write_atomically, writing
from sealfed.config import loading
from sealfed.config.settings import Config
from sealfed.output.checkpoints import Checkpoints
from sealfed.output.status import LOCK

FORMAT = 1
CARD, CONFIG = "model.json", "config.toml"

SPENDING, MEMBERS, REPORT = "privacy.jsonl", "members.json", "report.html"
FINAL_STATE = "final-state.sfed"
TRACKING = "tracking"
AUDIT, AUDIT_PAGE = "audit.json", "audit.html"
COLLUSION = "collusion"

_MADE_FROM_THE_RUN = ("summary.json", REPORT, AUDIT, AUDIT_PAGE)
_OUTPUTS = (
    *_MADE_FROM_THE_RUN,
    SPENDING,
    CONFIG,
    "global",
    "sites",
    "transcript",
    COLLUSION,
    "checkpoint",
    FINAL_STATE,
    TRACKING,
)
_LONGEST_NAME = 200
# What runs used before these settings had defaults that depend on the study.
_FIRST_MIN_SITES, _FIRST_SPLIT, _FIRST_METHOD = 2, "position", "ditto"
_FIRST_NOTE = "# Given from Python, in place of the settings: "  # Where release 0.1 lists them.


class RunFolder:
    """Get one from `claimed`. It checks the place, and touches nothing until `begin`."""

    def __init__(self, path: Path, overwrite: bool, resume: bool, checkpoints: int) -> None:
        self.path, self.checkpoints = path, Checkpoints(path / "checkpoint", checkpoints)
        self.names: dict[str, str] = {}  # Each site's name as a file's.
        self._lines = path / "rounds.jsonl"
        self._early: list[tuple[int, str, str, bytes]] = []  # Messages from before `begin`.
        self._old = [
            place for place in (*(path / n for n in _OUTPUTS), self._lines) if place.exists()
        ]
        if overwrite and resume:
            raise ConfigError("A run can be resumed or replaced, but not both.")
        # Privacy is spent in the opening round, before a run has written anything else.
        foreign = [place for place in self._old if place.name != SPENDING]
        if foreign and not self._lines.exists():
            raise ConfigError(
                f"{foreign[0]} is not part of a run, and a run would replace it. "
                "Choose another folder."
            )
        self.resumes = resume and self.checkpoints.latest() is not None
        if self.resumes:
            self._old = []
        elif resume and foreign and self._lines.stat().st_size:
            raise ConfigError(f"{path} holds a run, but no checkpoint to go on from.")
        elif self._old and not (overwrite or resume):
            raise ConfigError(
                f"{path} already holds a run. Choose another folder, go on with the run with "
                "--resume, or replace it with --overwrite (from Python, overwrite=True)."
            )
        # Privacy that a run has spent stays spent, even if it left no checkpoint.
        self.keeps_spending = resume
        self._old = [place for place in self._old if not (resume and place.name == SPENDING)]

    def continued(self, config: Config) -> Config:
        """A resumed run keeps the defaults that it began with."""
        if not self.resumes or not (self.path / CONFIG).exists():
            return config
        stored = loading.read(self.path / CONFIG)
        if stored.get("method", {}).get("name") == _FIRST_METHOD:
            is_named = "name" in config.method.model_fields_set
            config = config if is_named else config.updated("method", name=_FIRST_METHOD)
        freezes = stored.get("train", {}).get("freeze_statistics", False)
        if not freezes and "freeze_statistics" not in config.train.model_fields_set:
            config = config.updated("train", freeze_statistics=False)
        split_by = stored.get("data", {}).get("split_by", _FIRST_SPLIT)
        return config.with_defaults(stored.get("min_sites", _FIRST_MIN_SITES), split_by)

    def begin(self, config: Config, sites: Collection[str]) -> None:
        self.names = file_names(sites)
        # A user's data may well have such a name, so only a table that a run wrote is replaced.
        tables = [self.path / name for name in self._old_tables()]
        for table in (self.path / name for name in config.task.tables):
            if table.exists() and table not in tables and not self.resumes:
                raise ConfigError(
                    f"{table} is not part of a run, and this run would replace it. "
                    "Choose another folder."
                )
        self._old += filter(Path.exists, tables)
        heading = f"# A sealfed run, format {FORMAT}\n"
        with writing(self.path):
            while self._old:
                old = self._old.pop(0)
                shutil.rmtree(old) if old.is_dir() and not old.is_symlink() else old.unlink()
            self._lines.touch()
            write_atomically(self.path / CONFIG, (heading + config.to_toml()).encode())
            for name in _MADE_FROM_THE_RUN:
                (self.path / name).unlink(missing_ok=True)
        while self._early:
            self.record(*self._early.pop())

    def _old_tables(self) -> list[str]:
        with suppress(DataError):
            return [
                Path(name).name for name in read_json(self.path / "summary.json").get("tables", ())
            ]
        return []

    def add_round(self, line: Mapping[str, Any]) -> None:
        with writing(self._lines), self._lines.open("a", encoding="utf-8") as file:
            print(json.dumps(line), file=file)

    def rounds_until(self, number: int) -> list[dict[str, Any]]:
        """The lines up to a checkpoint's round. A crash can leave more."""
        return [line for line in read_rounds(self.path) if line["round"] <= number]

    def cut_back(self, lines: list[dict[str, Any]], exchanges: int) -> None:
        write_atomically(self._lines, "".join(json.dumps(line) + "\n" for line in lines).encode())
        for file in self.path.glob("transcript/*.sfed"):
            if int(file.name.partition("-")[0]) > exchanges:
                file.unlink()

    def record(self, exchange: int, way: str, site: str, message: bytes) -> None:
        if not self.names:
            self._early.append((exchange, way, site, message))
            return
        file = self.path / "transcript" / f"{exchange:06}-{way}-{self.names[site]}.sfed"
        with writing(file):
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(message)

    def finish(self, summary: Mapping[str, Any]) -> None:
        """summary.json comes last and whole, so it marks a finished run."""
        write_json(self.path / "summary.json", summary)


@contextmanager
def claimed(
    path: Path, overwrite: bool = False, resume: bool = False, checkpoints: int = 2
) -> Iterator[RunFolder]:
    """The folder, which no other run can have meanwhile. It keeps so many `checkpoints`."""
    lock, new_folders = path / LOCK, [each for each in (path, *path.parents) if not each.exists()]
    is_new_lock, folder = not lock.exists(), None
    with _locked(lock):
        try:
            folder = RunFolder(path, overwrite, resume, checkpoints)
            yield folder
        except WriteError as error:
            if (path / "summary.json").exists() and folder and folder.names:
                remedy = f"The run is finished: for its page, run sealfed report {path}"
            else:
                remedy = "Every finished round is kept: add --resume, or as a site join again."
            error.args = (f"{error} {remedy}",)
            raise
        finally:
            # A run that never began leaves the place as it found it.
            with suppress(OSError):
                if is_new_lock or (folder and folder.names):
                    lock.unlink()
                for each in new_folders:
                    each.rmdir()


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    """The system frees the lock when its process dies, and filelock closes it in a fork."""
    lock = filelock.FileLock(file, timeout=0.2)  # `status` holds it for a moment.
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ConfigError(
            f"Another run is using {file.parent}. Stop it, wait for its end, or choose another "
            "folder."
        ) from None
    except OSError as error:
        raise ConfigError(
            f"Cannot write the run to {file.parent}: {error.strerror}. Choose a folder that you "
            "can write to, on a disk with free space."
        ) from None
    try:
        yield
    finally:
        lock.release()


def file_names(sites: Collection[str]) -> dict[str, str]:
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


def read_config(folder: Path) -> Config:
    """The settings that a run was made with."""
    return Config.load(folder / CONFIG).with_defaults(_FIRST_MIN_SITES, _FIRST_SPLIT)


def given_from_python(folder: Path) -> list[str]:
    """The arguments of `sealfed.run` that took the place of settings in config.toml."""
    last, summary = Checkpoints(folder / "checkpoint").latest(), folder / "summary.json"
    facts = last.facts if last else read_json(summary) if summary.exists() else {}
    if "from_python" in facts or not (folder / CONFIG).exists():
        return list(facts.get("from_python", ()))
    text = (folder / CONFIG).read_text(encoding="utf-8")
    return text.partition(_FIRST_NOTE)[2].partition("\n")[0].replace(",", " ").split()


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise DataError(f"{path.parent} holds no finished run: it has no {path.name}.") from None
    except ValueError as error:
        raise DataError(f"{path} is damaged: {error}") from None


def read_rounds(folder: Path) -> list[dict[str, Any]]:
    """A crash can leave part of a line."""
    whole = (folder / "rounds.jsonl").read_text(encoding="utf-8").split("\n")[:-1]
    return list(map(json.loads, whole))


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, (json.dumps(content, indent=2, default=str) + "\n").encode())
