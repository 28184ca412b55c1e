"""A build hook that adds the console's npm dependencies to the package. It needs no Node."""

import base64
import hashlib
import io
import json
import os
import shutil
import tarfile
import urllib.request
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_VENDOR = "platform/fireyard/control/http/console/static/vendor"
_SERVED_SUFFIXES = (".mjs", ".css")
_DOWNLOAD_SECONDS = 120


class AddNpmPackages(BuildHookInterface):  # type: ignore[type-arg]  # Varies by version.
    """Unpacks each of package.json's `dependencies`, at the version in package-lock.json."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Download the packages that are missing or outdated."""
        locked = json.loads(Path(self.root, "package-lock.json").read_text())["packages"]
        for name in locked[""]["dependencies"]:
            pin, folder = locked[f"node_modules/{name}"], Path(self.root, _VENDOR, Path(name).name)
            stamp = folder / "integrity.txt"
            if not (stamp.exists() and stamp.read_text() == pin["integrity"]):
                _unpack(_download(name, pin["version"], pin["integrity"]), folder)
                stamp.write_text(pin["integrity"])


def _download(name: str, version: str, integrity: str) -> bytes:
    registry = os.environ.get("NPM_CONFIG_REGISTRY", "https://registry.npmjs.org").rstrip("/")
    url = f"{registry}/{name}/-/{Path(name).name}-{version}.tgz"
    try:
        with urllib.request.urlopen(url, timeout=_DOWNLOAD_SECONDS) as response:
            archive: bytes = response.read()
    except OSError as error:
        advice = "To use a mirror, set NPM_CONFIG_REGISTRY."
        raise SystemExit(f"Cannot download {url}: {error}. {advice}") from error
    if f"sha512-{base64.b64encode(hashlib.sha512(archive).digest()).decode()}" != integrity:
        raise SystemExit(f"{url} does not have the hash that is in package-lock.json.")
    return archive


def _unpack(archive: bytes, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        for member in files:
            name = Path(member.name).name
            is_wanted = name == "LICENSE" or name.endswith(_SERVED_SUFFIXES)
            if is_wanted and (content := files.extractfile(member)):
                (folder / name).write_bytes(content.read())
