"""Keys and X.509 certificates for the platform's private CAs."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address, IPv6Address
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

PrivateKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey
PublicKey = ec.EllipticCurvePublicKey | rsa.RSAPublicKey
Host = str | IPv4Address | IPv6Address

FOR_SERVER = ExtendedKeyUsageOID.SERVER_AUTH
FOR_CLIENT = ExtendedKeyUsageOID.CLIENT_AUTH

_TEN_YEARS = timedelta(days=3650)
_CLOCK_SKEW = timedelta(days=1)
_COMMON_NAME_CHARACTERS = 64
_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)


def new_private_key() -> ec.EllipticCurvePrivateKey:
    """Generate a P-256 key."""
    return ec.generate_private_key(ec.SECP256R1())


def private_key_pem(key: PrivateKey) -> str:
    """Return the key as unencrypted PKCS #8 in PEM."""
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()


def certificate_request(key: PrivateKey) -> str:
    """Return a certificate signing request in PEM. It has no subject: the CA chooses the name."""
    request = x509.CertificateSigningRequestBuilder(x509.Name([])).sign(key, hashes.SHA256())
    return request.public_bytes(serialization.Encoding.PEM).decode()


def requested_key(request: str) -> PublicKey:
    """Return the public key of a certificate signing request, or raise `ValueError`."""
    key = x509.load_pem_x509_csr(request.encode()).public_key()
    if not isinstance(key, PublicKey):
        raise ValueError("the key is neither elliptic-curve nor RSA")
    return key


def fingerprint(certificate: str) -> str:
    """Return the SHA-256 of a PEM certificate, in hexadecimal."""
    return x509.load_pem_x509_certificate(certificate.encode()).fingerprint(hashes.SHA256()).hex()


@dataclass(frozen=True)
class Issuer:
    """A CA: its name, its private key, and its certificate in PEM."""

    name: x509.Name
    key: PrivateKey
    certificate: str = ""

    @classmethod
    def new_root(cls, name: str, key: PrivateKey, path_length: int = 0) -> Self:
        """Make a self-signed CA that allows `path_length` levels of intermediate CAs."""
        unsigned = cls(_name(name), key)
        return cls(unsigned.name, key, unsigned.delegate(name, key.public_key(), path_length))

    @classmethod
    def load(cls, certificate: str, private_key: str) -> Self:
        """Load a CA from its certificate and private key, both in PEM."""
        key = serialization.load_pem_private_key(private_key.encode(), password=None)
        assert isinstance(key, PrivateKey)
        return cls(x509.load_pem_x509_certificate(certificate.encode()).subject, key, certificate)

    def delegate(self, name: str, key: PublicKey, path_length: int = 0) -> str:
        """Sign an intermediate CA's certificate, and return the certificate in PEM."""
        extensions = [x509.BasicConstraints(True, path_length), _SIGNS_CERTIFICATES]
        return self._sign(name, key, extensions, _TEN_YEARS)

    def certify(
        self,
        host: Host,
        key: PublicKey,
        purpose: x509.ObjectIdentifier = FOR_SERVER,
        lifetime: timedelta = _TEN_YEARS,
        other_hosts: Sequence[Host] = (),
    ) -> str:
        """Sign a server's or a client's certificate for the hosts, and return it in PEM."""
        names = [
            x509.DNSName(name) if isinstance(name, str) else x509.IPAddress(name)
            for name in (host, *other_hosts)
        ]
        extensions = [
            x509.BasicConstraints(False, None),
            x509.ExtendedKeyUsage([purpose]),
            x509.SubjectAlternativeName(names),
        ]
        return self._sign(str(host), key, extensions, lifetime)

    def _sign(
        self,
        subject: str,
        key: PublicKey,
        extensions: Sequence[x509.ExtensionType],
        lifetime: timedelta,
    ) -> str:
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=self.name,
            subject_name=_name(subject),
            public_key=key,
            serial_number=x509.random_serial_number(),
            not_valid_before=now - _CLOCK_SKEW,
            not_valid_after=now + lifetime,
        )
        # Strict verifiers, such as Python's from 3.13, demand both identifiers.
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()),
            *extensions,
        ):
            is_critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, is_critical)
        signed = builder.sign(self.key, hashes.SHA256())
        return signed.public_bytes(serialization.Encoding.PEM).decode()


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text[:_COMMON_NAME_CHARACTERS])])
