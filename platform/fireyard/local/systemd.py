"""The systemd unit that starts a platform at boot, and saves its sandboxes at shutdown."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

from fireyard.local.layout import DataDir
from fireyard.system.files import write_atomically
from fireyard.system.programs import HostError, last_lines, require_program, run

UNIT = "fireyard.service"
UNIT_FILE = Path("/etc/systemd/system", UNIT)

_TEMPLATE = """\
# Written by `fireyard service install`. To change the unit, run `systemctl edit fireyard`.
[Unit]
Description=Fireyard
X-FormatVersion=1
Wants=network-online.target
After=network-online.target postgresql.service
{mounts}
# If the data folder's disk is missing, do not create an empty platform in its place.
AssertPathExists={settings_file}
StartLimitIntervalSec=0

[Service]
# Fireyard's own watchdog restarts the components.
Type=oneshot
RemainAfterExit=yes
ExecStart=:{fireyard} up --restart --data-dir {data_dir}
ExecReload=:{fireyard} up --restart --data-dir {data_dir}
ExecStop=:{fireyard} down --data-dir {data_dir}
SyslogIdentifier=fireyard
Restart=on-failure
RestartSec=30
# A save has no fixed time limit, and fails when it stops making progress.
TimeoutStopSec=infinity
# Only `fireyard down` may stop a VM.
KillMode=process
OOMPolicy=continue
TasksMax=infinity

[Install]
WantedBy=multi-user.target
"""


def render_unit(data: DataDir, python: str = sys.executable) -> str:
    """Return the unit's text. Raise HostError for a path that systemd cannot express."""
    if re.search(r"""["'\\]""", python):
        raise HostError(
            f"systemd cannot run {python}, because the path has a quote or a backslash. "
            "Install Fireyard in another folder."
        )
    return _TEMPLATE.format(
        mounts=_mounts_line(data),
        settings_file=_literal(data.settings_file),
        fireyard=f"{_quoted(python)} -P -m fireyard",
        data_dir=_quoted(data.root),
    )


def is_installed_for(data: DataDir) -> bool:
    """Return whether the service is installed, and runs the platform in this data folder."""
    try:
        return _mounts_line(data) in UNIT_FILE.read_text().splitlines()
    except (FileNotFoundError, HostError):
        return False


def require_installable(data: DataDir) -> None:
    """Raise HostError unless this machine can take a service for this data folder."""
    render_unit(data)
    if not Path("/run/systemd/system").is_dir():
        raise HostError(
            "This machine does not run systemd. Make its init system run `fireyard up --detach` "
            "at boot, and `fireyard down` at shutdown."
        )
    require_no_other_service(data)


def require_no_other_service(data: DataDir) -> None:
    """Raise HostError if the machine's service runs another data folder."""
    if UNIT_FILE.exists() and not is_installed_for(data):
        raise HostError(
            f"{UNIT_FILE} is not for {data.root}, and a machine has only one Fireyard service. "
            "Run `systemctl cat fireyard` to see the service's folder, and pass that --data-dir."
        )


def install(data: DataDir) -> None:
    """Install and enable the unit, and start the platform's components under the unit.

    If the start fails, the previous unit is put back, or the new unit is removed.
    """
    previous = UNIT_FILE.read_text() if UNIT_FILE.exists() else None
    _write_unit(render_unit(data))
    try:
        _run_job("reload-or-restart")
    except HostError as error:
        if previous is None:
            remove()
        else:
            _write_unit(previous)
        outcome = "was not installed" if previous is None else "keeps its previous unit"
        raise HostError(f"{error}\nThe service {outcome}.") from None


def remove() -> None:
    """Stop and disable the unit, and delete its file."""
    run("systemctl", "disable", "--now", UNIT)
    UNIT_FILE.unlink()
    run("systemctl", "daemon-reload")


def is_stopped() -> bool:
    """Return whether the unit is stopped, in which case a shutdown saves no sandbox."""
    return read_property("ActiveState") in ("inactive", "failed")


def start() -> None:
    """Start the unit, and wait until the platform is up."""
    _run_job("start")


def read_property(name: str) -> str:
    """Return one of the unit's properties, such as `ActiveState`."""
    return run("systemctl", "show", "--value", "--property", name, UNIT).decode().strip()


def restart_command(data: DataDir) -> str:
    """Return the command that restarts this platform's components."""
    if is_installed_for(data):
        return "systemctl reload-or-restart fireyard"
    return f"fireyard up --restart{data.option}"


def _write_unit(text: str) -> None:
    write_atomically(UNIT_FILE, text)
    UNIT_FILE.chmod(0o644)
    run("systemctl", "enable", UNIT)
    run("systemctl", "daemon-reload")
    os.sync()  # The links that enable the unit must survive a power cut.


def _run_job(verb: str) -> None:
    since = f"--since=@{int(time.time())}"
    try:
        run("systemctl", verb, UNIT)
    except HostError as error:
        command = [require_program("journalctl"), "--unit", UNIT, since, "--output=cat"]
        journal = last_lines(subprocess.run(command, capture_output=True).stdout)
        raise HostError(f"The service did not start. Its journal:\n{journal or error}") from None


def _mounts_line(data: DataDir) -> str:
    """Return the line that keeps the data disk mounted until the sandboxes are saved."""
    return f"RequiresMountsFor={_quoted(data.volume)}"


def _literal(path: Path | str) -> str:
    if not str(path).isprintable():
        raise HostError(
            f"A systemd unit cannot name {str(path)!r}, because the path has an unprintable "
            "character. Use another folder."
        )
    return str(path).replace("%", "%%")


def _quoted(path: Path | str) -> str:
    """Quote one word. The prefix `:` of each command turns off the expansion of `$`."""
    return '"' + re.sub(r'["\\]', r"\\\g<0>", _literal(path)) + '"'
