"""Making an image use the gateway: as its resolver, and as an authority that it trusts."""

import json
import os
from pathlib import Path

_BUNDLE = Path("/etc/ssl/certs/ca-certificates.crt")
_OTHER_BUNDLES = (Path("/etc/ssl/cert.pem"), Path("/etc/pki/tls/certs/ca-bundle.crt"))
# A distribution rebuilds its bundle from these whenever its certificates are updated.
_AUTHORITY = Path("/usr/local/share/ca-certificates/fireyard.crt")
_RED_HAT_ANCHORS = Path("/etc/pki/ca-trust/source/anchors")
# Chromium reads none of them.
_CHROMIUM_SETTINGS = (Path("/etc/chromium"), Path("/etc/opt/chrome"))

# For the programs that bring a bundle of their own.
TRUST_ENVIRONMENT = {
    "SSL_CERT_FILE": str(_BUNDLE),
    "REQUESTS_CA_BUNDLE": str(_BUNDLE),
    "CURL_CA_BUNDLE": str(_BUNDLE),
    "AWS_CA_BUNDLE": str(_BUNDLE),
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(_BUNDLE),
    "NODE_EXTRA_CA_CERTS": str(_AUTHORITY),
    "DENO_CERT": str(_AUTHORITY),
}


def use_gateway(*, resolver: str, authority: str) -> None:
    _replace(Path("/etc/resolv.conf"), f"nameserver {resolver}\noptions edns0\n")
    _replace(_AUTHORITY, authority)
    if _RED_HAT_ANCHORS.is_dir():
        _replace(_RED_HAT_ANCHORS / _AUTHORITY.name, authority)
    if not _BUNDLE.exists():
        existing = next(filter(Path.exists, _OTHER_BUNDLES), None)
        _replace(_BUNDLE, existing.read_text(errors="ignore") if existing else "")
    for bundle in filter(Path.exists, (_BUNDLE, *_OTHER_BUNDLES)):
        if authority.encode() not in bundle.read_bytes():
            with bundle.open("a") as file:
                file.write(f"\n{authority}")
    for folder in filter(Path.is_dir, _CHROMIUM_SETTINGS):
        encoded = "".join(line for line in authority.splitlines() if not line.startswith("-"))
        policy = json.dumps({"CACertificates": [encoded]})
        _replace(folder / "policies/managed/fireyard.json", policy)
    if os.path.isdir("/etc/sudoers.d"):
        kept = f'Defaults env_keep += "{" ".join(TRUST_ENVIRONMENT)}"\n'
        _replace(Path("/etc/sudoers.d/fireyard"), kept, mode=0o440)


def _replace(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # In an image it may be a link to nowhere.
    path.write_text(text)
    path.chmod(mode)
