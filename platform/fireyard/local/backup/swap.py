"""Replacing the platform in a data folder. The old platform is moved aside, and never deleted.

The folder's entries are moved one by one, because the data folder may be a mount point.
"""

from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path
from tempfile import mkdtemp

from fireyard.local.backup.revocations import REVOCATIONS_FILE
from fireyard.system.mounts import is_mount_point
from fireyard.system.programs import HostError, run

STAGING_FOLDER = "restore.partial"
DATA_DISK = ("volume", "volume.btrfs", "hosts")

_REPLACED_PREFIX = "replaced-"
_DATABASE = "postgres"
_NEVER_MOVED = {"platform.lock", "logs", "run", "lost+found", STAGING_FOLDER, REVOCATIONS_FILE}
_SIGNS_OF_A_PLATFORM = ("platform.lock", "platform.json", "settings.json", "master-key")


def list_replaced(data_dir: Path, kept: Collection[str] = ()) -> list[Path]:
    """Return what a restore would move aside. Raise HostError if the folder is unsuitable."""
    entries = [path for path in _list_movable(data_dir) if path.name not in kept]
    if entries and not any((data_dir / name).exists() for name in _SIGNS_OF_A_PLATFORM):
        raise HostError(
            f"{data_dir} is not empty, and holds no platform. Give an empty folder as --data-dir."
        )
    # An empty disk that was mounted for the workers can serve the restored platform.
    entries = [path for path in entries if path.name != "volume" or any(path.iterdir())]
    if mounted := next(filter(is_mount_point, entries), None):
        raise HostError(
            f"{mounted} is a mount point, so it cannot be moved aside. Run `fireyard down`. "
            "If you mounted it yourself, unmount it, or restore into another folder."
        )
    return entries


def swap(data_dir: Path, replaced: list[Path]) -> Path | None:
    """Move `replaced` to a new folder, which is returned, and move the staged platform in.

    An error undoes the moves. In case of a power cut, the database leaves first and arrives last,
    so that it is never beside the other platform's objects or master key.
    """
    aside = None
    moves = []
    if replaced:
        prefix = f"{_REPLACED_PREFIX}{datetime.now(UTC):%Y%m%dT%H%M%SZ}-"
        aside = Path(mkdtemp(prefix=prefix, dir=data_dir))
        leaving = sorted(replaced, key=lambda path: path.name != _DATABASE)
        moves += [(path, aside / path.name) for path in leaving]
    arriving = sorted(_list_movable(data_dir / STAGING_FOLDER), key=lambda p: p.name == _DATABASE)
    moves += [(path, data_dir / path.name) for path in arriving]
    try:
        for source, destination in moves:
            source.rename(destination)
    except BaseException:
        _undo(moves)
        if aside:
            aside.rmdir()
        raise
    run("sync", data_dir, aside or data_dir)
    return aside


def _undo(moves: list[tuple[Path, Path]]) -> None:
    for source, destination in reversed(moves):
        if not (source.is_symlink() or source.exists()):
            destination.rename(source)


def _list_movable(folder: Path) -> list[Path]:
    entries = sorted(folder.iterdir()) if folder.exists() else []
    return [
        path
        for path in entries
        if path.name not in _NEVER_MOVED and not path.name.startswith(_REPLACED_PREFIX)
    ]
