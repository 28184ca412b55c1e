"""A certificate for a stack with no domain, from an authority that can never sign another."""

from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric import rsa

from fireyard.serving.certificates import Issuer, private_key_pem


@dataclass(frozen=True)
class PrivateCertificate:
    authority: str
    certificate: str
    private_key: str


def issue(dns_name: str, authority_name: str) -> PrivateCertificate:
    """The authority's key is dropped on return."""
    signer, key = (rsa.generate_private_key(65537, 2048) for _ in range(2))
    issuer = Issuer.new_root(authority_name, signer)
    certificate = issuer.certify(dns_name, key.public_key())
    return PrivateCertificate(issuer.certificate, certificate, private_key_pem(key))
