"""The `machine.start_systemd` call, which makes the image's systemd process 1.

Every VM boots with `supervise.sh` as process 1. The agent exits with a code that makes that script
run systemd, and systemd starts a new agent. The host then repeats the call, as after any restart.
"""

import os
from pathlib import Path
from typing import Any

from . import linux

_EXIT_TO_SYSTEMD = 75  # `supervise.sh` has the same number.
_PROGRAMS = ("/usr/lib/systemd/systemd", "/lib/systemd/systemd")
_UNITS = Path("/run/systemd/system")
_NO_SETUID_OR_DEVICES = 0x6
_DRIVE = "/.fireyard"

_AGENT_UNIT = f"""[Unit]
Description=Fireyard guest agent
DefaultDependencies=no
IgnoreOnIsolate=yes
RefuseManualStop=yes
StartLimitIntervalSec=0

[Service]
ExecStart={_DRIVE}/python -m fireyard_agent {{channel}}
Restart=always
KillMode=process
"""
# This folder has a `runc` that makes containers trust the egress CA.
_CONTAINER_ENGINE_PATH = f"""[Service]
Environment=PATH={_DRIVE}/containers:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
"""
_SETTINGS = {
    "systemd/system/containerd.service.d/fireyard.conf": _CONTAINER_ENGINE_PATH,
    "systemd/system/docker.service.d/fireyard.conf": _CONTAINER_ENGINE_PATH,
    # A journal on disk is filed under the machine id, which changes in every clone.
    "systemd/journald.conf.d/fireyard.conf": "[Journal]\nStorage=volatile\n",
    # The default empties /tmp at boot, with any files that the template put there.
    "tmpfiles.d/tmp.conf": "d /tmp 1777 root root -\n",
}
_MASKED = (
    # The host sets up the network and the clock.
    *("systemd-networkd.service", "systemd-networkd.socket", "networking.service"),
    *("systemd-networkd-wait-online.service", "NetworkManager.service"),
    *("systemd-timesyncd.service", "chrony.service", "chronyd.service"),
    # There is no console to log in on, and systemd would wait 90 seconds for its device.
    *("serial-getty@.service", "getty@.service", "getty-static.service", "console-getty.service"),
    # A restored clock fires these timers at once, and they would hold apt's locks.
    *("apt-daily.timer", "apt-daily-upgrade.timer"),
    "tmp.mount",
)


def start(channel: str) -> dict[str, Any]:
    """Hand process 1 over to systemd. Return only if systemd already runs, or is not installed."""
    if Path("/proc/1/comm").read_text() == "systemd\n":
        return {"is_installed": True}
    program = next(filter(os.path.exists, _PROGRAMS), None)
    if program is None:
        return {"is_installed": False}
    # With no id, systemd would treat this as a first boot, and enable every installed service.
    Path("/etc/machine-id").write_text(f"{os.urandom(16).hex()}\n")
    os.makedirs("/run", exist_ok=True)
    linux.mount("tmpfs", "/run", "tmpfs", _NO_SETUID_OR_DEVICES, "mode=755,size=20%")
    agent = {"systemd/system/fireyard-agent.service": _AGENT_UNIT.format(channel=channel)}
    for name, text in (_SETTINGS | agent).items():
        Path("/run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("/run", name).write_text(text)
    for name in _MASKED:
        (_UNITS / name).symlink_to(os.devnull)
    (_UNITS / "sysinit.target.wants").mkdir()
    (_UNITS / "sysinit.target.wants/fireyard-agent.service").symlink_to("../fireyard-agent.service")
    Path("/run/systemd/fireyard-init").symlink_to(program)
    os._exit(_EXIT_TO_SYSTEMD)
