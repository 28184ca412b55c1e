"""`fireyard service`: runs the platform on this machine as a systemd service."""

import os
from typing import Annotated

import typer

from fireyard.cli import local
from fireyard.cli.display import progress, tell
from fireyard.cli.options import new_group
from fireyard.system.programs import HostError

app = new_group("Run this machine's platform as a systemd service.")


@app.command()
def install(
    data_dir: local.DataDirOption = None,
    only_print: Annotated[
        bool, typer.Option("--print", help="Print the systemd unit, and change nothing.")
    ] = False,
) -> None:
    """Install, enable and start the systemd service `fireyard`.

    Needs root. FIREYARD_* settings in the environment are saved. If the platform is running, its
    components restart under the service, and sandboxes keep running.
    """
    from fireyard.local import systemd

    data = local.find_data_dir(data_dir)
    if only_print:
        print(systemd.render_unit(data), end="")
        return
    systemd.require_installable(data)
    local.require_host_prerequisites(data)
    from fireyard.local.config import change_settings
    from fireyard.local.settings import describe_unknown_settings, settings_among

    os.umask(0o022)
    for warning in describe_unknown_settings() + change_settings(data, settings_among(os.environ)):
        tell(f"Warning: {warning}")
    with progress("Starting the service (`journalctl -fu fireyard` shows its progress)"):
        systemd.install(data)
    tell(f"Installed {systemd.UNIT_FILE}. A clean reboot now saves and resumes every sandbox.")
    if config := data.read_config():
        local.report_started(data, config, is_named=bool(data_dir))


@app.command()
def uninstall(data_dir: local.DataDirOption = None) -> None:
    """Stop the platform, and remove its systemd service.

    Needs root. Running sandboxes are saved and the data folder is kept, as with `fireyard down`.
    """
    from fireyard.local import systemd

    data = local.find_data_dir(data_dir)
    if os.geteuid() != 0:
        raise HostError("`fireyard service uninstall` needs root. Run it with sudo.")
    if not systemd.UNIT_FILE.exists():
        tell("No Fireyard service is installed.")
        return
    systemd.require_no_other_service(data)
    local.down(data.root)  # systemctl would not report a sandbox that cannot be saved.
    systemd.remove()
    tell(f"Removed {systemd.UNIT_FILE}. `fireyard up{data.option}` starts the platform again.")
