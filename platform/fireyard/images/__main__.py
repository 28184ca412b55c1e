"""`python -m fireyard.images FOLDER` builds FOLDER/bundle and FOLDER/base, for a container."""

import sys
import tempfile
from pathlib import Path

from fireyard.images.bundle import guest_bundle
from fireyard.images.cache import BuildCache
from fireyard.images.template import base_template


def main(destination: str) -> None:
    """Build the guest bundle and the `base` template into `destination`, with no shared cache."""
    folder = Path(destination)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        Path(scratch).chmod(0o755)  # apt downloads as a user of its own.
        cache = BuildCache(Path(scratch))
        guest_bundle(cache).rename(folder / "bundle")
        base_template(cache).disk.parent.rename(folder / "base")


if __name__ == "__main__":
    main(sys.argv[1])
