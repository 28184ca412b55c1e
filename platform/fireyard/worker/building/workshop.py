"""Where tools work on a stranger's image. They see the system's programs, and one folder."""

import asyncio
import os
import shutil
import ssl
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fireyard.model import limits
from fireyard.model.errors import Code, InvalidRequestError
from fireyard.system.cgroups import Cgroup, CgroupLimits
from fireyard.system.programs import HostError, log_tail, require_program
from fireyard.worker.vmm.pages import disk_traffic_bytes

INSIDE = Path("/work")

_LIMITS = CgroupLimits(cpus=2, memory_bytes=2 * limits.GIB, tasks=512)
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64")
_NETWORK_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf")
# What it takes to make files as an image describes them.
_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP")
_WATCH_SECONDS = 0.1


@dataclass(frozen=True)
class Network:
    """The host's own, unless it names a namespace."""

    namespace: Path | None = None
    proxy: str | None = None


@dataclass(frozen=True)
class Workshop:
    folder: Path
    cgroup: Cgroup
    reserve_bytes: int
    """What must stay free on the volume, which VMs' disks share."""

    async def run(
        self, command: Sequence[str], most_bytes: int, network: Network | None = None
    ) -> bytes:
        """Returns its output. It is killed once it has written more than `most_bytes`."""
        require_program(command[0])
        (self.folder / "inside/tmp").mkdir(parents=True, exist_ok=True)
        self.cgroup.create(_LIMITS)
        output, errors = self.folder / "output", self.folder / "errors"
        with output.open("wb") as stdout, errors.open("wb") as stderr:
            process = await asyncio.create_subprocess_exec(
                *self.cgroup.joining([*self._confinement(network), *command]),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=_environment(network),
            )
        ending = asyncio.ensure_future(process.wait())
        while not (await asyncio.wait([ending], timeout=_WATCH_SECONDS))[0]:
            if self._written_bytes() > most_bytes:
                raise too_large(most_bytes)
            if shutil.disk_usage(self.folder).free < self.reserve_bytes:
                raise HostError("The host's disk has no room to unpack the image.")
        if process.returncode != 0:
            raise unusable(log_tail(errors) or f"{command[0]} was killed.")
        if output.stat().st_size > 4 * limits.MIB:
            raise unusable("Its description is too long.")
        return output.read_bytes()

    def path(self, name: str) -> Path:
        """Of what the tools know as `INSIDE / name`."""
        (self.folder / "inside").mkdir(exist_ok=True)
        return self.folder / "inside" / name

    def _confinement(self, network: Network | None) -> list[str]:
        command = [require_program("bwrap"), "--die-with-parent", "--new-session"]
        command += ["--unshare-pid", "--unshare-ipc", "--cap-drop", "ALL"]
        for capability in () if network else _CAPABILITIES:
            command += ["--cap-add", f"CAP_{capability}"]
        for path in (*_SYSTEM, *(_NETWORK_FILES if network else ())):
            command += ["--ro-bind-try", path, path]
        command += ["--ro-bind-try", _trusted_authorities(), "/etc/ssl/cert.pem"]
        command += ["--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev"]
        command += ["--bind", str(self.folder / "inside"), str(INSIDE), "--chdir", str(INSIDE)]
        command += ["--bind", str(self.path("tmp")), "/var/tmp"]
        if network is None:
            return [*command, "--unshare-net"]
        if network.namespace:
            return [require_program("nsenter"), f"--net={network.namespace}", *command]
        return command

    def _written_bytes(self) -> int:
        written = 0
        for pid in self.cgroup.pids():
            with suppress(OSError):  # It has just ended.
                written = max(written, disk_traffic_bytes(pid))
        return written


def unusable(cause: str) -> InvalidRequestError:
    return InvalidRequestError(Code.IMAGE_UNUSABLE, cause)


def too_large(most_bytes: int) -> InvalidRequestError:
    return unusable(f"It does not fit in {most_bytes // limits.MIB} MiB. Raise `disk_mib`.")


def _environment(network: Network | None) -> dict[str, str]:
    environment = {
        "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
        "TMPDIR": "/var/tmp",
        "HOME": "/var/tmp",
    }
    return environment | ({"HTTPS_PROXY": network.proxy} if network and network.proxy else {})


def _trusted_authorities() -> str:
    default = ssl.get_default_verify_paths().openssl_cafile
    found = (os.environ.get("SSL_CERT_FILE"), "/etc/ssl/certs/ca-certificates.crt")
    return next((path for path in found if path and os.path.exists(path)), default)
