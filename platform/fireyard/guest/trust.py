"""Making an image resolve names through the gateway, and trust the egress CA."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from . import java

_BUNDLE = Path("/etc/ssl/certs/ca-certificates.crt")
_OTHER_BUNDLES = (Path("/etc/ssl/cert.pem"), Path("/etc/pki/tls/certs/ca-bundle.crt"))
# A distribution rebuilds its bundle from these whenever its certificates are updated.
_EGRESS_CA = Path("/usr/local/share/ca-certificates/fireyard.crt")
_PUBLIC_ROOTS = Path("/.fireyard/public-roots.crt")
_RED_HAT_ANCHORS = Path("/etc/pki/ca-trust/source/anchors")
# Chromium ignores the system's bundles.
_CHROMIUM_SETTINGS = (Path("/etc/chromium"), Path("/etc/opt/chrome"))
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----\n[^-]+-----END CERTIFICATE-----\n")

# For the programs that bring a bundle of their own.
TRUST_ENVIRONMENT = {
    "SSL_CERT_FILE": str(_BUNDLE),
    "REQUESTS_CA_BUNDLE": str(_BUNDLE),
    "CURL_CA_BUNDLE": str(_BUNDLE),
    "AWS_CA_BUNDLE": str(_BUNDLE),
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(_BUNDLE),
    "NODE_EXTRA_CA_CERTS": str(_EGRESS_CA),
    "DENO_CERT": str(_EGRESS_CA),
    java.OPTIONS_VARIABLE: java.OPTIONS,
}


def use_gateway(*, resolver: str, authority: str, is_renewal: bool = False) -> None:
    """Install the resolver and the egress CA certificates in `authority`.

    A renewal replaces only the certificates, and keeps any other change that the sandbox's owner
    has made.
    """
    earlier = _EGRESS_CA.read_bytes() if _EGRESS_CA.exists() else b""
    if not (is_renewal and earlier == authority.encode()):
        _ensure_bundle(_PUBLIC_ROOTS.read_bytes)
        _trust(_CERTIFICATE.findall(authority.encode()), instead_of=_CERTIFICATE.findall(earlier))
    if is_renewal:
        return
    _replace(Path("/etc/resolv.conf"), f"nameserver {resolver}\noptions edns0\n".encode())
    if os.path.isdir("/etc/sudoers.d"):
        kept = f'Defaults env_keep += "{" ".join(TRUST_ENVIRONMENT)}"\n'
        _replace(Path("/etc/sudoers.d/fireyard"), kept.encode(), mode=0o440)


def read_certificates() -> tuple[bytes, bytes]:
    """Return the egress CA certificates, and the public roots for an image that has none."""
    return _EGRESS_CA.read_bytes(), _PUBLIC_ROOTS.read_bytes()


def add_to_container(authority: bytes, public_roots: bytes) -> Callable[[], None]:
    """Trust `authority` in the current root, and return a function that removes the trust."""
    written = [_BUNDLE, _EGRESS_CA, java.TRUST_STORE, _RED_HAT_ANCHORS / _EGRESS_CA.name]
    written += _chromium_policies()
    new = {path for file in written for path in (file, *file.parents) if not path.exists()}
    certificates = _CERTIFICATE.findall(authority)
    _ensure_bundle(lambda: public_roots)
    _trust(certificates, instead_of=[])
    installed = _BUNDLE.read_bytes()

    def remove() -> None:
        if _BUNDLE.exists() and _BUNDLE.read_bytes() != installed:
            new.discard(_BUNDLE)  # The container has installed a bundle of its own.
        _trust([], instead_of=certificates)
        for path in sorted(new, reverse=True):
            with suppress(OSError):  # The container has put other files in a new folder.
                (path.rmdir if path.is_dir() else path.unlink)()
        # `update-ca-certificates` links to the file, and a broken link would fail its next run.
        for link in [path for path in _BUNDLE.parent.glob("*") if path.resolve() == _EGRESS_CA]:
            link.unlink()

    return remove


def _ensure_bundle(public_roots: Callable[[], bytes]) -> None:
    if not _BUNDLE.exists():
        existing = next(filter(Path.exists, _OTHER_BUNDLES), None)
        _replace(_BUNDLE, existing.read_bytes() if existing else public_roots())


def _chromium_policies() -> list[Path]:
    folders = filter(Path.is_dir, _CHROMIUM_SETTINGS)
    return [folder / "policies/managed/fireyard.json" for folder in folders]


def _trust(certificates: list[bytes], instead_of: list[bytes]) -> None:
    for bundle in {path.resolve() for path in (_BUNDLE, *_OTHER_BUNDLES) if path.exists()}:
        content = others = bundle.read_bytes()
        for certificate in (*instead_of, *certificates):
            others = others.replace(certificate, b"")
        if (renewed := b"".join([others.rstrip(), b"\n", *certificates])) != content:
            _replace(bundle, renewed)
    if _BUNDLE.exists():
        _replace(java.TRUST_STORE, java.trust_store_of(_CERTIFICATE.findall(_BUNDLE.read_bytes())))
    if _RED_HAT_ANCHORS.is_dir():
        _replace(_RED_HAT_ANCHORS / _EGRESS_CA.name, b"".join(certificates))
    for path in _chromium_policies():
        encoded = ["".join(pem.decode().splitlines()[1:-1]) for pem in certificates]
        _replace(path, json.dumps({"CACertificates": encoded}).encode())
    # Last, because this file records which certificates the next renewal must remove.
    _replace(_EGRESS_CA, b"".join(certificates))


def _replace(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Replace a file atomically: it may be in use or a broken link, and the disk may be full."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        partial.chmod(mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
