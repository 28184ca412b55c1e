"""A build's ADD from a URL: `python -m fireyard_agent.downloading JSON`.

The download runs in the build's sandbox, so the build's network policy and credentials apply.
"""

import hashlib
import http.client
import json
import os
import posixpath
import sys
import tempfile
import time
from email.utils import parsedate_to_datetime
from typing import IO
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit
from urllib.request import urlopen

from . import copying
from .errors import CallError

_SILENCE_SECONDS = 120
_CHUNK_BYTES = 256 * 1024


def download(
    url: str, sha256: str | None, destination: str, owner: str | None, mode: str | None
) -> None:
    """Save the URL's content with Docker's rules: mode 600, the server's time, never unpacked."""
    if copying.is_for_a_folder(destination):
        name = posixpath.basename(unquote(urlsplit(url).path))
        destination = os.path.join(destination, "__unnamed__" if name in ("", ".", "..") else name)
    ids = copying.ids_of(owner) if owner else None
    copying.make_folders(folder := os.path.dirname(destination), ids)
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        actual, modified = _fetch(url, file)
    if sha256 not in (None, actual):
        raise SystemExit(f"The download has the checksum sha256:{actual}, not sha256:{sha256}.")
    os.chown(file.name, *(ids or (0, 0)))
    os.utime(file.name, (modified, modified))
    os.replace(file.name, destination)
    if mode:
        copying.change_modes(mode, [destination])


def _fetch(url: str, file: IO[bytes]) -> tuple[str, float]:
    """Write the URL's content to `file`, and return its SHA-256 and its modification time."""
    digest = hashlib.sha256()
    with urlopen(url, timeout=_SILENCE_SECONDS) as response:
        while part := response.read(_CHUNK_BYTES):
            digest.update(part)
            file.write(part)
        if response.length:
            raise SystemExit(f"The download ended {response.length} bytes early.")
        stated = response.headers["Last-Modified"]
    try:
        return digest.hexdigest(), parsedate_to_datetime(stated).timestamp()
    except ValueError:
        return digest.hexdigest(), time.time()


if __name__ == "__main__":
    os.environ["SSL_CERT_FILE"] = "/etc/ssl/certs/ca-certificates.crt"
    try:
        download(**json.loads(sys.argv[1]))
    except HTTPError as error:
        raise SystemExit(f"The server answered {error.code} {error.reason}.") from None
    except (OSError, ValueError, CallError, http.client.HTTPException) as error:
        raise SystemExit(f"The download failed: {error}") from None
