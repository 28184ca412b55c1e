"""Downloading Firecracker's official release. The pinned hash is checked before unpacking."""

import hashlib
import io
import tarfile
from functools import partial
from pathlib import Path

import httpx

from fireyard.images.cache import BuildCache
from fireyard.images.pins import DownloadPin
from fireyard.system.programs import HostError

_PROGRAMS = ("firecracker", "jailer")
_DOWNLOAD_SECONDS = 60


def firecracker_release(cache: BuildCache, pin: DownloadPin) -> Path:
    """Return the folder with `firecracker` and `jailer`, downloading them if needed."""
    doing = f"Downloading Firecracker {pin.version}"
    return cache.get("firecracker", [pin.sha256], doing, partial(_download, pin))


def _download(pin: DownloadPin, folder: Path) -> None:
    try:
        response = httpx.get(pin.url, follow_redirects=True, timeout=_DOWNLOAD_SECONDS)
        response.raise_for_status()
    except httpx.HTTPError as error:
        raise HostError(
            f"Cannot download {pin.url}: {error}\nPut `firecracker` and `jailer` in a folder, "
            "and name it in FIREYARD_FIRECRACKER_DIR."
        ) from error
    if (found := hashlib.sha256(response.content).hexdigest()) != pin.sha256:
        raise HostError(f"{pin.url} has SHA-256 {found}, but {pin.sha256} is pinned.")
    with tarfile.open(fileobj=io.BytesIO(response.content)) as archive:
        for program in _PROGRAMS:
            name = f"release-{pin.version}-x86_64/{program}-{pin.version}-x86_64"
            member = archive.extractfile(name) if name in archive.getnames() else None
            if member is None:
                raise HostError(f"{pin.url} does not contain {name}.")
            (folder / program).write_bytes(member.read())
            (folder / program).chmod(0o755)
