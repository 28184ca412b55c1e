"""The settings that the platform has wherever it is deployed."""

import json
from collections.abc import Iterator
from ipaddress import IPv4Address
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    DirectoryPath,
    Field,
    FilePath,
    SecretStr,
    TypeAdapter,
    model_validator,
)
from pydantic.alias_generators import to_camel

from fireyard.model import limits
from fireyard.model.builds import Init, Registry
from fireyard.model.fields import Environment, Label, Name, ShellText, TemplateReference
from fireyard.model.fleet import RunbooksUrl
from fireyard.model.image_references import ImageReference
from fireyard.model.network import Entries, Mode
from fireyard.model.pools import DEFAULT_POOLS, PoolSchedule, PoolSpec, PoolSpecs
from fireyard.model.sandboxes import DiskMib, MemoryMib, Vcpus
from fireyard.serving.address_settings import ClosedEntry, OpenRange
from fireyard.serving.settings import Settings
from infra.config.section import Certificates, Section, ServerUrl
from infra.paths import ROOT

_MAX_TEMPLATES = 32
# Linux cannot start a process that has an environment variable of over 128 KiB.
_MAX_POOLS_BYTES = 120_000

# Pulumi runs the program in infra/, so a relative path cannot be left to the working directory.
_FROM_ROOT = BeforeValidator(lambda path: ROOT / path if isinstance(path, str) else path)
SmokeUrl = Annotated[str, Field(pattern=r"^(https://[!-~]+|none)$", max_length=2000)]


# Unlike the API, the pool models accept quoted numbers, which `pulumi config set` may write.
class ScheduleConfig(PoolSchedule, Section):
    """One entry of a pool's `schedules`: the API's model, with keys in camel case."""

    model_config = ConfigDict(strict=False)


_Schedules = Annotated[list[ScheduleConfig], Field(max_length=limits.POOL_SCHEDULES)]


class PoolConfig(PoolSpec, Section):
    """One entry of `pools`: the API's model, with keys in camel case."""

    model_config = ConfigDict(strict=False)

    schedules: _Schedules = []  # type: ignore[assignment]


Pools = Annotated[dict[str, PoolConfig], AfterValidator(TypeAdapter(PoolSpecs).validate_python)]


class TemplateConfig(Section):
    """One entry of `templates`. Paths are relative to the folder of Pulumi.yaml."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    image: ImageReference | None = None
    parent: TemplateReference | None = None
    recipe: Name | None = None
    dockerfile: Annotated[FilePath, _FROM_ROOT] | None = None
    compose: Annotated[FilePath, _FROM_ROOT] | None = None
    context: Annotated[DirectoryPath, _FROM_ROOT] | None = None
    args: Environment = {}
    target: Label | None = None
    run: Annotated[list[ShellText], Field(max_length=limits.BUILD_INSTRUCTIONS)] = []
    init: Init | None = None
    start_image_command: bool = False
    start: ShellText | None = None
    ready: ShellText | None = None
    ready_port: Annotated[int, Field(ge=1, le=65_535)] | None = None
    ready_seconds: Annotated[int, Field(ge=1, le=limits.READY_SECONDS)] | None = None
    vcpus: Vcpus | None = None
    memory_mib: MemoryMib | None = None
    disk_mib: DiskMib | None = None
    network: Mode | None = None
    allow: Entries = []
    login: Annotated[str, Field(min_length=1, max_length=500)] | None = None
    password: SecretStr | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        sources = (self.image, self.parent, self.recipe, self.dockerfile)
        if sum(map(bool, sources)) != 1:
            raise ValueError("give exactly one of image, parent, recipe and dockerfile")
        if self.compose and not self.parent:
            raise ValueError("compose needs a parent that has Docker, such as the recipe docker")
        if bool(self.login) != bool(self.password):
            raise ValueError("login and password go together; set both or neither")
        return self


class EgressConfig(Section):
    """`egress`: what sandboxes may reach, and the resolvers and CAs that the gateway uses."""

    open_cidrs: Annotated[list[OpenRange], Field(max_length=40)] = []
    closed: Annotated[list[ClosedEntry], Field(max_length=100)] = []
    public_nameservers: Annotated[list[IPv4Address], Field(max_length=4)] = []
    ca_certificates: Certificates | None = None


class MonitoringConfig(Section):
    """`monitoring`: where traces go, and where alerts link to."""

    otlp_endpoint: ServerUrl | None = None
    runbooks_url: RunbooksUrl | None = None


class PlatformConfig(Section):
    """The settings that every kind of stack has."""

    memory_overcommit: Annotated[float, Field(ge=1, le=4)] = 1.0
    pools: Pools | None = None
    templates: Annotated[dict[Name, TemplateConfig], Field(max_length=_MAX_TEMPLATES)] = {}
    private_registries: Annotated[list[Registry], Field(max_length=40)] = []
    egress: EgressConfig = EgressConfig()
    monitoring: MonitoringConfig = MonitoringConfig()
    smoke_url: SmokeUrl = "https://example.com/"
    tuning: dict[str, int | float] = {}

    def find_conflicts(self) -> Iterator[tuple[str, str]]:
        """Yield a key and a message for each setting that is wrong because of other settings."""
        if (size := len(self.pools_json or "")) > _MAX_POOLS_BYTES:
            yield (
                "pools",
                (
                    f"the pools take {size} bytes, and the limit is {_MAX_POOLS_BYTES}. "
                    "Use fewer schedules, or create some pools with `fireyard pool`."
                ),
            )

    @property
    def pools_json(self) -> str | None:
        """Return the value of FIREYARD_POOLS, or None if the stack does not set `pools`."""
        if self.pools is None:
            return None
        pools = {name: pool.model_dump(exclude_unset=True) for name, pool in self.pools.items()}
        return json.dumps(pools, sort_keys=True)

    @property
    def keeps_default_vm_warm(self) -> bool:
        """Return whether some pool always has standby VMs of the default template and size."""
        pools = DEFAULT_POOLS if self.pools is None else self.pools
        source_fields = {"template", "checkpoint", "vcpus", "memory_mib", "disk_mib"}
        return any(
            pool.min_size and not pool.model_dump(include=source_fields, exclude_defaults=True)
            for pool in pools.values()
        )

    def tuning_for(self, component: type[Settings]) -> dict[str, str]:
        """Return the entries of `tuning` that a component reads, as environment variables."""
        return {
            f"FIREYARD_{name.upper()}": str(self.tuning[to_camel(name)])
            for name in component.model_fields
            if to_camel(name) in self.tuning
        }
