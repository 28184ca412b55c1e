"""Historical records: sandbox events, the audit log, usage and demand."""

from datetime import datetime

from pydantic import Field

from fireyard.model.fields import Model


class SandboxEvent(Model):
    """One event in a sandbox's history."""

    at: datetime
    kind: str = Field(description="Such as `created`, `suspended`, `moved` or `failed`.")
    detail: str
    phases: dict[str, float] | None = Field(
        None, description="On the `created` event of a slow create: the seconds of each phase."
    )


class FeedEvent(Model):
    """One event in the feed of all sandboxes' events."""

    cursor: str = Field(description="Pass this as `cursor` to get the events after this event.")
    at: datetime
    sandbox: str = Field(description="The sandbox's id.")
    organisation: str
    project: str
    kind: str = Field(description="The same kinds as in a sandbox's own history.")
    detail: str


class FeedPosition(Model):
    """How far an event stream has got."""

    cursor: str


class AuditEntry(Model):
    """One change that was requested through the API, and the key that requested it."""

    at: datetime
    key_id: str
    key_name: str
    organisation: str = Field(description="The organisation that the key belongs to.")
    request_id: str
    action: str = Field(description="The route's `operationId`.")
    path: str
    body: str | None = Field(
        description="The request's body. Null for routes whose body could contain a secret."
    )
    outcome: str = Field(
        description="`done`, an error code, or `unknown` if the request has not finished."
    )


class Usage(Model):
    """An organisation's usage over a period.

    A sandbox counts at its full size while it is creating, running or paused, as for quotas.
    """

    organisation: str
    since: datetime = Field(description="The requested start, rounded up to a whole minute.")
    until: datetime = Field(
        description="The requested end, rounded up to a whole minute, but no later than now."
    )
    starts: int = Field(
        description="The number of creates, fork children, and resumes of suspended sandboxes."
    )
    sandbox_hours: float
    vcpu_hours: float
    memory_gib_hours: float
    stored_gib_hours: float


class Demand(Model):
    """What all organisations' creating, running and paused sandboxes reserved at one moment."""

    time: datetime
    sandboxes: int
    memory_mib: int
