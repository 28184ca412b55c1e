"""`fireyard config`: lists and changes the saved settings. Nothing is started or stopped."""

import os
from collections.abc import Sequence
from typing import Literal

from pydantic_core import to_json

from fireyard.local import programs, systemd
from fireyard.local.layout import DataDir
from fireyard.local.preflight import check_settings
from fireyard.local.redaction import Redactor, secrets_among
from fireyard.local.saved_settings import Variables, read_saved_settings, save_settings
from fireyard.local.settings import (
    LocalSettings,
    changed_settings,
    combine_settings,
    describe_unknown_saved_settings,
    settings_among,
    validate_settings,
)
from fireyard.model.fields import Model
from fireyard.serving.settings import PREFIX
from fireyard.system.files import locked
from fireyard.system.programs import HostError

_OPTIONS = ("port", "workers", "vmm")


class Setting(Model):
    """One setting. Any secret in the value is replaced by a marker."""

    name: str
    value: str | None
    source: Literal["saved", "default"]


def list_settings(data: DataDir, with_defaults: bool) -> list[Setting]:
    """List the saved settings, and optionally every other setting with its default."""
    saved = read_saved_settings(data)
    redactor = Redactor(secrets_among(saved))
    found = [Setting(name=n, value=redactor.clean(v), source="saved") for n, v in saved.items()]
    for field_name, field in LocalSettings.model_fields.items() if with_defaults else ():
        if (name := f"{PREFIX}{field_name}".upper()) not in saved:
            found.append(Setting(name=name, value=_as_text(field.default), source="default"))
    return sorted(found, key=lambda setting: setting.name)


def change_settings(data: DataDir, given: Variables, unset: Sequence[str] = ()) -> list[str]:
    """Check and save a change, and return any warnings. A rejected change saves nothing."""
    data.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(data.lock):
        variables = combine_settings(read_current_settings(data), given, unset)
        warnings = check_settings(data, validate_settings(variables))
        save_settings(data, variables)
    return describe_unknown_saved_settings(variables) + warnings


def read_current_settings(data: DataDir) -> Variables:
    """Return the settings that the next start would use."""
    saved = read_saved_settings(data)
    # A platform that is running without a settings file has most settings only in memory.
    return saved if data.settings_file.exists() else (_read_settings_in_use(data) or {}) | saved


def export_settings(data: DataDir) -> None:
    """Add the platform's settings to the environment. A variable that is set there wins.

    A bad edit of the settings file must not stop `down` from saving sandboxes at a reboot. So a
    running platform's settings come from its process, and an invalid file is ignored.
    """
    variables = _read_settings_in_use(data)
    if variables is None:
        try:
            validate_settings(variables := read_saved_settings(data))
        except HostError:
            return
    for name, value in variables.items():
        os.environ[name] = os.environ.get(name) or value


def describe_pending_settings(data: DataDir) -> str | None:
    """Return a message if the running platform does not yet use the saved settings."""
    if not (pending := find_pending_settings(data, read_current_settings(data))):
        return None
    return f"Not yet in use: {', '.join(pending)}. Run `{systemd.restart_command(data)}`."


def find_pending_settings(data: DataDir, wanted: Variables) -> list[str]:
    """Name each setting whose value differs in the running platform, if the platform runs."""
    running, in_use = data.read_config(), _read_settings_in_use(data)
    if running is None or in_use is None:
        return []
    settings = validate_settings(wanted)
    # These are compared by their effect, so that `--port 7720` does not differ from the default.
    options = {f"{PREFIX}{name}".upper(): name for name in _OPTIONS}
    return [
        f"{variable} (--{name} is {getattr(running, name)})"
        for variable, name in options.items()
        if getattr(settings, name) not in ("auto", getattr(running, name))
    ] + [name for name in changed_settings(in_use, settings_among(wanted)) if name not in options]


def _read_settings_in_use(data: DataDir) -> Variables | None:
    watchdog = programs.watchdog(data)
    return settings_among(watchdog.read_environment()) if watchdog.is_running() else None


def _as_text(default: object) -> str | None:
    if default is None or default == []:
        return None
    return default if isinstance(default, str) else to_json(default).decode()
