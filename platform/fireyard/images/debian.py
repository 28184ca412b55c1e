"""Building Debian root filesystems without mounting anything on the host."""

import os
from pathlib import Path

from fireyard.images.pins import pins
from fireyard.system.programs import HostError, run

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


def bootstrap(root: Path, variant: str, packages: list[str], *options: str) -> None:
    """Install the pinned Debian suite and `packages` into `root`, with mmdebstrap."""
    mirrors = os.environ.get("FIREYARD_DEBIAN_MIRROR", "").splitlines()
    # In a mount namespace of its own, an interrupted build leaves no /proc or /dev mounted.
    # Inside a container's build nothing may be mounted, and mmdebstrap does without.
    program, *prefix = ["unshare", "--mount", "mmdebstrap"] if _may_mount() else ["mmdebstrap"]
    run(
        program,
        *prefix,
        "--mode=root",
        "--architectures=amd64",
        f"--keyring={KEYRING}",
        f"--variant={variant}",
        f"--include={','.join(packages)}",
        '--aptopt=Acquire::Retries "3"',
        # A dated snapshot of the archive has indexes that are past their date.
        *(['--aptopt=Acquire::Check-Valid-Until "false"'] if mirrors else []),
        *options,
        pins().debian.suite,
        root,
        *mirrors,
    )


def _may_mount() -> bool:
    try:
        run("unshare", "--mount", "true")
    except HostError:
        return False
    return True
