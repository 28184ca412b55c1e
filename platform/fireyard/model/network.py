"""Network policies, and the record of what the gateway allowed and denied."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fireyard.model import limits
from fireyard.model.fields import Model, Request
from fireyard.model.policy_entries import expand, expand_passthrough, normalise_entry

Mode = Literal["none", "allowlist", "internet"]
DEFAULT_ASK_SECONDS = 300
RECORDED_CHARACTERS = 256
"""How much of a host, a method or a path an egress decision keeps."""

_MODE = (
    "`none` allows nothing, `allowlist` allows the policy's entries, and `internet` allows every "
    "public address."
)
_DENY = "Entries to deny, even if another list or the mode `internet` covers them."
_ASK = "Entries whose requests are held until a person allows them, even if `allow` covers them."
_ASK_SECONDS = "How long a held request waits for an answer before it is denied."
_PASSTHROUGH = (
    "Names to allow with their own TLS, for clients that pin certificates or use mutual TLS. No "
    "credential or rule for requests can apply to these names. The default port is 443."
)

Entries = Annotated[
    list[Annotated[str, AfterValidator(normalise_entry)]],
    Field(max_length=limits.POLICY_ENTRIES),
    AfterValidator(lambda entries: list(dict.fromkeys(entries))),
]


class NetworkPolicy(Model):
    """The destinations that a sandbox may connect to, and the requests that it may send."""

    mode: Mode = Field("none", description=_MODE)
    allow: list[str] = []
    deny: list[str] = Field([], description=_DENY)
    ask: list[str] = Field([], description=_ASK)
    ask_seconds: int = Field(DEFAULT_ASK_SECONDS, description=_ASK_SECONDS)
    passthrough: list[str] = Field([], description=_PASSTHROUGH)

    @property
    def needs_new_gateway(self) -> bool:
        """Whether release 0.1.0 would misread the policy, or would ignore a part of the policy."""
        entries = [*self.allow, *self.deny]
        has_requests = any(entry.is_for_requests for entry in expand(entries))
        return bool(self.ask or self.passthrough or has_requests or "huggingface" in entries)


class SetNetwork(Request):
    """A network policy to apply.

    An entry is a host name, a `*.wildcard`, an address or a CIDR range, each with an optional
    `:port` or `:first-last`. A name can also have methods and a path prefix, as in
    `GET,HEAD api.example.com/v1`. An entry can also be a preset, such as `pypi` or `github:read`.
    """

    mode: Mode = Field("allowlist", description=_MODE)
    allow: Entries = Field(
        [],
        description="Entries to allow. A name with no port allows HTTP on ports 80 and 443. A name "
        "with a port allows any protocol.",
    )
    deny: Entries = Field([], description=_DENY)
    ask: Entries = Field([], description=_ASK)
    ask_seconds: Annotated[int, Field(ge=1, le=limits.APPROVAL_SECONDS)] = Field(
        DEFAULT_ASK_SECONDS, description=_ASK_SECONDS
    )
    passthrough: Entries = Field([], description=_PASSTHROUGH)

    @model_validator(mode="after")
    def _check_mode_permits_entries(self) -> Self:
        if self.mode == "none" and (self.allow or self.ask or self.passthrough):
            raise ValueError("the mode `none` allows nothing. For these entries, use `allowlist`")
        return self

    @model_validator(mode="after")
    def _check_enforceable(self) -> Self:
        for entry in expand([*self.ask, *self.passthrough]):
            if not entry.is_name:
                raise ValueError(
                    f"{entry.written!r} is an address, whose traffic is never inspected. In `ask` "
                    "and `passthrough`, write the host's name"
                )
        inspected = [it for it in expand([*self.allow, *self.deny]) if it.is_for_requests]
        inspected += expand(self.ask)
        for passed in expand_passthrough(self.passthrough):
            if passed.is_for_requests:
                host = passed.destination.host
                raise ValueError(f"`passthrough` takes no methods or paths. Write {host!r}")
            for entry in inspected:
                if passed.destination.meets(entry.destination, entry.denied_ports):
                    raise ValueError(
                        f"{entry.written!r} needs to see requests, but TLS to {passed.written!r} "
                        "would pass through unread. Remove one of them, or give them other ports"
                    )
        return self

    @property
    def policy(self) -> NetworkPolicy:
        """The validated policy, as it is stored."""
        return NetworkPolicy(**vars(self))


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
