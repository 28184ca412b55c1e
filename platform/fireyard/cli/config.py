"""`fireyard config`: the saved settings of a platform on this machine."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fireyard.cli.display import show_table, tell
from fireyard.cli.local import DataDirOption, find_data_dir
from fireyard.cli.options import AsJson, new_group
from fireyard.system.programs import HostError

if TYPE_CHECKING:
    from fireyard.local.layout import DataDir

app = new_group("Show and change the settings of the platform on this machine.")


@app.command()
def show(
    data_dir: DataDirOption = None,
    every: Annotated[
        bool, typer.Option("--all", help="Also list the settings that have their default value.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the saved settings. Passwords are hidden."""
    data = _open(data_dir)
    from fireyard.local.config import list_settings

    show_table(list_settings(data, with_defaults=every), "name source value", as_json)
    _report_pending(data)


@app.command("set")
def set_(
    settings: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME=VALUE...",
            help="The settings, or one NAME and its VALUE. FIREYARD_MAX_WORKERS can be written "
            "as max_workers.",
        ),
    ],
    data_dir: DataDirOption = None,
) -> None:
    """Check and save settings, for the next start or restart.

    If any value is invalid, nothing is saved.
    """
    if len(settings) == 2 and "=" not in settings[0]:
        settings = ["=".join(settings)]
    if not all("=" in setting for setting in settings):
        raise typer.BadParameter("write each setting as NAME=VALUE")
    _change(_open(data_dir), dict(setting.split("=", 1) for setting in settings), ())


@app.command()
def unset(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="The settings' names.")],
    data_dir: DataDirOption = None,
) -> None:
    """Reset settings to their defaults, for the next start."""
    _change(_open(data_dir), {}, names)


def _open(data_dir: Path | None) -> "DataDir":
    from fireyard.local.doctor import SERVER_EXTRA_REMEDY, has_server_dependencies

    if not has_server_dependencies():
        raise HostError(f"`fireyard config` is for servers. {SERVER_EXTRA_REMEDY}")
    data = find_data_dir(data_dir)
    nearest = next(path for path in (data.root, *data.root.parents) if os.path.exists(path))
    if not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        raise HostError(f"You have no access to {data.root}. Run the command with sudo.")
    return data


def _change(data: "DataDir", pairs: dict[str, str], names_to_unset: Sequence[str]) -> None:
    from fireyard.local.config import change_settings
    from fireyard.local.settings import parse_settings

    for warning in change_settings(data, parse_settings(pairs), names_to_unset):
        tell(f"Warning: {warning}")
    tell(f"Saved in {data.settings_file}.")
    _report_pending(data)


def _report_pending(data: "DataDir") -> None:
    from fireyard.local.config import describe_pending_settings

    if pending := describe_pending_settings(data):
        tell(pending)
