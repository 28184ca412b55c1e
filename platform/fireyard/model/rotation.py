"""The platform's own keys and CAs: their status, and the request to rotate one."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from fireyard.model.fields import Model, Request

PlatformKey = Literal["link-authority", "guest-authority", "token-seed", "master-key"]
"""`link-authority` is the worker CA, and `guest-authority` is the egress CA."""
RotationStep = Literal["begin", "finish", "now"]


class RotateKey(Request):
    """A request to rotate one of the platform's keys or CAs."""

    step: RotationStep | None = Field(
        None,
        description="Only for `guest-authority`, the egress CA. `begin`, the default, makes guests "
        "trust a new CA as well as the old CA. `finish` switches to the new CA and "
        "drops the old CA. `now` does both at once.",
    )


class KeyInfo(Model):
    """One of the platform's keys or CAs."""

    name: str = Field(
        description="`link-authority` (the worker CA), `guest-authority` (the egress CA), "
        "`token-seed` or `master-key`."
    )
    fingerprint: str | None = Field(
        description="Identifies the key without revealing it. Null for a key in KMS."
    )
    next_fingerprint: str | None = Field(
        None, description="The new egress CA's fingerprint, between the steps `begin` and `finish`."
    )
    rotated_at: datetime | None = Field(description="Null if the key has never been rotated.")


class KeyStatus(Model):
    """The platform's keys and CAs, and how far the latest rotation has spread."""

    keys: list[KeyInfo]
    hosts_behind: list[str] = Field(description="The hosts that do not use the current CAs yet.")
    sandboxes_behind: int = Field(
        description="How many sandboxes' gateways have not received their current keys yet."
    )
