"""TLS with no authority: each party signs its own certificate, and its peers trust that one."""

import secrets
import ssl
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

# A key is trusted for as long as it is on the roster, whatever the clocks say. The second date is
# RFC 5280's for "no expiry".
_VALIDITY = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
_NOT_AN_AUTHORITY = x509.BasicConstraints(ca=False, path_length=None)


def self_signed(key: ec.EllipticCurvePrivateKey) -> str:
    """In PEM. OpenSSL looks a trusted certificate up by its subject, so each has its own."""
    subject = f"sealfed {secrets.token_hex(16)}"
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)])
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), *_VALIDITY
    ).add_extension(_NOT_AN_AUTHORITY, critical=True)
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()


def checked(pem: str) -> str:
    """Raises ValueError unless this is one self-signed certificate that can vouch for no other."""
    try:
        [certificate] = x509.load_pem_x509_certificates(pem.encode())
        certificate.verify_directly_issued_by(certificate)
        if [extension.value for extension in certificate.extensions] == [_NOT_AN_AUTHORITY]:
            return certificate.public_bytes(serialization.Encoding.PEM).decode()
    except Exception as error:
        raise ValueError("the certificate is damaged") from error
    raise ValueError("the certificate was not made by sealfed")


def pinned(
    trusted: Iterable[str], key_file: Path, password: bytes, *, server: bool
) -> ssl.SSLContext:
    """A context that accepts a peer only if it holds the key of a `trusted` certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_verify_locations(cadata="".join(trusted))
    context.load_cert_chain(key_file, password=password)
    return context
