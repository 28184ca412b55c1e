"""The file in which a platform on this machine keeps its settings from one start to the next."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from fireyard.local.layout import DataDir
from fireyard.local.small_files import MAX_FILE_BYTES, read_small_file
from fireyard.model.connection import DEFAULT_PORT
from fireyard.model.fields import describe_invalid, text_within
from fireyard.model.limits import KIB
from fireyard.system.files import write_atomically
from fireyard.system.programs import HostError

Variables = dict[str, str]
"""Settings as they appear in the environment, such as `{"FIREYARD_MAX_WORKERS": "4"}`."""

MAX_VALUE_BYTES = 64 * KIB


class _SettingsFile(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    format_version: Literal[1, 2]
    """Version 1 leaves the port and the number of workers to platform.json."""
    settings: dict[
        Annotated[str, Field(pattern=r"^(FIREYARD|OTEL)_[A-Z0-9_]+$")],
        Annotated[str, AfterValidator(text_within(MAX_VALUE_BYTES))],
    ]


def read_saved_settings(data: DataDir) -> Variables:
    """Return the saved settings. Without the file, they are the few that platform.json records."""
    path = data.settings_file
    if not path.exists():
        return _recorded_at_last_start(data)
    try:
        file = _SettingsFile.model_validate(json.loads(read_small_file(path)))
    except ValidationError as error:
        raise _unreadable(path, _describe(error)) from None
    except (ValueError, RecursionError) as error:
        raise _unreadable(path, f"It is not valid JSON: {error}.") from None
    if file.format_version == 1:
        recorded = _recorded_at_last_start(data)
        options = recorded.keys() & {"FIREYARD_PORT", "FIREYARD_WORKERS"}
        return {name: recorded[name] for name in options} | file.settings
    return file.settings


def save_settings(data: DataDir, variables: Mapping[str, str]) -> None:
    """Replace the saved settings. Only root can read the file, since it may hold passwords."""
    write_atomically(data.settings_file, encode_settings(variables))


def encode_settings(variables: Mapping[str, str]) -> str:
    """Return the text of the settings file. Raise HostError if the file could not be read back."""
    try:
        file = _SettingsFile(format_version=2, settings=dict(sorted(variables.items())))
    except ValidationError as error:
        raise HostError(_describe(error)) from None
    text = json.dumps(file.model_dump(), indent=2) + "\n"
    if len(text) > MAX_FILE_BYTES:
        raise HostError("Together, the settings are larger than the limit of 1 MiB.")
    return text


def _recorded_at_last_start(data: DataDir) -> Variables:
    if (config := data.read_config()) is None:
        return {}
    recorded = {
        "FIREYARD_DATABASE_URL": config.database_url,
        "FIREYARD_OBJECT_STORE": config.bucket,
        "FIREYARD_MAX_WORKERS": config.max_workers,
        "FIREYARD_PORT": config.port if config.port != DEFAULT_PORT else None,
        "FIREYARD_WORKERS": config.workers if config.workers != 1 else None,
    }
    return {name: str(value) for name, value in recorded.items() if value}


def _describe(error: ValidationError) -> str:
    finding = error.errors()[0]
    return describe_invalid(finding["loc"], finding["msg"])[1]


def _unreadable(path: Path, reason: str) -> HostError:
    return HostError(
        f"Cannot read the settings in {path}: {reason} "
        "Correct the file. If a newer Fireyard wrote it, use that version."
    )
