"""Built folders, named by a hash of their inputs and shared by every platform on the machine."""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from fireyard.system.files import locked, new_folder

Progress = Callable[[str], AbstractContextManager[object]]


def default_cache_dir() -> Path:
    """Return FIREYARD_CACHE_DIR, or /var/cache/fireyard if that is not set."""
    return Path(os.environ.get("FIREYARD_CACHE_DIR") or "/var/cache/fireyard")


@dataclass(frozen=True)
class BuildCache:
    """A folder of build results. `progress` wraps each build, and gets its description."""

    root: Path
    progress: Progress = nullcontext

    def get(
        self, name: str, inputs: Iterable[Path | str], doing: str, build: Callable[[Path], None]
    ) -> Path:
        """Return the folder for these inputs, calling `build` to fill it if there is none."""
        digest = hashlib.sha256()
        for source in inputs:
            content = source.read_bytes() if isinstance(source, Path) else source.encode()
            digest.update(hashlib.sha256(content).digest())
        folder = self.root / f"{name}-{digest.hexdigest()[:16]}"
        if not folder.exists():
            self.root.mkdir(parents=True, exist_ok=True)
            with self.progress(doing), locked(self.root / f"{name}.lock"):
                if not folder.exists():
                    with new_folder(folder) as partial:
                        build(partial)
        return folder
