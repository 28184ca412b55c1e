"""The file in which a platform on this machine keeps its settings from one start to the next."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from fireyard.local.layout import DataDir
from fireyard.model.fields import byte_length, describe_invalid
from fireyard.system.files import write_atomically
from fireyard.system.programs import HostError

Variables = dict[str, str]
"""Settings as they appear in the environment, such as `{"FIREYARD_MAX_WORKERS": "4"}`."""


def _check_text(text: str) -> str:
    byte_length(text)
    return text


class _SettingsFile(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    format_version: Literal[1]
    settings: dict[
        Annotated[str, Field(pattern=r"^(FIREYARD|OTEL)_[A-Z0-9_]+$")],
        Annotated[str, AfterValidator(_check_text)],
    ]


def read_saved_settings(data: DataDir) -> Variables:
    """Return the saved settings. Without the file, they are the few that platform.json records."""
    path = data.settings_file
    if not path.exists():
        return _recorded_at_last_start(data)
    try:
        return _SettingsFile.model_validate(json.loads(path.read_bytes())).settings
    except ValidationError as error:
        finding = error.errors()[0]
        raise _unreadable(path, describe_invalid(finding["loc"], finding["msg"])[1]) from None
    except ValueError as error:
        raise _unreadable(path, f"It is not valid JSON: {error}.") from None


def save_settings(data: DataDir, variables: Mapping[str, str]) -> None:
    """Replace the saved settings. Only root can read the file, since it may hold passwords."""
    file = _SettingsFile(format_version=1, settings=dict(sorted(variables.items())))
    write_atomically(data.settings_file, json.dumps(file.model_dump(), indent=2) + "\n")


def export_saved_settings(data: DataDir) -> None:
    """Add the saved settings to this process's environment. A variable that is set there wins."""
    for name, value in read_saved_settings(data).items():
        os.environ[name] = os.environ.get(name) or value


def _recorded_at_last_start(data: DataDir) -> Variables:
    if (config := data.read_config()) is None:
        return {}
    recorded = {
        "FIREYARD_DATABASE_URL": config.database_url,
        "FIREYARD_OBJECT_STORE": config.bucket,
        "FIREYARD_MAX_WORKERS": config.max_workers,
    }
    return {name: str(value) for name, value in recorded.items() if value}


def _unreadable(path: Path, reason: str) -> HostError:
    return HostError(
        f"Cannot read the settings in {path}: {reason} "
        "Correct the file. If a newer Fireyard wrote it, use that version."
    )
