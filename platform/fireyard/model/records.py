"""What is kept of the past: each sandbox's events, the audit log, and usage."""

from datetime import datetime

from pydantic import Field

from fireyard.model.fields import Model


class SandboxEvent(Model):
    at: datetime
    kind: str = Field(description="Such as `created`, `suspended`, `moved` or `failed`.")
    detail: str


class AuditEntry(Model):
    at: datetime
    key_id: str
    key_name: str
    organisation: str = Field(description="That of the key.")
    request_id: str
    action: str = Field(description="The route's `operationId`.")
    path: str
    body: str | None = Field(description="Null where it could hold a secret.")
    outcome: str = Field(description="`done`, an error's code, or `unknown` until it has ended.")


class Usage(Model):
    """A sandbox counts while it is creating, running or paused, as it does for quotas."""

    organisation: str
    since: datetime = Field(description="The time asked for, moved forward to a whole minute.")
    until: datetime
    starts: int = Field(description="Creates, children of forks, and resumes from suspension.")
    sandbox_hours: float
    vcpu_hours: float
    memory_gib_hours: float
    stored_gib_hours: float
