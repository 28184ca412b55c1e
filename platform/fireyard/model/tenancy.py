"""Organisations, projects, API keys and quotas."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from fireyard.model.fields import Label, Model, Name, Reason, Request, text_within
from fireyard.model.network import NetworkPolicy
from fireyard.model.sandboxes import MachineSize

OPERATOR_ORGANISATION = "default"
DEFAULT_PROJECT = "default"

_PASTED_KEY_BYTES = 1024

Role = Literal["admin", "user"]
QuotaLimit = Annotated[int, Field(ge=0, le=2**31 - 1)]


class Quota(Request):
    """An organisation's limits. Null means no limit. In an update, omitted fields are kept.

    Sandboxes count while they are creating, running or paused.
    """

    max_sandboxes: QuotaLimit | None = None
    max_vcpus: QuotaLimit | None = None
    max_memory_mib: QuotaLimit | None = None
    max_stored_mib: QuotaLimit | None = Field(
        None,
        description="The limit on stored snapshots, volumes, templates, cached build steps and "
        "uploads.",
    )
    requests_per_second: Annotated[QuotaLimit, Field(ge=1)] | None = Field(
        None, description="The rate limit, for all the organisation's keys together."
    )


class CreateOrganisation(Quota):
    """A request to create an organisation, with a project named `default`."""

    name: Name


class SuspendOrganisation(Request):
    """A request to lock an organisation out."""

    reason: Reason = Field(description="Why. The organisation's users can read the reason.")


class Suspension(Model):
    """When and why an operator locked an organisation out."""

    at: datetime
    reason: str


class Organisation(Model):
    """A tenant, with its quota and current usage. A limit that is null is not enforced."""

    name: str
    is_operator: bool = Field(
        description="Whether this organisation's admins are the platform's operators."
    )
    max_sandboxes: int | None
    max_vcpus: int | None
    max_memory_mib: int | None
    max_stored_mib: int | None
    requests_per_second: int | None
    network_default: NetworkPolicy | None = Field(
        description="The policy of sandboxes that are created without a policy."
    )
    network_ceiling: NetworkPolicy | None = Field(
        description="The maximum network policy: no sandbox may reach more than this."
    )
    used_sandboxes: int
    used_vcpus: int
    used_memory_mib: int
    used_stored_bytes: int
    created_at: datetime

    def can_ever_fit(self, sizes: list[MachineSize]) -> bool:
        """Return whether these sandboxes would fit the quota if the organisation had no others."""
        needs = (
            (len(sizes), self.max_sandboxes),
            (sum(size.vcpus for size in sizes), self.max_vcpus),
            (sum(size.memory_mib for size in sizes), self.max_memory_mib),
        )
        return all(most is None or needed <= most for needed, most in needs)

    suspension: Suspension | None = Field(
        None, description="Set while the organisation is suspended."
    )


class CreateProject(Request):
    """A request to create a project."""

    name: Name
    organisation: Name | None = Field(
        None,
        description="The default is the caller's organisation. Only an operator may name another.",
    )


class Project(Model):
    """A group of sandboxes, templates, volumes and API keys within an organisation."""

    name: str
    organisation: str
    created_at: datetime


class CreateKey(Request):
    """A request to create an API key."""

    name: Label = Field(description="A label for people.")
    role: Role = Field(
        "user",
        description="A `user` key acts on its project. An `admin` key acts on its whole "
        "organisation.",
    )
    can_approve: bool = Field(
        False,
        description="Let a `user` key answer its project's approvals, apart from those of "
        "sandboxes that the key created. An `admin` key always can.",
    )
    project: Name = DEFAULT_PROJECT
    organisation: Name | None = Field(
        None,
        description="The default is the caller's organisation. Only an operator may name another.",
    )


class NameKey(Request):
    """A request that names an API key, which must not appear in a URL."""

    key: Annotated[str, AfterValidator(text_within(_PASTED_KEY_BYTES))] = Field(
        repr=False, description="A key's id, or the key itself."
    )


class ApiKey(Model):
    """An API key's record, without the key itself."""

    id: str
    name: str
    role: str = Field(description="`user` or `admin`.")
    can_approve: bool = Field(False, description="Whether a `user` key may answer approvals.")
    project: str
    organisation: str
    hint: str = Field(description="The key's last four characters.")
    created_at: datetime
    revoked_at: datetime | None


class Identity(ApiKey):
    """The API key that made the request."""

    is_operator: bool = Field(
        False, description="Whether the key may manage the fleet and every organisation."
    )


class NewApiKey(ApiKey):
    """An API key that was just created."""

    key: str = Field(
        description="The key itself. It is returned only once, because only its hash is stored."
    )
