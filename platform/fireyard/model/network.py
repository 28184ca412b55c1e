"""A sandbox's network policy, and the record of what came of it."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fireyard.model import limits
from fireyard.model.destinations import PRESETS, parse_destination, trim
from fireyard.model.fields import Model, Request

Mode = Literal["none", "allowlist", "internet"]


def _normalise_entry(text: str) -> str:
    if (preset := trim(text).lower()) in PRESETS:
        return preset
    destination = parse_destination(text)
    if isinstance(destination.host, str) and "." not in destination.host:
        presets = ", ".join(PRESETS)
        raise ValueError(f"{text!r} is neither a full host name nor a preset ({presets})")
    return str(destination)


Entries = Annotated[
    list[Annotated[str, AfterValidator(_normalise_entry)]],
    Field(max_length=limits.POLICY_ENTRIES),
    AfterValidator(lambda entries: list(dict.fromkeys(entries))),
]


class NetworkPolicy(Model):
    mode: Mode = "none"
    allow: list[str] = []
    deny: list[str] = []


class SetNetwork(Request):
    """An entry is a preset; or a name, `*.wildcard`, address or CIDR, perhaps with `:port`."""

    mode: Mode = "allowlist"
    allow: Entries = []
    deny: Entries = Field([], description="These win over `allow`, and over the mode `internet`.")

    @model_validator(mode="after")
    def _allow_needs_a_network(self) -> Self:
        if self.mode == "none" and self.allow:
            raise ValueError("the mode `none` allows nothing. For these entries, use `allowlist`")
        return self

    @property
    def policy(self) -> NetworkPolicy:
        return NetworkPolicy(mode=self.mode, allow=self.allow, deny=self.deny)


class SetOrganisationNetwork(Request):
    """Null removes one. A field that is left out stays as it is."""

    default: SetNetwork | None = Field(None, description="For sandboxes that name no network.")
    ceiling: SetNetwork | None = Field(None, description="The most that any sandbox may reach.")


class EgressDecision(Model):
    at: datetime
    is_allowed: bool
    protocol: str = Field(description="`dns`, `tcp`, `tls`, `http` or `https`.")
    host: str
    port: int | None = None
    method: str | None = None
    path: str | None = Field(None, description="Its first 256 characters, without the query.")
    rule: str = Field(description="The rule that applied.")
    credentials: list[str] = Field([], description="The names of those that were added.")
    count: int = Field(1, description="How many times it happened, within one heartbeat.")
