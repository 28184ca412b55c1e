"""Requests that a gateway holds until a person answers."""

from datetime import datetime
from typing import Literal, Self

from pydantic import Field, model_validator

from fireyard.model.fields import Model, Request

ApprovalStatus = Literal["pending", "allowed", "denied", "expired", "abandoned"]


class Approval(Model):
    """A request that matched a policy's `ask`. Nothing is sent unless the request is allowed."""

    id: str
    status: str = Field(
        description="`pending`, `allowed`, `denied`, `expired` if nobody answered in time, or "
        "`abandoned` if the sandbox stopped waiting or the gateway restarted."
    )
    sandbox: str = Field(description="The sandbox's id.")
    project: str
    method: str
    url: str = Field(description="A credential's value is shown as `[$NAME]`, here and in `body`.")
    headers: list[tuple[str, str]] = Field(
        description="The headers that will be sent. Values that usually hold a secret are masked."
    )
    credentials: list[str] = Field(description="The credentials that the gateway will add.")
    body: str = Field(description="The first 4 KiB of the body, as text.")
    body_bytes: int = Field(description="The size of the whole body, which the gateway holds.")
    body_sha256: str
    rule: str = Field(description="The rule that asked for the approval.")
    created_at: datetime
    expires_at: datetime
    answered_by: str | None = Field(description="The id of the API key that answered.")
    remember: bool = Field(description="Whether the answer was to allow such requests from now on.")


class AnswerApproval(Request):
    """A person's answer to a held request."""

    allow: bool
    remember: bool = Field(
        False,
        description="Also allow this sandbox's later requests with the same method, host and path, "
        "whatever their query and body.",
    )

    @model_validator(mode="after")
    def _check_remembers_only_allowances(self) -> Self:
        if self.remember and not self.allow:
            raise ValueError("`remember` needs `allow`. To always deny, add an entry to `deny`")
        return self
