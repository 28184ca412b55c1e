"""The Firecracker versions on this host. A snapshot loads only in the version that made it."""

import os
import shutil
from pathlib import Path

from fireyard.system.files import is_partial, new_folder
from fireyard.system.programs import HostError, run

_PROGRAMS = ("firecracker", "jailer")


def install_versions(programs: Path, kept: Path) -> dict[str, Path]:
    """Copy each Firecracker version into `kept`, and return every version's folder.

    The current version, in `programs`, comes first. The others are those in `programs/earlier`, and
    all that were copied into `kept` before.
    """
    offered = [programs, *sorted(programs.glob("earlier/*"))]
    versions = [_version_in(folder) for folder in offered]
    for version, folder in zip(versions, offered, strict=True):
        if not (kept / version).exists():
            with new_folder(kept / version) as partial:
                for name in _PROGRAMS:
                    shutil.copy(folder / name, partial)
    earlier = {folder.name: folder for folder in kept.iterdir() if not is_partial(folder)}
    return {versions[0]: programs} | {v: f for v, f in earlier.items() if v != versions[0]}


def _version_in(folder: Path) -> str:
    found = []
    for program in (folder / name for name in _PROGRAMS):
        if not os.access(program, os.X_OK):
            raise HostError(f"{program} is missing, or is not executable.")
        found.append(run(program, "--version").decode().split()[1])
    if found[0] != found[1]:
        raise HostError(
            f"{folder} has Firecracker {found[0]} but jailer {found[1]}. Use one release."
        )
    return found[0]
