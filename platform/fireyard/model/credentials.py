"""Credentials: values that the gateway adds to a sandbox's requests, and that it never sees."""

import re
from datetime import datetime
from typing import Annotated, Literal, Self
from urllib.parse import unquote

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fireyard.model import limits
from fireyard.model.destinations import Destination, parse_destination, trim
from fireyard.model.fields import Model, Name, Request, byte_length, within_bytes

VALUE_MARK = "{value}"
Scope = Literal["organisation", "project", "sandbox"]

_HTTPS_PORT = 443
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_FRAMING_HEADERS = re.compile(
    "host|connection|content-length|transfer-encoding|te|trailer|upgrade|expect|keep-alive"
    "|accept-encoding|proxy-.*"
)


def check_value(text: str) -> str:
    value = trim(text)
    within_bytes(byte_length(value), limits.CREDENTIAL_BYTES)
    if len(value) < limits.MIN_CREDENTIAL_CHARACTERS:
        raise ValueError(f"must have at least {limits.MIN_CREDENTIAL_CHARACTERS} characters")
    if _CONTROL_CHARACTER.search(value):
        raise ValueError("must be one line of text, because it is sent in a header")
    return value


def covers_port(host: Destination, port: int) -> bool:
    """Whether a credential for `host` is sent on this port."""
    return port in (host.ports or [_HTTPS_PORT])


def _check_host(text: str) -> str:
    destination = parse_destination(text)
    if not isinstance(destination.host, str):
        raise ValueError("give a name. A credential is sent only to a host that proves its name")
    if "." not in destination.host.removeprefix("*."):
        raise ValueError(f"{text!r} is too wide. Give a full name, like api.example.com")
    return str(destination)


def _check_path_prefix(path: str) -> str:
    if not re.fullmatch(r"/[!-~]*", path) or re.search(r"[?#*]", path) or _may_climb(path):
        raise ValueError("write a path like /v1/files, percent-encoded, with no query or wildcard")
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
    """A secret in AWS Secrets Manager, read at each use."""

    id: Annotated[str, _short(r"^[A-Za-z0-9/_+=.@:-]+$")] = Field(description="Its name or ARN.")
    key: Annotated[str, _short(r"^[ -~]+$")] | None = Field(
        None, description="The member to take, if the secret is a JSON object."
    )


class _Source(Request):
    value: Value | None = Field(None, repr=False, json_schema_extra={"writeOnly": True})
    secret: SecretReference | None = None

    @model_validator(mode="after")
    def _not_both(self) -> Self:
        if self.value and self.secret:
            raise ValueError("give `value` or `secret`, not both")
        return self


class CreateCredential(_Source):
    name: Name
    scope: Scope | None = Field(
        None, description="By default `sandbox` if one is named, and otherwise `project`."
    )
    project: Name | None = Field(None, description="For admins; otherwise the key's own.")
    sandbox: Name | None = None
    hosts: Annotated[
        list[Annotated[str, AfterValidator(_check_host)]],
        Field(min_length=1, max_length=limits.CREDENTIAL_HOSTS),
    ]
    path_prefix: Annotated[str, _short(""), AfterValidator(_check_path_prefix)] = "/"
    methods: Annotated[list[Method], Field(min_length=1, max_length=16)] | None = None
    header: Annotated[str, _short(r"^[A-Za-z0-9_-]+$"), AfterValidator(_check_header)] = (
        "Authorization"
    )
    format: Annotated[str, _short(r"^[ -~]+$"), AfterValidator(_check_format)] | None = Field(
        None, description="By default `Bearer {value}` in Authorization, and elsewhere `{value}`."
    )
    username: Annotated[str, _short(r"^[ -9;-~]*$")] | None = Field(
        None, description="Send the value as this user's password, by basic authentication."
    )
    env: Annotated[str, _short(r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = Field(
        None, description="A variable that holds a placeholder, for tools that insist on one."
    )
    uses_per_minute: UsesPerMinute = 600

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not (self.value or self.secret):
            raise ValueError("give `value`, or `secret` to read it from Secrets Manager")
        if self.format and self.username is not None:
            raise ValueError("give `format` or `username`, not both")
        if (self.effective_scope == "sandbox") != bool(self.sandbox):
            raise ValueError("the scope `sandbox` and the field `sandbox` go together")
        if self.project and self.effective_scope != "project":
            raise ValueError("`project` goes only with the scope `project`")
        return self

    @property
    def effective_scope(self) -> Scope:
        return self.scope or ("sandbox" if self.sandbox else "project")


class UpdateCredential(_Source):
    """Where a credential may go never changes, or it could be turned on a host that reads it."""

    uses_per_minute: UsesPerMinute | None = None


class Binding(Model):
    """The requests that a credential is for. It holds nothing secret."""

    id: str
    name: str
    hosts: list[str]
    path_prefix: str
    methods: list[str] | None = Field(description="Null means any.")
    header: str

    def is_for_host(self, name: str, port: int) -> bool:
        return any(
            host.holds(name) and covers_port(host, port)
            for host in map(parse_destination, self.hosts)
        )

    def is_for(self, name: str, port: int, method: str, path: str) -> bool:
        prefix = self.path_prefix.rstrip("/")
        return (
            self.is_for_host(name, port)
            and (method in self.methods if self.methods else method != "TRACE")  # TRACE echoes.
            and (not prefix or (f"{path}/".startswith(f"{prefix}/") and not _may_climb(path)))
        )


class CredentialInfo(Binding):
    scope: Scope
    project: str | None
    sandbox: str | None
    format: str | None
    username: str | None
    env: str | None
    secret_id: str | None = Field(description="Set if the value is in Secrets Manager.")
    secret_key: str | None
    uses_per_minute: int
    is_rule: bool = Field(False, description="It was given as a network rule of E2B's API.")
    version: int = Field(description="It rises with each rotation.")
    created_at: datetime
    revoked_at: datetime | None


class CredentialUse(Model):
    at: datetime
    sandbox: str
    version: int
    host: str
    port: int
    method: str
    path: str = Field(description="Its first 256 characters, without the query.")
    outcome: str = Field(
        description="`added`, `rate_limited`, `unreadable`; or `withheld`, if another one failed."
    )


def _may_climb(path: str) -> bool:
    """Whether any server, however it decodes a path, could find `..` in this one."""
    for _ in range(3):
        path = unquote(path)
    segments = re.split(r"[/\\;?#\x00]", path)
    return "%" in path or any(re.fullmatch(r"\s*\.\s*\.[.\s]*", part) for part in segments)
