"""A kit tells one party who takes part, where and in what. docs/formats.md lists its files."""

import json
import re
import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from sealfed.base.errors import ConfigError
from sealfed.config import loading
from sealfed.config.settings import Config
from sealfed.output.run_folder import RunFolder
from sealfed.output.run_log import MEMBERS_CHANGE
from sealfed.protocol.identity import Identity, Roster
from sealfed.runtime.deploy import certificates, fingerprints, identities
from sealfed.runtime.deploy.identities import SERVER, Card, PrivateKeys

FORMAT, _FORMAT_WITH_SHARED_KEY = 2, 1

MANIFEST, CONFIG = "kit.json", "config.toml"

_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:]+)\]|([A-Za-z0-9][\w.-]*)):(\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class Kit:
    """A kit, opened with its party's private keys."""

    folder: Path
    address: str
    cards: Mapping[str, Card]  # Every party's, the server's too.
    keys: PrivateKeys

    @classmethod
    def open(
        cls,
        folder: str | Path,
        role: Literal["site", "server"],
        identity: str | Path | None = None,
        passphrase: str | None = None,
    ) -> "Kit":
        """With no `identity`, the private key is looked for in the kit, where a trial has it."""
        folder = Path(folder)
        manifest = _Manifest.read(folder)
        own = manifest.cards[manifest.name]
        if role == "server" and own.name != SERVER:
            raise ConfigError(f"{folder} is a site's kit. Serve with the kit named server.")
        if role == "site" and own.name == SERVER:
            raise ConfigError(f"{folder} is the server's kit. Join with your site's own.")
        keys = identities.load(Path(identity or folder), own.name, passphrase)
        if keys.card != own:
            raise ConfigError(
                f'The roster in {folder} has a card for "{own.name}" that does not belong to '
                f"{keys.file}. Either that is the wrong identity, or the kit was made with another "
                "card, whose owner could pose as you. Ask the organiser for a kit with your card."
            )
        return cls(folder, manifest.address, manifest.cards, keys)

    @property
    def name(self) -> str:
        return self.keys.card.name

    @property
    def identity(self) -> Identity:
        return self.keys.identity

    @property
    def sites(self) -> list[str]:
        return sorted(self.cards.keys() - {SERVER})

    @property
    def roster(self) -> Roster:
        return Roster({name: self.cards[name].public for name in self.sites})

    def fingerprint(self, config: str | Path | None = None) -> str:
        return fingerprint(self.folder, config)

    def tls(self) -> ssl.SSLContext:
        """The server trusts the sites' keys and no others, and a site only the server's."""
        is_server = self.name == SERVER
        trusted = [self.cards[name].certificate for name in (self.sites if is_server else [SERVER])]
        try:
            return certificates.pinned(
                trusted, self.keys.file, self.keys.password, server=is_server
            )
        except OSError as error:
            raise ConfigError(f"The TLS key in {self.keys.file} cannot be used: {error}") from None

    def config(
        self, path: str | Path | None, overrides: Iterable[str] = (), run: RunFolder | None = None
    ) -> Config:
        settings = loading.read(Path(path or self.folder / CONFIG))
        if not path:
            settings.pop("log", None)  # An organiser does not choose where a site writes.
        config = Config.changed(settings, overrides)
        config = (run.continued(config) if run else config).resolved(len(self.sites))
        require_deployable(config, len(self.sites))
        return config


def fingerprint(folder: Path, config: str | Path | None = None) -> str:
    """Of the roster and the study. A site goes by its own files, not the organiser's word."""
    manifest = _Manifest.read(folder)
    if config is None and manifest.name == SERVER:
        return fingerprints.of_federation(manifest.cards.values(), manifest.study)
    study = fingerprints.of_study(Path(config or folder / CONFIG))
    return fingerprints.of_federation(manifest.cards.values(), study)


def owner(folder: Path) -> str:
    return _Manifest.read(folder).name


@dataclass(frozen=True)
class _Manifest:
    name: str
    address: str
    study: str  # The digest of the sites' config and code, which the server's kit lacks.
    cards: dict[str, Card]

    @classmethod
    def read(cls, folder: Path) -> "_Manifest":
        try:
            fields = json.loads((folder / MANIFEST).read_bytes())
            if fields["format"] != _FORMAT_WITH_SHARED_KEY:
                return cls._parse(fields)
        except OSError as error:
            raise ConfigError(
                f"{folder} is not a kit: {MANIFEST}: {error.strerror}. Name one of the folders "
                "that sealfed provision made."
            ) from None
        except (KeyError, TypeError, ValueError, RecursionError):
            raise ConfigError(
                f"{folder / MANIFEST} is damaged, or needs a later sealfed. Ask the organiser for "
                "the kit again, and for the release to install."
            ) from None
        raise ConfigError(
            f"{folder} is a kit of an earlier sealfed, in which all sites shared one key. Have "
            "the organiser repeat sealfed provision with the same --out, and replace this "
            "folder with the new kit. A run that was stopped can then be resumed."
        )

    @classmethod
    def _parse(cls, fields: Any) -> "_Manifest":
        cards = {card.name: card for card in map(Card.from_dict, fields["cards"])}
        if fields["format"] != FORMAT or not {fields["name"], SERVER} <= cards.keys():
            raise ValueError("another format, or a card is missing")
        host_and_port(fields["address"])
        return cls(fields["name"], fields["address"], str(fields["study"]), cards)


def require_deployable(config: Config, sites: int) -> None:
    if config.protection.as_published:
        raise ConfigError(
            "protection.as_published gives wrong means on purpose, so it is for simulation."
        )
    if config.audit.colluders:
        raise ConfigError(
            "audit.colluders writes sites' secrets and updates to disk, so it is for simulation. "
            "Remove it from the config."
        )
    if config.method.traits.pools:
        raise ConfigError(
            f"{config.method.name} trains on all sites' rows in one place, so it is for simulation."
        )
    if config.fraction < 1 and config.deploy.absence == "wait":
        raise ConfigError(
            f"With fraction below 1, a round's members change. {MEMBERS_CHANGE} If all sites "
            'accept this, set deploy.absence = "continue".'
        )
    if config.eval.leave_one_site_out:
        raise ConfigError(
            "eval.leave_one_site_out makes sums that differ by exactly one site, which would give "
            "away that site's updates, so it is for simulation. Use eval.folds."
        )
    if sites < config.min_sites:
        raise ConfigError(f"There are {sites} site(s), and min_sites is {config.min_sites}.")


def host_and_port(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[3]) < 2**16:
        raise ConfigError(f'"{address}" is not HOST:PORT, as in fed.example.org:9443.')
    return match[1] or match[2], int(match[3])
