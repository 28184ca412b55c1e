"""TLS contexts whose keys exist only in memory."""

import os
import ssl

from fireyard.serving.certificates import PrivateKey, private_key_pem


def load_identity(context: ssl.SSLContext, key: PrivateKey, certificates: str) -> None:
    """Give a TLS context its private key and certificate chain."""
    # OpenSSL needs a path. This file is in memory, so that the key never reaches a disk.
    with open(os.memfd_create("identity"), "w") as identity:
        identity.write(certificates + private_key_pem(key))
        identity.flush()
        context.load_cert_chain(f"/proc/self/fd/{identity.fileno()}")


def configure_mutual_tls(
    context: ssl.SSLContext, key: PrivateKey, certificate: str, authority: str
) -> None:
    """Configure either end of the link between the control plane and a worker.

    `authority` is the worker CA's certificate, which must have signed the peer's certificate.
    """
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=authority)
    load_identity(context, key, certificate)
