"""Credentials: secrets that the gateway adds to a sandbox's requests, unseen by the sandbox."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fireyard.model import limits
from fireyard.model.destinations import Destination, parse_destination, trim
from fireyard.model.fields import Model, Name, Request, byte_length, within_bytes
from fireyard.model.request_paths import RequestPath, parse_prefix, split_prefix

VALUE_MARK = "{value}"
Scope = Literal["organisation", "project", "sandbox"]

_HTTPS_PORT = 443
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_FRAMING_HEADERS = re.compile(
    "host|connection|content-length|transfer-encoding|te|trailer|upgrade|expect|keep-alive"
    "|accept-encoding|proxy-.*"
)


def check_value(text: str) -> str:
    """Return a credential's value, trimmed. Raise ValueError if a header cannot carry it."""
    value = trim(text)
    within_bytes(byte_length(value), limits.CREDENTIAL_BYTES)
    if len(value) < limits.MIN_CREDENTIAL_CHARACTERS:
        raise ValueError(f"must have at least {limits.MIN_CREDENTIAL_CHARACTERS} characters")
    if _CONTROL_CHARACTER.search(value):
        raise ValueError("must be one line of text, because it is sent in a header")
    return value


def ports_of(host: Destination) -> Sequence[int]:
    """Return the ports on which a credential for `host` is sent. The default port is 443."""
    return host.ports or [_HTTPS_PORT]


def _check_host(text: str) -> str:
    destination = parse_destination(text)
    if not isinstance(destination.host, str):
        raise ValueError(
            "give a name, not an address. A credential is sent only to a host whose TLS "
            "certificate proves its name"
        )
    if "." not in destination.host.removeprefix("*."):
        raise ValueError(f"{text!r} is too wide. Give a full name, like api.example.com")
    return str(destination)


def _check_path_prefix(path: str) -> str:
    parse_prefix(path)
    return path


def _check_header(name: str) -> str:
    if _FRAMING_HEADERS.fullmatch(name.lower()):
        raise ValueError(f"{name} belongs to HTTP itself, and cannot carry a credential")
    return name


def _check_format(text: str) -> str:
    if text.count(VALUE_MARK) != 1:
        raise ValueError(f"write {VALUE_MARK} once, as in `Bearer {VALUE_MARK}`")
    return text.strip()


def _short(pattern: str) -> object:
    return Field(pattern=pattern, max_length=limits.CREDENTIAL_FIELD_CHARACTERS)


Value = Annotated[str, AfterValidator(check_value)]
Method = Annotated[
    Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"],
    BeforeValidator(lambda method: method.upper() if isinstance(method, str) else method),
]
UsesPerMinute = Annotated[int, Field(ge=1, le=limits.CREDENTIAL_USES_PER_MINUTE)]


class SecretReference(Request):
    """A secret in AWS Secrets Manager, which is read each time the credential is used."""

    id: Annotated[str, _short(r"^[A-Za-z0-9/_+=.@:-]+$")] = Field(
        description="The secret's name or ARN."
    )
    key: Annotated[str, _short(r"^[ -~]+$")] | None = Field(
        None, description="The member to use, if the secret is a JSON object."
    )


class _Source(Request):
    value: Value | None = Field(
        None,
        repr=False,
        json_schema_extra={"writeOnly": True},
        description="The secret itself. No API call returns the value.",
    )
    secret: SecretReference | None = Field(
        None, description="Where to read the value from, instead of `value`."
    )

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if self.value and self.secret:
            raise ValueError("give `value` or `secret`, not both")
        return self


class CreateCredential(_Source):
    """A request to store a credential. Set either `value` or `secret`."""

    name: Name
    scope: Scope | None = Field(
        None,
        description="Which sandboxes may use the credential. The default is `sandbox` if the field "
        "`sandbox` is set, and otherwise `project`.",
    )
    project: Name | None = Field(
        None,
        description="The project, for the scope `project`. The default is the API key's project. "
        "Only an admin may name another.",
    )
    sandbox: Name | None = Field(None, description="The sandbox's id, for the scope `sandbox`.")
    hosts: Annotated[
        list[Annotated[str, AfterValidator(_check_host)]],
        Field(min_length=1, max_length=limits.CREDENTIAL_HOSTS),
    ] = Field(
        description="The host names or wildcards to send the credential to, on port 443 unless an "
        "entry has `:port`."
    )
    path_prefix: Annotated[str, _short(""), AfterValidator(_check_path_prefix)] = Field(
        "/", description="Send the credential only for paths under this prefix."
    )
    methods: Annotated[list[Method], Field(min_length=1, max_length=16)] | None = Field(
        None,
        description="Send the credential only with these methods. The default is all but TRACE.",
    )
    header: Annotated[str, _short(r"^[A-Za-z0-9_-]+$"), AfterValidator(_check_header)] = Field(
        "Authorization", description="The header that carries the value."
    )
    format: Annotated[str, _short(r"^[ -~]+$"), AfterValidator(_check_format)] | None = Field(
        None,
        description="The header's content, with `{value}` for the secret. The default is `Bearer "
        "{value}` in Authorization, and `{value}` in any other header.",
    )
    username: Annotated[str, _short(r"^[ -9;-~]*$")] | None = Field(
        None, description="Send the value as this user's password, by basic authentication."
    )
    env: Annotated[str, _short(r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = Field(
        None,
        description="An environment variable to set to a placeholder in the sandbox, for tools "
        "that require a token to be set.",
    )
    uses_per_minute: UsesPerMinute = Field(
        600, description="The rate limit, for all sandboxes together."
    )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not (self.value or self.secret):
            raise ValueError("give `value`, or `secret` to read it from Secrets Manager")
        if self.format and self.username is not None:
            raise ValueError("give `format` or `username`, not both")
        if (self.effective_scope == "sandbox") != bool(self.sandbox):
            raise ValueError(
                "the scope `sandbox` and the field `sandbox` go together; give both or neither"
            )
        if self.project and self.effective_scope != "project":
            raise ValueError("the field `project` is allowed only with the scope `project`")
        return self

    @property
    def effective_scope(self) -> Scope:
        """The scope, with its default applied."""
        return self.scope or ("sandbox" if self.sandbox else "project")


class UpdateCredential(_Source):
    """A request to rotate a credential's value or change its rate limit.

    The hosts cannot change, because the value could then be sent to a host that reveals it.
    """

    uses_per_minute: UsesPerMinute | None = None


class Binding(Model):
    """The rules for which requests get a credential. A binding contains no secret."""

    id: str
    name: str
    hosts: list[str] = Field(
        description="The host names or wildcards that the credential is sent to."
    )
    path_prefix: str
    methods: list[str] | None = Field(
        description="The methods that get the credential. Null means all but TRACE."
    )
    header: str = Field(description="The header that carries the value.")

    def is_for_host(self, name: str, port: int) -> bool:
        """Return whether the credential may be sent to this host and port."""
        return any(
            host.holds(name) and port in ports_of(host)
            for host in map(parse_destination, self.hosts)
        )

    def is_for(self, name: str, port: int, method: str, path: str) -> bool:
        """Return whether this request gets the credential."""
        return (
            self.is_for_host(name, port)
            and (method in self.methods if self.methods else method != "TRACE")  # TRACE echoes.
            and RequestPath(path).is_under(split_prefix(self.path_prefix))
        )


class CredentialInfo(Binding):
    """A stored credential, without its value."""

    scope: Scope = Field(description="Which sandboxes may use the credential.")
    project: str | None
    sandbox: str | None
    format: str | None = Field(description="The header's content, with `{value}` for the secret.")
    username: str | None = Field(
        description="The user name, if the value is sent by basic authentication."
    )
    env: str | None = Field(description="The variable that holds a placeholder in the sandbox.")
    secret_id: str | None = Field(
        description="The secret's name or ARN, if the value is in AWS Secrets Manager."
    )
    secret_key: str | None = Field(
        description="The member of that secret's JSON object that holds the value."
    )
    uses_per_minute: int
    is_rule: bool = Field(
        False, description="Whether the credential was created as a network rule through E2B's API."
    )
    version: int = Field(description="Increases each time the value is rotated.")
    created_at: datetime
    revoked_at: datetime | None


class CredentialUse(Model):
    """One request, or one image pull, that asked for a credential."""

    at: datetime
    sandbox: str = Field(description="The sandbox's id. Empty if the use was for pulling an image.")
    version: int = Field(description="The version of the credential's value at the time.")
    host: str
    port: int
    method: str
    path: str = Field(
        description="The first 256 characters of the request's path, without the query."
    )
    outcome: str = Field(
        description="`added`; `rate_limited`; `unreadable`; or `withheld`, if another credential "
        "for the same request failed."
    )
