"""Makes a new container trust the egress CA: `python -m fireyard_agent.containers BUNDLE RUNC...`.

Docker finds `images/data/runc.sh` before the real runc, and that script runs this program. The
program adds the CA to the container's files, as `trust` does for the sandbox, and then runs runc.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import trust


def main(bundle: Path, command: list[str]) -> int:
    """Prepare the container in an OCI bundle, and run the runc command."""
    root = bundle / json.loads((bundle / "config.json").read_bytes())["root"]["path"]
    certificates, undo = trust.read_certificates(), None
    # A container whose /etc cannot be written must still start.
    with _inside(root), suppress(OSError):
        undo = trust.add_to_container(*certificates)
    if undo is None or "run" not in command:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # runc would inherit Python's setting.
        os.execvp(command[0], command)
    # Only BuildKit uses `runc run`. The container's files then become a layer of an image, which
    # may be used elsewhere, and must not trust this platform.
    exit_code = subprocess.call(command, close_fds=False)
    with _inside(root):
        undo()
    return exit_code


@contextmanager
def _inside(root: Path) -> Iterator[None]:
    """Make `root` this process's root, so that a container's links resolve inside the container."""
    outside, directory = os.open("/", os.O_PATH), os.getcwd()
    os.chroot(root)
    try:
        yield
    finally:
        os.fchdir(outside)
        os.chroot(".")
        os.chdir(directory)
        os.close(outside)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
