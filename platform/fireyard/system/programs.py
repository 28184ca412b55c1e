"""Running the host's command-line tools. When a tool fails, the error includes its output."""

import shutil
import subprocess
from pathlib import Path

_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_ERROR_LINES = 40


class HostError(Exception):
    """The host lacks something, or one of its tools failed. The message says what to do."""


def find_program(name: str) -> str | None:
    """Return a program's path, from PATH or the system folders, or None if it is missing."""
    return shutil.which(name) or shutil.which(name, path=_SYSTEM_PATH)


def require_program(name: str | Path) -> str:
    """Return a program's path, or raise `HostError` if the program is not installed."""
    if found := find_program(str(name)):
        return found
    raise HostError(f"{name} is not installed. Run `fireyard doctor` to see how to get it.")


def run(
    program: str | Path, *arguments: str | Path, stdin: bytes = b"", cwd: Path | None = None
) -> bytes:
    """Run a program to completion and return its stdout. Raise `HostError` if it fails."""
    done = subprocess.run(
        [require_program(program), *arguments], input=stdin, capture_output=True, cwd=cwd
    )
    if done.returncode != 0:
        output = last_lines(done.stderr or done.stdout)
        raise HostError(f"{program} failed with exit code {done.returncode}:\n{output}")
    return done.stdout


def last_lines(output: bytes) -> str:
    """Decode the last lines of a program's output, for an error message."""
    return "\n".join(output.decode(errors="replace").strip().splitlines()[-_ERROR_LINES:])


def log_tail(path: Path) -> str:
    """Return the last lines of a log file, or "" if the file is missing."""
    try:
        with path.open("rb") as log:
            log.seek(max(0, path.stat().st_size - 4096))
            return last_lines(log.read())
    except FileNotFoundError:
        return ""
