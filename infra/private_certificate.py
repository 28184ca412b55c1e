"""Certificates for names that no public CA signs: control's Service, and a load balancer's own."""

from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric import rsa

from fireyard.serving.certificates import Issuer, private_key_pem


@dataclass(frozen=True)
class PrivateCertificate:
    """A server certificate, its private key and its CA's certificate, all in PEM."""

    ca_certificate: str
    certificate: str
    private_key: str


def issue_private_certificate(dns_name: str, ca_name: str) -> PrivateCertificate:
    """Issue a certificate from a new CA. The CA's key is discarded, so it can sign no other."""
    ca_key, key = (rsa.generate_private_key(65537, 2048) for _ in range(2))
    issuer = Issuer.new_root(ca_name, ca_key)
    certificate = issuer.certify(dns_name, key.public_key())
    return PrivateCertificate(issuer.certificate, certificate, private_key_pem(key))
