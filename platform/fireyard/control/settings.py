"""The control plane's settings. docs/reference/settings.md describes each one."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import DirectoryPath, Field, PositiveFloat, SecretStr, model_validator

from fireyard.control.cloud.provider import GroupSettings
from fireyard.model.connection import DEFAULT_PORT, DEFAULT_TLS_PORT
from fireyard.model.fleet import RunbooksUrl
from fireyard.model.pools import DEFAULT_POOLS, PoolSpecs
from fireyard.planning.policy import ScalingPolicy
from fireyard.serving.address_settings import AddressSettings
from fireyard.serving.kubernetes import KubernetesSettings
from fireyard.serving.settings import Settings


class ControlTuning(Settings, ScalingPolicy):
    """The settings that an operator may tune, on one machine or in a stack."""

    data_processes: Annotated[int, Field(ge=0, le=32)] = 2
    stream_heartbeat_seconds: PositiveFloat = 10
    reattach_seconds: PositiveFloat = 10
    host_silence_seconds: PositiveFloat = 15
    host_lost_seconds: PositiveFloat = 60
    worker_outage_seconds: PositiveFloat = 30
    worker_call_seconds: PositiveFloat = 600
    request_read_seconds: PositiveFloat = 30
    upload_stall_seconds: PositiveFloat = 300
    controller_seconds: PositiveFloat = 2
    failed_retention_seconds: PositiveFloat = 24 * 3600
    deleted_retention_seconds: PositiveFloat = 7 * 24 * 3600
    save_retry_seconds: PositiveFloat = 60
    outage_grace_seconds: PositiveFloat = 3600
    object_retention_seconds: PositiveFloat = 24 * 3600
    build_cache_seconds: PositiveFloat = 7 * 24 * 3600
    build_retention_seconds: PositiveFloat = 30 * 24 * 3600
    audit_retention_seconds: PositiveFloat = 90 * 24 * 3600
    event_retention_seconds: PositiveFloat = 30 * 24 * 3600
    usage_retention_seconds: PositiveFloat = 400 * 24 * 3600

    pools: PoolSpecs = DEFAULT_POOLS
    fleet_seconds: PositiveFloat = 10
    host_join_seconds: PositiveFloat = 2400
    host_replace_seconds: PositiveFloat = 600
    runbooks_url: RunbooksUrl | None = None


class DatabaseSettings(Settings):
    """How to reach PostgreSQL."""

    database_url: str
    database_secret_arn: str | None = None
    """A secret in AWS Secrets Manager that holds the current password."""


class ControlSettings(ControlTuning, DatabaseSettings, KubernetesSettings, AddressSettings):
    """Everything that a control replica needs."""

    listen_address: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    tls_dir: DirectoryPath | None = None
    """A folder with `tls.crt` and `tls.key`. Control then serves HTTPS too, on `tls_port`."""
    tls_port: int = DEFAULT_TLS_PORT
    tls_listen_address: str | None = None
    """Another address for HTTPS than `listen_address`. That listener then serves no worker."""
    public_url: str | None = None
    """Set if other machines reach control, although `listen_address` is loopback."""
    object_store: str
    allow_emulation: bool = False

    host_groups: list[GroupSettings] = []
    """Auto Scaling groups, in order of preference."""
    local_group: GroupSettings | None = None
    """The workers of a one-machine platform. Its `scaling_group` is a folder."""

    worker_token_file: Path | None = None
    worker_service_account: str | None = None
    """`namespace:name`. Kubernetes is asked whether a worker's token is that account's."""
    drain_guard_namespace: str | None = None
    """The namespace of the pods that make `kubectl drain` wait. Not set with Auto Scaling."""

    master_key_file: Path | None = None
    master_key_arn: str | None = None
    secrets_prefix: str | None = None
    """An organisation may refer to secrets in Secrets Manager named `<this>/<its name>/...`."""
    ports_url: str | None = None
    """An exposed port's URL is this URL, with `PORT-ID.` before the host."""

    @model_validator(mode="after")
    def _one_master_key(self) -> Self:
        if (self.master_key_file is None) == (self.master_key_arn is None):
            raise ValueError("set FIREYARD_MASTER_KEY_FILE or FIREYARD_MASTER_KEY_ARN")
        return self

    @model_validator(mode="after")
    def _one_way_to_know_workers(self) -> Self:
        if (self.worker_token_file is None) == (self.worker_service_account is None):
            raise ValueError("set FIREYARD_WORKER_TOKEN_FILE or FIREYARD_WORKER_SERVICE_ACCOUNT")
        return self


class MigrationSettings(DatabaseSettings):
    """Everything that the migration job needs."""

    object_store: str
    base_template_dir: Path
    operator_key: SecretStr
    smoke_key: SecretStr
    control_database_role: str | None = None
    """A role to create for the control plane, so that control does not own the schema."""
    control_database_password: SecretStr = SecretStr("")
