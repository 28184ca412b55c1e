"""`fireyard backup verify`: compare every file of a backup with its index."""

from datetime import datetime
from pathlib import Path

from fireyard.local.backup.folder import reading
from fireyard.model.fields import Model


class DamagedFile(Model):
    """A file of a backup that is missing, truncated or altered."""

    path: Path
    problem: str


class Verified(Model):
    """The result of `verify`. The backup is intact if `damage` is empty."""

    folder: Path
    created_at: datetime
    fireyard_version: str
    dump: Path
    files: int
    bytes: int
    damage: list[DamagedFile]


def verify_backup(folder: Path) -> Verified:
    """Read the whole backup. Raise HostError if its index is missing or damaged."""
    with reading(folder) as index:
        files = index.list_files()
        return Verified(
            folder=folder,
            created_at=index.created_at,
            fireyard_version=index.fireyard_version,
            dump=folder / index.dump_path,
            files=len(files),
            bytes=index.count_bytes(),
            damage=[
                DamagedFile(path=path, problem=problem)
                for path, content in files.items()
                if (problem := content.find_problem(folder / path))
            ],
        )
