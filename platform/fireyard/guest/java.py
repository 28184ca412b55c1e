"""A trust store for Java, which ignores the system's bundle."""

import binascii
import hashlib
import struct
from pathlib import Path

TRUST_STORE = Path("/etc/ssl/certs/fireyard.jks")
OPTIONS_VARIABLE = "JAVA_TOOL_OPTIONS"
OPTIONS = f"-Djavax.net.ssl.trustStore={TRUST_STORE}"

_MAGIC, _VERSION, _TRUSTED_CERTIFICATE = 0xFEEDFEED, 2, 2
# The format's integrity check starts from the customary password and from a fixed phrase.
_CHECK_PREFIX = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"


def trust_store_of(certificates: list[bytes]) -> bytes:
    """Return PEM certificates as a JKS file, which every version of Java reads."""
    parts = [struct.pack(">III", _MAGIC, _VERSION, len(certificates))]
    for number, pem in enumerate(certificates):
        alias, der = b"%d" % number, binascii.a2b_base64(pem.split(b"-----")[2])
        layout = f">IH{len(alias)}sQH5sI"
        parts += [
            struct.pack(layout, _TRUSTED_CERTIFICATE, len(alias), alias, 0, 5, b"X.509", len(der)),
            der,
        ]
    content = b"".join(parts)
    return content + hashlib.sha1(_CHECK_PREFIX + content).digest()


def keeping_trust(environment: dict[str, str]) -> dict[str, str]:
    """Put the trust store back in options that an image or a user has set. Later options win."""
    if OPTIONS in (options := environment[OPTIONS_VARIABLE]) or not options:
        return environment
    return environment | {OPTIONS_VARIABLE: f"{OPTIONS} {options}"}
