"""A federation's TLS certificates. The authority's key is used once, and never stored."""

import ipaddress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_VALIDITY = timedelta(days=5 * 365)
_PEM = serialization.Encoding.PEM

Key = ec.EllipticCurvePrivateKey


@dataclass(frozen=True)
class Certificates:
    """In PEM. The server's and the sites' include their private keys."""

    authority: bytes
    server: bytes
    sites: bytes


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP384R1())


def private_pem(key: Key) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def public_pem(key: Key) -> bytes:
    return key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def issue(host: str) -> Certificates:
    root, now = new_key(), datetime.now(UTC)

    def signed(name: str, key: Key, *extensions: x509.ExtensionType) -> bytes:
        names = [
            x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"sealfed {n}")])
            for n in ("CA", name)
        ]
        is_ca = key is root
        builder = x509.CertificateBuilder(
            names[0],
            names[1],
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(days=1),
            now + _VALIDITY,
        )
        usage = x509.KeyUsage(not is_ca, False, False, False, False, is_ca, False, False, False)
        for critical in (x509.BasicConstraints(is_ca, None), usage):
            builder = builder.add_extension(critical, critical=True)
        key_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        for extension in (
            key_id,
            x509.AuthorityKeyIdentifier.from_issuer_public_key(root.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(root, hashes.SHA384()).public_bytes(_PEM)

    server, sites = new_key(), new_key()
    server_auth = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    client_auth = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
    address = x509.SubjectAlternativeName([_address(host)])
    return Certificates(
        signed("CA", root),
        signed("server", server, server_auth, address) + private_pem(server),
        signed("site", sites, client_auth) + private_pem(sites),
    )


def _address(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
