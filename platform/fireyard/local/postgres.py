"""A local platform's own PostgreSQL. It has no TCP port, and only root can reach its socket."""

import shutil
import signal
from pathlib import Path

from fireyard.local.layout import DataDir
from fireyard.local.service import Service
from fireyard.system.files import remove_tree
from fireyard.system.mounts import is_mount_point
from fireyard.system.programs import HostError, require_program, run

_ACCOUNT = "postgres"
_INSTALLATIONS = Path("/usr/lib/postgresql")


def installed_versions() -> list[int]:
    """Return the major versions of PostgreSQL on this machine, oldest first."""
    return sorted(int(path.parts[-3]) for path in _INSTALLATIONS.glob("[0-9][0-9]/bin/postgres"))


class Postgres:
    """The PostgreSQL server whose files are in a data folder."""

    def __init__(self, data: DataDir) -> None:
        self._data = data
        self._files = data.root / "postgres"
        # PostgreSQL will not run as root, and the data folder may be somewhere that only root can
        # enter, or too deep for a socket. So PostgreSQL uses its folder through a bind mount.
        self._bind_mount = Path("/run") / data.name
        self.url = f"postgresql://{_ACCOUNT}@/postgres?host={self._bind_mount}"

    def exists(self) -> bool:
        """Return whether the data folder holds a database."""
        return (self._files / "data").exists()

    def prepare(self) -> None:
        """Mount the server's folder, remove stale locks, and create the database if needed."""
        self._files.mkdir(mode=0o700, exist_ok=True)
        shutil.chown(self._files, _ACCOUNT, _ACCOUNT)
        self._bind_mount.mkdir(exist_ok=True)
        if not is_mount_point(self._bind_mount):
            run("mount", "--bind", self._files, self._bind_mount)
        if not self.stoppable().is_running():
            # After a crash PostgreSQL would honour these locks if their process id had been reused.
            for lock in ("data/postmaster.pid", ".s.PGSQL.5432.lock"):
                (self._files / lock).unlink(missing_ok=True)
        if not self.exists():
            remove_tree(self._files / "new")
            options = ("--auth=trust", "--encoding=UTF8", "--locale=C", "--no-instructions")
            program, *arguments = self._as_postgres("initdb")
            run(program, *arguments, *options, self._bind_mount / "new", cwd=Path("/"))
            (self._files / "new").rename(self._files / "data")

    def service(self) -> Service:
        """Return the service that runs the server. Call `prepare` before starting it."""
        options = ["-D", str(self._bind_mount / "data"), "-k", str(self._bind_mount), "-h", ""]
        return Service(self._data, "postgres", [*self._as_postgres("postgres"), *options])

    def stoppable(self) -> Service:
        """Return a service that can only be stopped, even if PostgreSQL was uninstalled."""
        return Service(self._data, "postgres", stop_signal=signal.SIGINT)

    def release(self) -> None:
        """Remove the bind mount. The server must already be stopped."""
        if is_mount_point(self._bind_mount):
            run("umount", self._bind_mount)
        if self._bind_mount.exists():
            self._bind_mount.rmdir()

    def _as_postgres(self, program: str) -> list[str]:
        version_file = self._files / "data/PG_VERSION"
        version = (
            int(version_file.read_text()) if version_file.exists() else installed_versions()[-1]
        )
        if version not in installed_versions():
            raise HostError(
                f"{self._files} needs PostgreSQL {version}. "
                f"Run `apt-get install postgresql-{version}`."
            )
        identity = [f"--reuid={_ACCOUNT}", f"--regid={_ACCOUNT}", "--init-groups", "--reset-env"]
        return [require_program("setpriv"), *identity, f"{_INSTALLATIONS}/{version}/bin/{program}"]
