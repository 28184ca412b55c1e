"""The mount table of this process."""

import os
import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Mount:
    """One line of /proc/self/mounts."""

    path: Path
    filesystem: str
    options: frozenset[str]


def mounts() -> list[Mount]:
    """List the mounts, oldest first."""
    found = []
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, escaped, filesystem, options, *_ = line.split(b" ")
        path = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), escaped)
        found.append(
            Mount(
                Path(os.fsdecode(path)),
                filesystem.decode(),
                frozenset(os.fsdecode(options).split(",")),
            )
        )
    return found


def mount_holding(path: Path) -> Mount:
    """Return the mount that contains `path`."""
    path = path.resolve()
    # Of two mounts at one place, the later hides the earlier.
    holding = [mount for mount in reversed(mounts()) if path.is_relative_to(mount.path)]
    return max(holding, key=lambda mount: len(mount.path.parts))


def is_mount_point(path: Path) -> bool:
    """Return whether something is mounted at `path`.

    Unlike `os.path.ismount`, this also detects a bind mount from the same filesystem.
    """
    return mount_holding(path).path == path.resolve()
