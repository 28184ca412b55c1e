from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from fireyard.model.fields import Label, Model, Name, Request, text_within
from fireyard.model.network import NetworkPolicy

OPERATOR_ORGANISATION = "default"
DEFAULT_PROJECT = "default"

_PASTED_KEY_BYTES = 1024

Role = Literal["admin", "user"]
Ceiling = Annotated[int, Field(ge=0, le=2**31 - 1)]


class Quota(Request):
    """Null means no limit. An update leaves the fields that it does not name as they are."""

    max_sandboxes: Ceiling | None = None
    max_vcpus: Ceiling | None = None
    max_memory_mib: Ceiling | None = None
    max_stored_mib: Ceiling | None = None
    requests_per_second: Annotated[Ceiling, Field(ge=1)] | None = None


class CreateOrganisation(Quota):
    name: Name


class Organisation(Model):
    name: str
    is_operator: bool = Field(description="Whether its admins run the platform.")
    max_sandboxes: int | None
    max_vcpus: int | None
    max_memory_mib: int | None
    max_stored_mib: int | None
    requests_per_second: int | None
    network_default: NetworkPolicy | None
    network_ceiling: NetworkPolicy | None
    used_sandboxes: int
    used_vcpus: int
    used_memory_mib: int
    used_stored_bytes: int
    created_at: datetime


class CreateProject(Request):
    name: Name
    organisation: Name | None = Field(None, description="For operators; otherwise the caller's.")


class Project(Model):
    name: str
    organisation: str
    created_at: datetime


class CreateKey(Request):
    name: Label
    role: Role = "user"
    project: Name = DEFAULT_PROJECT
    organisation: Name | None = Field(None, description="For operators; otherwise the caller's.")


class RevokeKey(Request):
    key: Annotated[str, AfterValidator(text_within(_PASTED_KEY_BYTES))] = Field(
        repr=False, description="A key's id, or the key itself."
    )


class ApiKey(Model):
    id: str
    name: str
    role: str
    project: str
    organisation: str
    hint: str = Field(description="The key's last four characters.")
    created_at: datetime
    revoked_at: datetime | None


class Identity(ApiKey):
    is_operator: bool = Field(False, description="Whether it may steer the whole platform.")


class NewApiKey(ApiKey):
    key: str = Field(description="Shown once. Only its hash is kept.")
