"""Writing and loading a dump of the database, with PostgreSQL's own programs."""

import os
import subprocess
from pathlib import Path
from urllib.parse import unquote, urlsplit

from fireyard.system.programs import HostError, last_lines, run

_INSTALLATIONS = Path("/usr/lib/postgresql")


def write_dump(url: str, snapshot: str, server_version: int, path: Path) -> int:
    """Dump an exported snapshot of the database. Return the version of pg_dump that was used."""
    version, program = _find_program("pg_dump", server_version)
    _run_client(program, url, "--format=custom", f"--snapshot={snapshot}", f"--file={path}")
    run("sync", path, path.parent)
    return version


def load_dump(url: str, dump_version: int, path: Path) -> None:
    """Load a dump into an empty database, in one transaction."""
    _, program = _find_program("pg_restore", dump_version)
    _run_client(program, url, "--single-transaction", "--no-owner", "--no-privileges", str(path))


def split_password(url: str) -> tuple[str, str | None]:
    """Return a database's URL without its password, and the password."""
    parts = urlsplit(url)
    login, _, address = parts.netloc.rpartition("@")
    user, _, password = login.partition(":")
    options = []
    for option in filter(None, parts.query.split("&")):
        if option.startswith("password="):
            password = option.removeprefix("password=")
        else:
            options.append(option)
    query = f"?{'&'.join(options)}" if options else ""
    at = "@" if user else ""
    return f"{parts.scheme}://{user}{at}{address}{parts.path}{query}", unquote(password) or None


def _find_program(name: str, least_version: int) -> tuple[int, Path]:
    """Return the oldest version that is new enough, because more machines can load its dumps."""
    found = [(int(path.parts[-3]), path) for path in _INSTALLATIONS.glob(f"[0-9][0-9]/bin/{name}")]
    if usable := [(version, path) for version, path in found if version >= least_version]:
        return min(usable)
    raise HostError(
        f"{name} {least_version} or later is not installed. "
        f"Run `apt-get install postgresql-client-{least_version}`."
    )


def _run_client(program: Path, url: str, *arguments: str) -> None:
    # Every user of the machine can read a command line.
    url, password = split_password(url)
    done = subprocess.run(
        [program, "--no-password", f"--dbname={url}", *arguments],
        env=os.environ | ({"PGPASSWORD": password} if password else {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if done.returncode != 0:
        raise HostError(f"{program.name} failed:\n{last_lines(done.stderr)}")
