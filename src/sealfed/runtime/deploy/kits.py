"""A kit is a folder with all that one party needs to take part. docs/formats.md lists its files."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pydantic

from sealfed.base.errors import ConfigError
from sealfed.config.settings import Config
from sealfed.output.run_folder import RunFolder
from sealfed.protection.secret import SiteKeys

FORMAT = 1

CARD, CONFIG, AUTHORITY, TLS = "kit.json", "config.toml", "ca.pem", "tls.pem"
IDENTITY, SECRET, CLASSIC = "identity.pem", "secret.sfed", "classic.sfed"

_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:]+)\]|([A-Za-z0-9][\w.-]*)):(\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class Card:
    role: Literal["site", "server"]
    name: str
    address: str
    key: str  # The id of the sites' secret.
    primes: tuple[int, int]  # Of the key for ckks-classic.
    sites: list[str]
    identities: dict[str, str] = field(default_factory=dict)  # For the server, by site.
    format: int = FORMAT


@dataclass(frozen=True)
class Kit:
    folder: Path
    card: Card

    @classmethod
    def open(cls, folder: str | Path, role: str) -> "Kit":
        folder = Path(folder)
        try:
            card = pydantic.TypeAdapter(Card).validate_python(
                json.loads((folder / CARD).read_bytes())
            )
        except OSError as error:
            raise ConfigError(
                f"{folder} is not a kit: {CARD}: {error.strerror}. Name one of the folders that "
                "sealfed provision made."
            ) from None
        except ValueError:
            raise ConfigError(f"{folder / CARD} is damaged, or needs a later sealfed.") from None
        if card.format != FORMAT:
            raise ConfigError(f"{folder} is in format {card.format}, which needs a later sealfed.")
        if role == "server" and (card.role == "site" or (folder / SECRET).exists()):
            raise ConfigError(
                f"{folder} holds a site's secret key, which a server must never have. Serve with "
                "the kit named server. If this one has reached the server, change the key."
            )
        if card.role != role:
            raise ConfigError(f"{folder} is the server's kit. Join with your site's own.")
        return cls(folder, card)

    def read(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except OSError as error:
            raise ConfigError(f"Cannot read {self.folder / name}: {error.strerror}.") from None

    def site_keys(self) -> SiteKeys:
        from sealfed.protection.ckks.key import SecretKey  # The server loads no code for keys.

        keys = SecretKey.from_bytes(self.read(SECRET)).keys
        return SiteKeys(keys.secret, {**keys.keys, "ckks-classic": self.read(CLASSIC)})

    def config(
        self, path: str | Path | None, overrides: Iterable[str] = (), run: RunFolder | None = None
    ) -> Config:
        config = Config.load(path or self.folder / CONFIG, overrides)
        config = (run.continued(config) if run else config).resolved(len(self.card.sites))
        require_deployable(config, len(self.card.sites))
        protection = config.protection
        if (
            protection.name == "ckks-classic"
            and (protection.outer, protection.inner) != self.card.primes
        ):
            raise ConfigError(
                f"The kit's key for ckks-classic has the primes {self.card.primes}. "
                "For others, provision new kits."
            )
        return config


def require_deployable(config: Config, sites: int) -> None:
    if config.protection.as_published:
        raise ConfigError(
            "protection.as_published gives wrong means on purpose, so it is for simulation."
        )
    if sites < config.min_sites:
        raise ConfigError(f"There are {sites} site(s), and min_sites is {config.min_sites}.")


def host_and_port(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[3]) < 2**16:
        raise ConfigError(f'"{address}" is not HOST:PORT, as in fed.example.org:9443.')
    return match[1] or match[2], int(match[3])
