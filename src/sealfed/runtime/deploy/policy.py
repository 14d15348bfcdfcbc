"""A site's own limits on the studies that it joins. docs/settings.md describes each key."""

import importlib.machinery
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from sealfed.base.errors import ConfigError
from sealfed.base.wording import suggestion
from sealfed.config import loading
from sealfed.config.protections import ProtectionName
from sealfed.config.section import Section, one_as_list
from sealfed.config.settings import Config
from sealfed.protocol.coordinator import sample_size
from sealfed.runtime.deploy import fingerprints

_Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
_IMPORTABLE = tuple(importlib.machinery.all_suffixes())


class Policy(Section):
    """The keys of the file that a site gives to `sealfed join --policy`, apart from the config."""

    protections: Annotated[list[ProtectionName] | None, BeforeValidator(one_as_list)] = None
    """The values of `protection.name` that the site accepts. If unset, this key refuses none."""
    allow_readable_updates: bool = False
    """Whether the site accepts a study whose server could read its updates: one with the protection
    `none`, or the method `cka-lora`, `she-lora` or `maskcrypt`."""
    fixed_members: bool = False
    """Whether the site insists on `deploy.absence = "wait"`."""
    min_sites: int = Field(default=2, ge=2)
    """The fewest sites in any sum that this site is part of. If the members may change, it skips
    smaller rounds and stays in the run."""
    min_rows: PositiveInt = 10
    """The site refuses a study if it has fewer rows than this to train on."""
    max_epsilon: PositiveFloat | None = None
    """If set, the study must set `privacy.epsilon`, to no more than this."""
    max_delta: float = Field(default=1e-5, gt=0, lt=1)
    """With `max_epsilon`, the largest `privacy.delta` that the site accepts."""
    approved_code: Annotated[list[_Digest] | None, BeforeValidator(one_as_list)] = None
    """If set, each Python file that the study names, and each module beside it in the kit, must
    have one of these SHA-256 digests."""

    @classmethod
    def of(cls, source: Mapping[str, Any] | str | Path | None) -> Self:
        """From a TOML file or its keys. None gives the limits of a site with no policy."""
        is_file = isinstance(source, str | Path)
        keys = loading.read(Path(source), "policy") if isinstance(source, str | Path) else source
        try:
            return cls.model_validate(dict(keys or {}))
        except pydantic.ValidationError as error:
            problems = " ".join(map(cls._explain, error.errors()))
            raise ConfigError(f"{source if is_file else 'The policy'}: {problems}") from None

    def objections(self, config: Config, sites: int, code: Mapping[Path, str]) -> list[str]:
        """Each way in which a study breaks this policy. None of its code has run yet."""
        return [
            *self._to_protection(config),
            *self._to_members(config, sites),
            *self._to_privacy(config),
            *self.objections_to_code(code),
        ]

    def objections_to_code(self, code: Mapping[Path, str]) -> list[str]:
        return [
            f"{file} would run here, and its SHA-256 is not under approved_code: {digest}"
            for file, digest in code.items()
            if self.approved_code is not None and digest not in self.approved_code
        ]

    def objections_to_rows(self, rows: int) -> list[str]:
        if rows >= self.min_rows:
            return []
        return [
            f"This site has {rows} row(s) to train on, and min_rows is {self.min_rows}. An update "
            "from so few says much about each. To allow it, lower min_rows in the site's policy, "
            "or with no policy add --allow-few-rows."
        ]

    def _to_protection(self, config: Config) -> Iterator[str]:
        name, listed = config.protection.name, self.protections
        is_plaintext = not config.protection.chosen.encrypts
        if listed is not None and name not in listed:
            yield f'protection.name is "{name}", and protections lists only {listed}.'
        elif not self.allow_readable_updates and (is_plaintext or config.method.traits.clear_steps):
            cause = f'protection "{name}"' if is_plaintext else f'method "{config.method.name}"'
            yield (
                f"Under the {cause}, the server could read this site's updates. To allow that, set "
                "allow_readable_updates = true in the site's policy, or with no policy add "
                "--allow-readable-updates."
            )

    def _to_members(self, config: Config, sites: int) -> Iterator[str]:
        if self.fixed_members and config.deploy.absence != "wait":
            yield f'deploy.absence is "{config.deploy.absence}", and fixed_members is true.'
        if (most := sample_size(config, sites)) < self.min_sites:
            yield f"A sum would have at most {most} sites, and min_sites is {self.min_sites}."

    def _to_privacy(self, config: Config) -> Iterator[str]:
        privacy, limit = config.privacy, self.max_epsilon
        if limit is None:
            return
        if privacy.epsilon is None or privacy.epsilon > limit:
            yield f"privacy.epsilon is {privacy.epsilon or 'not set'}, and max_epsilon is {limit}."
        elif privacy.delta > self.max_delta:
            yield f"privacy.delta is {privacy.delta}, and max_delta is {self.max_delta}."

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        key = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            known = f" The keys are {', '.join(cls.model_fields)}."
            return f'Unknown key "{key}".{suggestion(key, cls.model_fields) or known}'
        return f"{key} is {problem['input']!r}: {problem['msg'].removeprefix('Value error, ')}"


def refuse(objections: list[str]) -> None:
    if objections:
        heading = "This site refuses the study, and has sent nothing."
        raise ConfigError("\n- ".join([heading, *objections]))


def code_of(config: Config, kit: Path) -> dict[Path, str]:
    """The SHA-256 of each file that the config names, and of the modules beside them in the kit."""
    files = [file for file, _ in config.plugins().values()]
    if any(kit.resolve() in file.parents for file in files):
        for folder, _, names in os.walk(kit.resolve(), followlinks=True):
            files += [Path(folder, name) for name in sorted(names) if name.endswith(_IMPORTABLE)]
    return {file: fingerprints.of_file(file) for file in files if file.is_file()}
