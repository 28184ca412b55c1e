"""The platform's own secrets, as an operator sees and replaces them."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from fireyard.model.fields import Model, Request

PlatformKey = Literal["link-authority", "guest-authority", "token-seed", "master-key"]
RotationStep = Literal["begin", "finish", "now"]


class RotateKey(Request):
    step: RotationStep | None = Field(
        None,
        description="Only for `guest-authority`. With `begin`, the default, guests trust a new one "
        "as well. With `finish` it is the only one. `now` does both at once.",
    )


class KeyInfo(Model):
    name: str
    fingerprint: str | None = Field(description="Null for a key in KMS. It gives nothing away.")
    next_fingerprint: str | None = Field(None, description="Set from `begin` until `finish`.")
    rotated_at: datetime | None = Field(description="Null if it is still the first.")


class KeyStatus(Model):
    keys: list[KeyInfo]
    hosts_behind: list[str] = Field(description="They have yet to take up the latest authorities.")
    sandboxes_behind: int = Field(description="Their gateways have yet to get their latest keys.")
