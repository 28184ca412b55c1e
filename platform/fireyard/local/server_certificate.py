"""The certificate of a server's TLS listener: the operator's own, or one from a generated CA."""

import ssl
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from fireyard.local.layout import DataDir
from fireyard.local.public_access import PublicAccess, as_address
from fireyard.local.small_files import read_small_file
from fireyard.serving.certificates import Issuer, PrivateKey, new_private_key, private_key_pem
from fireyard.serving.tls import load_identity
from fireyard.system.files import new_folder, remove_tree, write_atomically
from fireyard.system.programs import HostError

_RENEW_WITHIN = timedelta(days=14)


@dataclass(frozen=True)
class ServerCertificate:
    """A certificate chain, with the server's certificate first, and the server's private key."""

    chain: list[x509.Certificate]
    key: PrivateKey

    @property
    def chain_pem(self) -> str:
        """The chain in PEM."""
        return "".join(c.public_bytes(serialization.Encoding.PEM).decode() for c in self.chain)

    @property
    def expires_at(self) -> datetime:
        """When the server's certificate stops being valid."""
        return self.chain[0].not_valid_after_utc

    @property
    def needs_renewal(self) -> bool:
        """Whether the certificate has expired, or expires soon."""
        return self.expires_at < datetime.now(UTC) + _RENEW_WITHIN

    def find_uncovered(self, hosts: Iterable[str]) -> list[str]:
        """Return the names and addresses for which a client would reject the certificate."""
        names = {
            str(name.value).lower()
            for extension in self.chain[0].extensions
            if isinstance(extension.value, x509.SubjectAlternativeName)
            for name in extension.value
        }

        def spellings(host: str) -> set[str]:
            address = as_address(host)
            return {str(address)} if address else {host, f"*.{host.partition('.')[2]}"}

        return [host for host in hosts if names.isdisjoint(spellings(host))]


def read_certificate(certificate_file: Path, key_file: Path) -> ServerCertificate:
    """Read a chain and its key. Raise HostError if a TLS server could not use the pair."""
    try:
        chain = x509.load_pem_x509_certificates(read_small_file(certificate_file))
    except ValueError:
        raise HostError(f"{certificate_file} holds no certificate in PEM format.") from None
    try:
        key = serialization.load_pem_private_key(read_small_file(key_file), password=None)
    except TypeError:
        raise HostError(
            f"The key in {key_file} has a passphrase. Remove the passphrase with `openssl pkey`."
        ) from None
    except (ValueError, UnsupportedAlgorithm):
        raise HostError(f"{key_file} holds no private key in PEM format.") from None
    if not isinstance(key, PrivateKey):
        raise HostError(f"The key in {key_file} must be an RSA or ECDSA key.")
    if key.public_key() != chain[0].public_key():
        raise HostError(
            f"The key in {key_file} does not match the first certificate in {certificate_file}. "
            "The server's certificate must come before any intermediate certificates."
        )
    certificate = ServerCertificate(chain, key)
    try:
        load_identity(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), key, certificate.chain_pem)
    except ssl.SSLError as error:
        raise HostError(f"OpenSSL rejects {certificate_file}: {error.reason}.") from None
    return certificate


def read_installed_certificate(folder: Path) -> ServerCertificate:
    """Read the certificate in the folder that the control plane is given."""
    return read_certificate(folder / "tls.crt", folder / "tls.key")


def describe_weaknesses(certificate: ServerCertificate, public: PublicAccess) -> list[str]:
    """Return a warning for each problem of a certificate that does not stop the platform."""
    warnings = [
        f"The TLS certificate does not cover {name}, so clients will reject the URLs of "
        "exposed ports. Add that name to the certificate."
        for name in certificate.find_uncovered(public.certificate_names[1:])
    ]
    if certificate.needs_renewal:
        warnings.append(
            f"The TLS certificate is valid only until {certificate.expires_at:%Y-%m-%d %H:%M} UTC. "
            "Renew the certificate, and restart the components."
        )
    return warnings


def install_own_certificate(data: DataDir, certificate: ServerCertificate) -> Path:
    """Copy the operator's certificate to a folder for the control plane, and return the folder.

    With a copy, a control plane that restarts during a renewal never reads half of a new pair.
    """
    folder = data.tls / "own"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _write(folder, certificate.chain_pem, certificate.key)
    return folder


def ensure_generated_certificate(data: DataDir, names: list[str]) -> bool:
    """Generate a CA and a certificate for `names`, unless a good pair exists. Return True if new.

    The CA's private key is discarded, so trusting the CA trusts no other certificate.
    """
    folder = data.generated_ca.parent
    if folder.exists():
        existing = read_installed_certificate(folder)
        if not (existing.find_uncovered(names) or existing.needs_renewal):
            return False
    key, issuer = new_private_key(), Issuer.new_root(f"Fireyard CA {names[0]}", new_private_key())
    first, *others = (as_address(name) or name for name in names)
    remove_tree(folder)
    with new_folder(folder) as partial:
        _write(partial, issuer.certify(first, key.public_key(), other_hosts=others), key)
        (partial / data.generated_ca.name).write_text(issuer.certificate)
    return True


def _write(folder: Path, chain: str, key: PrivateKey) -> None:
    write_atomically(folder / "tls.crt", chain)
    write_atomically(folder / "tls.key", private_key_pem(key))
