"""The platform's own PostgreSQL. It has no TCP port: only root can reach its socket."""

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
    return sorted(int(path.parts[-3]) for path in _INSTALLATIONS.glob("[0-9][0-9]/bin/postgres"))


class Postgres:
    def __init__(self, data: DataDir) -> None:
        self._data = data
        self._files = data.root / "postgres"
        # PostgreSQL will not run as root, and the data folder may be somewhere that only root can
        # enter, or too deep for a socket. So it sees its folder through a bind mount.
        self._view = Path("/run") / data.name
        self.url = f"postgresql://{_ACCOUNT}@/postgres?host={self._view}"

    def exists(self) -> bool:
        """Return whether the data folder holds a database."""
        return (self._files / "data").exists()

    def prepare(self) -> None:
        self._files.mkdir(mode=0o700, exist_ok=True)
        shutil.chown(self._files, _ACCOUNT, _ACCOUNT)
        self._view.mkdir(exist_ok=True)
        if not is_mount_point(self._view):
            run("mount", "--bind", self._files, self._view)
        if not self.stoppable().is_running():
            # After a crash PostgreSQL would trust these, if their process id were in use again.
            for lock in ("data/postmaster.pid", ".s.PGSQL.5432.lock"):
                (self._files / lock).unlink(missing_ok=True)
        if not self.exists():
            remove_tree(self._files / "new")
            options = ("--auth=trust", "--encoding=UTF8", "--locale=C", "--no-instructions")
            program, *arguments = self._as_postgres("initdb")
            run(program, *arguments, *options, self._view / "new", cwd=Path("/"))
            (self._files / "new").rename(self._files / "data")

    def service(self) -> Service:
        options = ["-D", str(self._view / "data"), "-k", str(self._view), "-h", ""]
        return Service(self._data, "postgres", [*self._as_postgres("postgres"), *options])

    def stoppable(self) -> Service:
        """Enough to stop it, even if its programs have since been uninstalled."""
        return Service(self._data, "postgres", stop_signal=signal.SIGINT)

    def release(self) -> None:
        if is_mount_point(self._view):
            run("umount", self._view)
        if self._view.exists():
            self._view.rmdir()

    def _as_postgres(self, program: str) -> list[str]:
        made_by = self._files / "data/PG_VERSION"
        version = int(made_by.read_text()) if made_by.exists() else installed_versions()[-1]
        if version not in installed_versions():
            raise HostError(
                f"{self._files} needs PostgreSQL {version}: install postgresql-{version}."
            )
        identity = [f"--reuid={_ACCOUNT}", f"--regid={_ACCOUNT}", "--init-groups", "--reset-env"]
        return [require_program("setpriv"), *identity, f"{_INSTALLATIONS}/{version}/bin/{program}"]
