"""The leader's work: a kit for each site, and one for the server."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import tomli_w

from sealfed.base.errors import ConfigError
from sealfed.base.files import write_atomically
from sealfed.config import compatibility
from sealfed.config.loading import DATA_PATHS
from sealfed.config.registry import plugin_parts
from sealfed.config.settings import Config
from sealfed.output.run_folder import file_names
from sealfed.protection.ckks.classic_key import ClassicKey, Parameters
from sealfed.protection.ckks.key import SecretKey
from sealfed.protection.encoding.lanes import MOST_SITES
from sealfed.runtime.deploy import certificates, kits
from sealfed.runtime.deploy.kits import Card, Kit

Files = dict[str, bytes]

_SERVER = "server"


def provision(
    config: Config | Mapping[str, Any] | str | Path,
    sites: Sequence[str],
    address: str,
    out: str | Path,
) -> dict[str, Path]:
    """Returns each party's kit. If `out` has kits, their keys stay and the sites are changed."""
    settings, folder = Config.of(config), Path(out)
    names = _checked(sites)
    kits.require_deployable(settings.resolved(len(names)), len(names))
    host, _ = kits.host_and_port(address)
    places = {name: folder / file for name, file in file_names([*names, _SERVER]).items()}
    if places[_SERVER].exists():
        card, for_server, for_sites = _existing(folder, address)
    elif taken := [place for place in places.values() if place.exists()]:
        raise ConfigError(f"{taken[0]} is in the way. Choose an empty folder.")
    else:
        card, for_server, for_sites = _new(settings, address, host)
    for_sites |= _study(settings)
    of_server = compatibility.for_server(settings).model_dump(exclude_defaults=True)
    of_server |= settings.model_dump(include={"min_sites"}, exclude_unset=True)
    for_server[kits.CONFIG] = tomli_w.dumps(of_server).encode()

    identities = {}
    for name in names:
        files = dict(for_sites)
        if not (known := card.identities.get(name)) or not (places[name] / kits.IDENTITY).exists():
            key = certificates.new_key()
            known, files[kits.IDENTITY] = (
                certificates.public_pem(key).decode(),
                certificates.private_pem(key),
            )
        identities[name] = known
        _write(
            places[name], replace(card, role="site", name=name, sites=names, identities={}), files
        )
    _write(places[_SERVER], replace(card, sites=names, identities=identities), for_server)
    return places


def _checked(sites: Sequence[str]) -> list[str]:
    names = sorted(name.strip() for name in sites)
    if isinstance(sites, str) or not all(names) or len(set(names)) < len(names):
        raise ConfigError("The sites must be a list of different names, none of them empty.")
    if _SERVER in map(str.lower, names):
        raise ConfigError('No site can be named "server", since that is the server\'s kit.')
    if len(names) > MOST_SITES:
        raise ConfigError(f"There are {len(names):,} sites, and the limit is {MOST_SITES:,}.")
    return names


def _new(config: Config, address: str, host: str) -> tuple[Card, Files, Files]:
    key, tls = SecretKey.generate(), certificates.issue(host)
    pair = ClassicKey.generate(Parameters(config.protection.outer, config.protection.inner))
    primes = config.protection.outer, config.protection.inner
    card = Card("server", _SERVER, address, key.id, primes, [])
    both = {kits.AUTHORITY: tls.authority}
    for_sites = {kits.TLS: tls.sites, kits.SECRET: key.to_bytes(), kits.CLASSIC: pair.to_bytes()}
    return card, both | {kits.TLS: tls.server}, both | for_sites


def _existing(folder: Path, address: str) -> tuple[Card, Files, Files]:
    card = Kit.open(folder / _SERVER, "server").card
    if card.address != address:
        raise ConfigError(
            f"{folder} holds kits for {card.address}. For new kits, choose a new folder."
        )
    kept = [folder / name for name in file_names(card.sites).values() if (folder / name).exists()]
    if not kept:
        raise ConfigError(f"{folder} has no site's kit left to copy the key from.")
    site = Kit.open(kept[0], "site")
    if site.card.key != card.key:
        raise ConfigError(f"{kept[0]} belongs to another federation than {folder / _SERVER}.")
    return (
        card,
        {},
        {n: site.read(n) for n in (kits.AUTHORITY, kits.TLS, kits.SECRET, kits.CLASSIC)},
    )


def _study(config: Config) -> Files:
    """The config without the leader's own paths, and the Python files that it names."""
    settings, files = config.model_dump(exclude_unset=True, exclude_none=True), {}
    for section, key in (place.split(".") for place in DATA_PATHS):
        if "://" not in settings.get(section, {}).get(key, "://") or key == "path":
            settings.get(section, {}).pop(key, None)
    for section in ("model", "method"):
        if parts := plugin_parts(getattr(config, section).name or ""):
            if not parts[0].is_file():
                raise ConfigError(f"{section}.name names {parts[0]}, which does not exist.")
            files[f"{section}.py"] = parts[0].read_bytes()
            settings[section]["name"] = f"{section}.py:{parts[1]}"
    return files | {kits.CONFIG: tomli_w.dumps(settings).encode()}


def _write(place: Path, card: Card, files: Files) -> None:
    place.mkdir(parents=True, exist_ok=True, mode=0o700)
    for name, content in (files | {kits.CARD: json.dumps(asdict(card), indent=2).encode()}).items():
        write_atomically(place / name, content, private=True)
