"""Running tools on an untrusted image, confined to the system's programs and one folder."""

import asyncio
import os
import ssl
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fireyard.model import limits
from fireyard.model.errors import Code, InvalidRequestError
from fireyard.system.btrfs import DataDisk
from fireyard.system.cgroups import Cgroup, CgroupLimits
from fireyard.system.programs import HostError, log_tail, require_program
from fireyard.worker.vmm.pages import disk_traffic_bytes

INSIDE = Path("/work")

_LIMITS = CgroupLimits(cpus=2, memory_bytes=2 * limits.GIB, tasks=512)
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64")
_NETWORK_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf")
# The capabilities needed to create files with the owners and modes that an image gives.
_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP")
_WATCH_SECONDS = 0.1


@dataclass(frozen=True)
class ToolNetwork:
    """The network that a tool may use: the host's, unless `namespace` is set."""

    namespace: Path | None = None
    proxy: str | None = None


@dataclass(frozen=True)
class Workspace:
    """One job's folder and cgroup, in which tools run under bubblewrap."""

    folder: Path
    cgroup: Cgroup
    reserve_bytes: int
    """How much must stay free on the data disk, which VMs' disks share."""

    async def run(
        self, command: Sequence[str], most_bytes: int, network: ToolNetwork | None = None
    ) -> bytes:
        """Run a tool and return its stdout. The tool has no network unless `network` is given.

        This raises once the tool has written more than `most_bytes`. The job's clean-up then kills
        the tool.
        """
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
        exited = asyncio.ensure_future(process.wait())
        while not (await asyncio.wait([exited], timeout=_WATCH_SECONDS))[0]:
            if self._written_bytes() > most_bytes:
                raise too_large(most_bytes)
            if DataDisk(self.folder).free_bytes() < self.reserve_bytes:
                raise HostError("The host's data disk has no room to unpack the image.")
        if process.returncode != 0:
            raise unusable(log_tail(errors) or f"{command[0]} was killed.")
        if output.stat().st_size > 4 * limits.MIB:
            raise unusable("The image's manifest or configuration is too long.")
        return output.read_bytes()

    def path(self, name: str) -> Path:
        """Return the host's path to the file that tools see as `INSIDE / name`."""
        (self.folder / "inside").mkdir(exist_ok=True)
        return self.folder / "inside" / name

    def _confinement(self, network: ToolNetwork | None) -> list[str]:
        command = [require_program("bwrap"), "--die-with-parent", "--new-session"]
        command += ["--unshare-pid", "--unshare-ipc", "--cap-drop", "ALL"]
        for capability in () if network else _CAPABILITIES:
            command += ["--cap-add", f"CAP_{capability}"]
        for path in (*_SYSTEM, *(_NETWORK_FILES if network else ())):
            command += ["--ro-bind-try", path, path]
        command += ["--ro-bind-try", _ca_bundle(), "/etc/ssl/cert.pem"]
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
            with suppress(OSError):  # The process has just exited.
                written = max(written, disk_traffic_bytes(pid))
        return written


def unusable(cause: str) -> InvalidRequestError:
    """Return the error for an image that cannot become a template."""
    return InvalidRequestError(Code.IMAGE_UNUSABLE, cause)


def too_large(most_bytes: int) -> InvalidRequestError:
    """Return the error for an image that does not fit on the template's disk."""
    advice = "Raise `disk_mib`" if most_bytes < limits.IMAGE_BYTES else "Keep data in a volume"
    return unusable(f"The image does not fit in {most_bytes // limits.MIB} MiB. {advice}.")


def _environment(network: ToolNetwork | None) -> dict[str, str]:
    environment = {
        "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
        "TMPDIR": "/var/tmp",
        "HOME": "/var/tmp",
    }
    return environment | ({"HTTPS_PROXY": network.proxy} if network and network.proxy else {})


def _ca_bundle() -> str:
    default = ssl.get_default_verify_paths().openssl_cafile
    found = (os.environ.get("SSL_CERT_FILE"), "/etc/ssl/certs/ca-certificates.crt")
    return next((path for path in found if path and os.path.exists(path)), default)
