"""A party's private keys, which never leave its machine, and the public card that it hands over."""

import getpass
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from sealfed.base.errors import ConfigError
from sealfed.base.files import write_atomically, writing
from sealfed.output.run_folder import file_names
from sealfed.protocol.identity import DecryptionKey, Identity, PublicIdentity
from sealfed.runtime.deploy import certificates

SERVER = "server"
FORMAT = 1

_PEM_BLOCK = re.compile(rb"-----BEGIN .+?-----END [A-Z ]+-----", re.DOTALL)
_KEY_BYTES = {"verification_key": 32, "encryption_key": 1184 + 32}


@dataclass(frozen=True)
class Card:
    """All that others need to know of a party. None of it is secret."""

    name: str
    certificate: str
    public: PublicIdentity

    @classmethod
    def read(cls, path: Path) -> "Card":
        try:
            content = path.read_bytes()
        except OSError as error:
            raise ConfigError(f"Cannot read the card {path}: {error.strerror}.") from None
        if b"PRIVATE KEY" in content:
            raise ConfigError(
                f"{path} is a private key, not a card. If it has left its owner's machine, the "
                "owner should make a new identity, and send only the file that ends in .card."
            )
        try:
            return cls.from_dict(json.loads(content))
        except (ValueError, RecursionError):
            raise ConfigError(
                f"{path} is not a card, is damaged, or needs a later sealfed. Ask its owner for "
                "the file ending in .card that sealfed identity made."
            ) from None

    @classmethod
    def from_dict(cls, fields: Any) -> "Card":
        """Raises ValueError unless these are the fields of a card."""
        try:
            keys = {key: bytes.fromhex(fields[key]) for key in _KEY_BYTES}
            if fields["format"] != FORMAT or {k: len(v) for k, v in keys.items()} != _KEY_BYTES:
                raise ValueError("the card is in another format")
            name, certificate = checked_name(fields["name"]), fields["certificate"]
            return cls(name, certificates.checked(certificate), PublicIdentity(**keys))
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError("the card lacks a field") from error

    def to_dict(self) -> dict[str, Any]:
        keys = {key: getattr(self.public, key).hex() for key in _KEY_BYTES}
        return {"format": FORMAT, "name": self.name, "certificate": self.certificate} | keys


@dataclass(frozen=True, repr=False)
class PrivateKeys:
    """An opened identity. OpenSSL reads its TLS key from `file`, with `password`."""

    card: Card
    identity: Identity
    file: Path
    password: bytes


def identity(name: str, out: str | Path, *, passphrase: str | None = None) -> Path:
    """Make a party's private keys, and the public card to hand to the study's organiser.

    Args:
        name: The site's name, or "server".
        out: The folder for NAME.key, which must stay on this machine, and NAME.card.
        passphrase: Encrypts the private keys. `serve` and `join` then need it.

    Returns:
        The card's path.

    Raises:
        ConfigError: If the name cannot be used, or the folder already has a key of that name.
    """
    name, folder = checked_name(name), Path(out)
    file = key_file(folder, name)
    if file.exists():
        raise ConfigError(f"{file} exists, and may be a key in use. Choose another folder.")
    if passphrase == "":
        raise ConfigError("The passphrase is empty. Give one, or leave it out.")
    tls_key, keys = ec.generate_private_key(ec.SECP256R1()), Identity(name)
    card = Card(name, certificates.self_signed(tls_key), keys.public)
    encryption: serialization.KeySerializationEncryption = serialization.NoEncryption()
    if passphrase:
        encryption = serialization.BestAvailableEncryption(_password(passphrase, card.certificate))
    blocks = [
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
        for key in (
            tls_key,
            keys.signing_key,
            keys.decryption_key.mlkem,
            keys.decryption_key.x25519,
        )
    ]
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    write_atomically(file.with_suffix(".card"), json.dumps(card.to_dict(), indent=2).encode())
    write_atomically(file, b"".join([card.certificate.encode(), *blocks]), private=True)
    return file.with_suffix(".card")


def load(folder: Path, name: str, passphrase: str | None = None) -> PrivateKeys:
    """Open a party's keys. At a terminal, this asks for a passphrase that is needed and missing."""
    file = key_file(folder, name)
    try:
        blocks = _PEM_BLOCK.findall(file.read_bytes())
    except OSError as error:
        raise ConfigError(
            f'Cannot read {file}, the private key of "{name}": {error.strerror}. With --identity '
            "DIR, name the folder that sealfed identity made."
        ) from None
    is_locked, password = any(b"BEGIN ENCRYPTED" in block for block in blocks), None
    if is_locked and passphrase is None:
        if not (sys.stdin and sys.stdin.isatty()):
            raise ConfigError(f"{file} has a passphrase. Give it with --passphrase-file FILE.")
        passphrase = getpass.getpass(f"Passphrase for {file}: ")
    try:
        first, *rest = blocks
        certificate = certificates.checked(first.decode())
        if is_locked:
            password = _password(passphrase or "", certificate)
        _, signing, *halves = (
            cast(Any, serialization.load_pem_private_key(block, password)) for block in rest
        )
        keys = Identity(name, signing, DecryptionKey(halves[0], halves[1]))
        return PrivateKeys(Card(name, certificate, keys.public), keys, file, password or b"")
    except (ValueError, TypeError, IndexError, AttributeError, UnsupportedAlgorithm):
        cause = "The passphrase is wrong, or it is damaged" if is_locked else "It is damaged"
        raise ConfigError(f"Cannot open {file}. {cause}.") from None


def key_file(folder: Path, name: str) -> Path:
    return folder / f"{file_names([name])[name]}.key"


def checked_name(name: str) -> str:
    name = name.strip()
    if not name or not name.isprintable():
        raise ConfigError(f"{name!r} cannot be a name: it is empty, or has unprintable characters.")
    if name != SERVER and name.lower() == SERVER:
        raise ConfigError('No site can be named "server", since that is the server\'s own name.')
    return name


def _password(passphrase: str, certificate: str) -> bytes:
    """PKCS #8 alone stretches a passphrase too little, so scrypt comes first."""
    scrypt = Scrypt(salt=certificate.encode(), length=32, n=2**17, r=8, p=1)
    return scrypt.derive(passphrase.encode()).hex().encode()
