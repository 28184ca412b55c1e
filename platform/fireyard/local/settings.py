"""The settings of `fireyard up`, and how the environment changes the saved ones."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Literal
from unittest.mock import patch

from pydantic import Field, PositiveFloat

from fireyard.control.settings import ControlTuning
from fireyard.gateway.settings import EgressNetwork, GatewayTuning
from fireyard.local.layout import UIDS_PER_WORKER
from fireyard.local.public_access import PublicAccess, plan_public_access
from fireyard.local.saved_settings import Variables, encode_settings
from fireyard.model.connection import DEFAULT_PORT
from fireyard.model.local_hosts import MAX_WORKERS
from fireyard.serving.settings import PREFIX, describe_unknown_variable, find_unknown_variables
from fireyard.system.btrfs import MIN_DATA_DISK_GIB
from fireyard.system.programs import HostError
from fireyard.worker.settings import Registries, WorkerTuning

_BOOT_UIDS = 16  # A worker reserves these user ids for the VMs that boot templates.
_READER = "`fireyard up`"
_TRACING_PREFIXES = ("OTEL_EXPORTER_OTLP_", "OTEL_TRACES_SAMPLER")
_PATHS = {
    f"{PREFIX}{name}"
    for name in ("CACHE_DIR", "EGRESS_CA_FILE", "FIRECRACKER_DIR", "TLS_CERT", "TLS_KEY")
}


class LocalSettings(ControlTuning, WorkerTuning, Registries, GatewayTuning, EgressNetwork):
    """The settings of one machine.

    The components' settings are included, so that a bad value is rejected before anything starts.
    """

    port: Annotated[int, Field(ge=1, le=65_535)] = DEFAULT_PORT
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] = 1
    vmm: Literal["auto", "firecracker", "qemu"] = "auto"
    listen: str | None = None
    public_url: str | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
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

    def public_access(self) -> PublicAccess | None:
        """Return how other machines reach the platform. Raise HostError for a bad address."""
        return plan_public_access(self.listen, self.public_url, self.ports_url, self.port)

    def may_fall_back_to_qemu(self) -> bool:
        """Return whether `auto` may choose QEMU, which it may only on loopback."""
        public = self.public_access()
        return not (public and public.is_beyond_loopback)


_SAVED = LocalSettings.variables()


def settings_among(environment: Mapping[str, str]) -> Variables:
    """Return the variables that are saved settings. An empty variable counts as not set."""
    found = {name.upper(): value for name, value in environment.items() if value}
    return {
        # The components, and the next `up`, start in another folder.
        name: os.path.abspath(value) if name in _PATHS else value
        for name, value in found.items()
        if _is_saved(name)
    }


def parse_settings(pairs: Mapping[str, str]) -> Variables:
    """Return the variables for names in any spelling. Raise HostError for an unknown name."""
    variables = {_variable_named(name): value for name, value in pairs.items()}
    for name, value in variables.items():
        if not _is_saved(name):
            raise HostError(describe_unknown_variable(name, _SAVED, _READER))
        if not value:
            raise HostError(f"{name} has no value. For its default, run `fireyard config unset`.")
    return settings_among(variables)


def combine_settings(saved: Variables, given: Variables, unset: Iterable[str]) -> Variables:
    """Return the saved settings with the given ones added, and those named in `unset` removed."""
    combined = saved | given
    for name in map(_variable_named, unset):
        if name in given:
            raise HostError(
                f"--unset {name} conflicts with an option, or with the variable {name} in this "
                f"shell. Run `unset {name}` first."
            )
        if not (name in saved or _is_saved(name)):
            raise HostError(describe_unknown_variable(name, _SAVED, _READER))
        combined.pop(name, None)
    return combined


def load_local_settings(variables: Variables) -> LocalSettings:
    """Export the settings, so that the components inherit them, and return them validated."""
    given = settings_among(os.environ)
    try:
        settings = validate_settings(variables)
    except HostError as error:
        advice = [
            f"{name} is a saved setting. Set a new value, or add `--unset {name}`."
            for name in variables
            if name not in given and f"{name}:" in str(error)
        ]
        raise HostError("\n".join([str(error), *advice])) from None
    os.environ.update(variables)
    return settings


def validate_settings(variables: Variables) -> LocalSettings:
    """Return these settings validated, whatever the environment has. Raise HostError if invalid."""
    encode_settings(variables)
    try:
        # The components parse their environment, so the check must do the same.
        with patch.dict(os.environ, variables, clear=True):
            return LocalSettings.load()
    except SystemExit as error:
        raise HostError(str(error)) from None


def describe_unknown_settings() -> list[str]:
    """Return a message for each FIREYARD_* variable in the environment that is not a setting."""
    known = LocalSettings.variables()
    return [describe_unknown_variable(n, known, _READER) for n in find_unknown_variables(known)]


def describe_unknown_saved_settings(variables: Variables) -> list[str]:
    """Return a message for each name in the settings file that is not a setting.

    Such a name is not an error, because a release that was rolled back may have saved the name.
    """
    return [
        f"{describe_unknown_variable(name, _SAVED, _READER)} "
        f"To remove the name from the saved settings, run `fireyard config unset {name}`."
        for name in variables
        if not _is_saved(name)
    ]


def changed_settings(before: Variables, after: Variables) -> list[str]:
    """Return the names of the settings that differ. Values are left out, as they may be secret."""
    return sorted(name for name in {*before, *after} if before.get(name) != after.get(name))


def _is_saved(name: str) -> bool:
    return name in _SAVED or name.startswith(_TRACING_PREFIXES)


def _variable_named(name: str) -> str:
    name = name.upper().replace("-", "_")
    return name if name.startswith((PREFIX, "OTEL_")) else PREFIX + name
