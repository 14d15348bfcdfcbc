"""The organiser's work: from the parties' cards and a config, a kit for each party."""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import tomli_w

from sealfed.base.errors import ConfigError
from sealfed.base.files import write_atomically, writing
from sealfed.config import compatibility
from sealfed.config.loading import DATA_PATHS
from sealfed.config.settings import Config
from sealfed.output.run_folder import file_names
from sealfed.protection.encoding.lanes import MOST_SITES
from sealfed.runtime.deploy import fingerprints, identities, kits
from sealfed.runtime.deploy.identities import SERVER, Card

Files = dict[str, bytes]

_SHARED_KEY_FILES = ("secret.sfed", "classic.sfed", "identity.pem", "tls.pem", "ca.pem")


def provision(
    config: Config | Mapping[str, Any] | str | Path,
    sites: Sequence[str] | None = None,
    address: str | None = None,
    out: str | Path | None = None,
    *,
    cards: Sequence[str | Path] | None = None,
) -> dict[str, Path]:
    """Make a kit for each site, and one for the server.

    Args:
        config: The study: a config file's path, its settings as a dict, or a `Config`.
        sites: For a trial, in place of `cards`: the sites' names. Each party's identity is then
            made here and put in its kit, so whoever calls this could pose as any of them.
        address: HOST:PORT, where the sites reach the server.
        out: The folder for the kits. Kits that it holds are brought up to date.
        cards: The files that `identity` made for each site and for the server. The kits then
            hold no secret.

    Returns:
        Each party's kit, by its name.

    Raises:
        ConfigError: If the study cannot be deployed, or a name, a card or the address is wrong.
    """
    if (sites is None) == (cards is None):
        raise ConfigError("Give either the parties' --cards or, for a trial, names with --sites.")
    if address is None or out is None:
        raise ConfigError("provision needs the server's address, and a folder as out.")
    if isinstance(sites, str) or isinstance(cards, str | Path):
        raise ConfigError("The sites or cards must be a list, and not one string.")
    settings, folder = Config.of(config), Path(out)
    given = [Card.read(Path(file)) for file in cards or ()]
    names = _site_names(sites) if sites is not None else _names_on(given)
    kits.require_deployable(settings.resolved(len(names)), len(names))
    kits.host_and_port(address)
    places = {name: folder / file for name, file in file_names([*names, SERVER]).items()}
    for name, place in places.items():
        _require_free(name, place, may_hold_a_key=not given)
    for_sites, for_server = _study(settings), _server_settings(settings)

    _remove_shared_keys(folder)
    roster = given or [_trial_card(name, place) for name, place in places.items()]
    for name, place in places.items():
        _write(place, for_server if name == SERVER else for_sites)
    manifest = {
        "address": address,
        "study": fingerprints.of_study(places[names[0]] / kits.CONFIG),
        "cards": [card.to_dict() for card in sorted(roster, key=lambda card: card.name)],
    }
    for name, place in places.items():
        text = json.dumps({"format": kits.FORMAT, "name": name} | manifest, indent=2)
        _write(place, {kits.MANIFEST: text.encode()})
    return places


def _site_names(sites: Sequence[str]) -> list[str]:
    names = sorted(map(identities.checked_name, sites))
    if repeated := [name for name, after in pairwise(names) if name == after]:
        raise ConfigError(f'The sites must have different names, but two are "{repeated[0]}".')
    if SERVER in names:
        raise ConfigError('No site can be named "server", since that is the server\'s own name.')
    if len(names) > MOST_SITES:
        raise ConfigError(f"There are {len(names):,} sites, and the limit is {MOST_SITES:,}.")
    return names


def _names_on(cards: Sequence[Card]) -> list[str]:
    if (servers := sum(card.name == SERVER for card in cards)) != 1:
        raise ConfigError(
            f"The server needs one card, and there are {servers}. Its operator makes it with: "
            "sealfed identity server --out DIR"
        )
    names = _site_names([card.name for card in cards if card.name != SERVER])
    owners: dict[str | bytes, str] = {}
    for card in cards:
        for key in (card.certificate, card.public.verification_key, card.public.encryption_key):
            if (owner := owners.setdefault(key, card.name)) != card.name:
                raise ConfigError(
                    f'The cards of "{owner}" and "{card.name}" share a key. Each party must run '
                    "sealfed identity for itself."
                )
    return names


def _require_free(name: str, place: Path, may_hold_a_key: bool) -> None:
    key = identities.key_file(place, name)
    if key.exists() and not may_hold_a_key:
        raise ConfigError(
            f"{key} is a private key, and kits made from cards hold none. Choose another folder."
        )
    if place.exists() and not (place / kits.MANIFEST).exists():
        raise ConfigError(f"{place} is in the way. Choose an empty folder.")


def _remove_shared_keys(folder: Path) -> None:
    """From every earlier release's kit in the folder, even that of a site which has left."""
    for secret in [*folder.glob("*/tls.pem"), *folder.glob("*/secret.sfed")]:
        if (secret.parent / kits.MANIFEST).exists():
            for name in _SHARED_KEY_FILES:
                with writing(secret.parent / name):
                    (secret.parent / name).unlink(missing_ok=True)


def _trial_card(name: str, place: Path) -> Card:
    """A party keeps the identity that its kit already has."""
    key = identities.key_file(place, name)
    return Card.read(key.with_suffix(".card") if key.exists() else identities.identity(name, place))


def _study(config: Config) -> Files:
    """The config without the organiser's own paths, and the Python files that it names."""
    settings, files = config.model_dump(exclude_unset=True, exclude_none=True), {}
    settings.pop("log", None)
    for section, key in (place.split(".") for place in DATA_PATHS):
        if "://" not in settings.get(section, {}).get(key, "://") or key == "path":
            settings.get(section, {}).pop(key, None)
    copies: dict[Path, str] = {}  # One for each file, so that its functions still share a module.
    for setting, file in fingerprints.code_files(settings).items():
        if not file.is_file():
            raise ConfigError(f"{setting} names {file}, which does not exist.")
        section, key = setting.split(".")
        copy = copies.setdefault(file.resolve(), f"{section if key == 'name' else key}.py")
        files[copy] = file.read_bytes()
        settings[section][key] = f"{copy}:{settings[section][key].rpartition(':')[2]}"
    return files | {kits.CONFIG: tomli_w.dumps(settings).encode()}


def _server_settings(config: Config) -> Files:
    settings = compatibility.for_server(config).model_dump(exclude_defaults=True)
    settings |= config.model_dump(include={"min_sites"}, exclude_unset=True)
    return {kits.CONFIG: tomli_w.dumps(settings).encode()}


def _write(place: Path, files: Files) -> None:
    with writing(place):
        place.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(place / name, content)
