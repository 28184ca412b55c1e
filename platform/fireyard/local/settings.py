"""The settings of `fireyard up`, and how the environment changes the saved ones."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat

from fireyard.control.settings import ControlTuning
from fireyard.gateway.settings import EgressNetwork, GatewayTuning
from fireyard.local.layout import UIDS_PER_WORKER
from fireyard.local.saved_settings import Variables
from fireyard.model.connection import DEFAULT_PORT
from fireyard.model.local_hosts import MAX_WORKERS
from fireyard.serving.settings import PREFIX, describe_unknown_variable, find_unknown_variables
from fireyard.system.btrfs import MIN_DATA_DISK_GIB
from fireyard.system.programs import HostError
from fireyard.worker.settings import Registries, WorkerTuning

_BOOT_UIDS = 16  # A worker reserves these user ids for the VMs that boot templates.
_READER = "`fireyard up`"
_TRACING_PREFIXES = ("OTEL_EXPORTER_OTLP_", "OTEL_TRACES_SAMPLER")
_PATHS = ("FIREYARD_CACHE_DIR", "FIREYARD_EGRESS_CA_FILE", "FIREYARD_FIRECRACKER_DIR")


class LocalSettings(ControlTuning, WorkerTuning, Registries, GatewayTuning, EgressNetwork):
    """The settings of one machine.

    The components' settings are included, so that a bad value is rejected before anything starts.
    """

    port: int = DEFAULT_PORT
    cache_dir: Path | None = None
    debian_mirror: str | None = None
    database_url: str | None = None
    firecracker_dir: Path | None = None
    object_store: Annotated[str, Field(pattern=r"^s3://[^/]+/?$")] | None = None
    secrets_prefix: str | None = None
    ports_url: str | None = None
    metrics_port: Annotated[int, Field(ge=1, le=65_535 - 2 * MAX_WORKERS)] | None = None
    metrics_address: str | None = None
    volume_gib: Annotated[int, Field(ge=MIN_DATA_DISK_GIB)] = 256
    start_seconds: PositiveFloat = 120
    max_workers: Annotated[int, Field(ge=0, le=MAX_WORKERS)] = 0
    max_sandboxes: Annotated[int, Field(ge=1, le=UIDS_PER_WORKER - _BOOT_UIDS)] = 1000


# The port is remembered with the other options of `up`, in platform.json.
_SAVED = LocalSettings.variables() - {"FIREYARD_PORT"}


def settings_among(environment: Mapping[str, str]) -> Variables:
    """Return the variables that are saved settings. An empty variable counts as not set."""
    found = {name.upper(): value for name, value in environment.items() if value}
    return {
        # The components, and the next `up`, start in another folder.
        name: os.path.abspath(value) if name in _PATHS else value
        for name, value in found.items()
        if _is_saved(name)
    }


def combine_settings(saved: Variables, given: Variables, unset: Iterable[str]) -> Variables:
    """Return the saved settings with the given ones added, and those named in `unset` removed."""
    combined = saved | given
    for name in map(_variable_named, unset):
        if name in given:
            raise HostError(
                f"--unset {name} conflicts with the variable {name} in this shell. "
                f"Run `unset {name}` first."
            )
        if not (name in saved or _is_saved(name)):
            raise HostError(f"--unset: {describe_unknown_variable(name, _SAVED, _READER)}")
        combined.pop(name, None)
    return combined


def load_local_settings(variables: Variables) -> LocalSettings:
    """Export the settings, so that the components inherit them, and return them validated."""
    given = settings_among(os.environ)
    os.environ.update(variables)
    try:
        return LocalSettings.load()
    except SystemExit as error:
        advice = [
            f"{name} was saved by an earlier start. Set a new value, or add `--unset {name}`."
            for name in variables
            if name not in given and f"{name}:" in str(error)
        ]
        raise HostError("\n".join([str(error), *advice])) from None


def describe_unknown_settings() -> list[str]:
    """Return a message for each FIREYARD_* variable in the environment that is not a setting."""
    known = LocalSettings.variables()
    return [describe_unknown_variable(n, known, _READER) for n in find_unknown_variables(known)]


def changed_settings(before: Variables, after: Variables) -> list[str]:
    """Return the names of the settings that differ. Values are left out, as they may be secret."""
    return sorted(name for name in {*before, *after} if before.get(name) != after.get(name))


def _is_saved(name: str) -> bool:
    return name in _SAVED or name.startswith(_TRACING_PREFIXES)


def _variable_named(name: str) -> str:
    name = name.upper().replace("-", "_")
    return name if name.startswith((PREFIX, "OTEL_")) else PREFIX + name
