"""Network policies, and the record of what the gateway allowed and denied."""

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
    """The destinations that a sandbox may connect to."""

    mode: Mode = Field(
        "none",
        description="`none` allows nothing, `allowlist` allows the entries of `allow`, and "
        "`internet` allows every public address.",
    )
    allow: list[str] = []
    deny: list[str] = Field(
        [],
        description="Entries that are denied, even if `allow` or the mode `internet` covers them.",
    )


class SetNetwork(Request):
    """A network policy to apply.

    An entry is a host name, a `*.wildcard`, an address or a CIDR range, each with an optional
    `:port` or `:first-last`. An entry can also be a preset: `debian`, `github`, `npm` or `pypi`.
    """

    mode: Mode = Field(
        "allowlist",
        description="`none` allows nothing, `allowlist` allows the entries of `allow`, and "
        "`internet` allows every public address.",
    )
    allow: Entries = Field(
        [], description="Entries to allow. A name with no port means ports 80 and 443."
    )
    deny: Entries = Field(
        [], description="Entries to deny, even if `allow` or the mode `internet` covers them."
    )

    @model_validator(mode="after")
    def _check_mode_permits_entries(self) -> Self:
        if self.mode == "none" and self.allow:
            raise ValueError("the mode `none` allows nothing. For these entries, use `allowlist`")
        return self

    @property
    def policy(self) -> NetworkPolicy:
        """The validated policy, as it is stored."""
        return NetworkPolicy(mode=self.mode, allow=self.allow, deny=self.deny)


class SetOrganisationNetwork(Request):
    """A change to an organisation's policies. Null removes a policy; omitting it keeps it."""

    default: SetNetwork | None = Field(
        None, description="The policy of sandboxes that are created without a policy."
    )
    ceiling: SetNetwork | None = Field(
        None, description="The maximum network policy: no sandbox may reach more than this."
    )


class EgressDecision(Model):
    """A DNS lookup, connection or request that the gateway allowed or denied."""

    at: datetime
    is_allowed: bool
    protocol: str = Field(description="`dns`, `tcp`, `tls`, `http` or `https`.")
    host: str
    port: int | None = None
    method: str | None = None
    path: str | None = Field(
        None, description="The first 256 characters of the request's path, without the query."
    )
    rule: str = Field(description="The rule that decided.")
    credentials: list[str] = Field(
        [], description="The names of the credentials that were added to the request."
    )
    count: int = Field(
        1, description="How many identical decisions, within one heartbeat, this entry stands for."
    )
