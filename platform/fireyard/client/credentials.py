"""Credentials: secrets that the gateway adds to sandboxes' requests."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import TypedDict, Unpack

from fireyard.client.transport import Call, Transport, segment
from fireyard.model.credentials import CredentialInfo, CredentialUse, Scope

_PATH = "/v1/credentials"


class CredentialChanges(TypedDict, total=False):
    """The parts of a credential that can be changed later."""

    value: str | None
    """The secret itself. Give either `value` or `secret`."""
    secret: Mapping[str, str | None] | None
    """A secret in AWS Secrets Manager, as `{"id": NAME_OR_ARN, "key": JSON_MEMBER}`. `key` is
    optional.
    """
    uses_per_minute: int
    """The rate limit, for all sandboxes together. A new credential's default is 600."""


class CredentialOptions(CredentialChanges, total=False):
    """The settings of a new credential."""

    scope: Scope | None
    """Which sandboxes may use it. The default is `sandbox` if one is named, or `project`."""
    project: str | None
    """The project, for the scope `project`. Only an admin may name another project."""
    sandbox: str | None
    """The id of the only sandbox that may use the credential."""
    path_prefix: str
    """Send the credential only for paths under this prefix. The default is `/`."""
    methods: Sequence[str] | None
    """Send the credential only with these methods. The default is all but TRACE."""
    header: str
    """The header that carries the value. The default is `Authorization`."""
    format: str | None
    """The header's content, such as `token {value}`. The default is `Bearer {value}` in
    Authorization, and `{value}` in any other header.
    """
    username: str | None
    """Send the value as this user's password, by basic authentication."""
    env: str | None
    """A variable to set to a placeholder in the sandbox, for tools that require a token."""


class AsyncCredentials:
    """Secrets that the gateway adds to sandboxes' HTTPS requests. Use `Client.credentials`.

    Neither a sandbox nor an API call can read a value back. A method that takes `credential_id`
    raises `NotFoundError` if the key cannot see that credential.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def create(
        self, name: str, *, hosts: Sequence[str], **options: Unpack[CredentialOptions]
    ) -> CredentialInfo:
        """Store a credential, to be sent to `hosts`, which are names or wildcards.

        Give either `value` or `secret`. A sandbox's network policy must also allow the host.

        Raises `ConflictError` if the scope already has a credential with this name.
        """
        call = Call("POST", _PATH, json={"name": name, "hosts": hosts, **options})
        return await self._transport.fetch(CredentialInfo, call)

    def list(self, *, revoked: bool = False) -> AsyncGenerator[CredentialInfo, None]:
        """Yield the credentials that the key can see, with revoked credentials if `revoked`."""
        return self._transport.each(CredentialInfo, _PATH, revoked=revoked)

    async def get(self, credential_id: str) -> CredentialInfo:
        """Return a credential's settings, without its value."""
        return await self._transport.fetch(CredentialInfo, Call("GET", _path_of(credential_id)))

    async def update(
        self, credential_id: str, **changes: Unpack[CredentialChanges]
    ) -> CredentialInfo:
        """Rotate a credential's value, or change its rate limit.

        The next request from any sandbox uses the new value.
        """
        call = Call("PATCH", _path_of(credential_id), json=changes)
        return await self._transport.fetch(CredentialInfo, call)

    async def revoke(self, credential_id: str) -> None:
        """Erase a credential's value permanently, and close the connections that have used it."""
        await self._transport.send(Call("DELETE", _path_of(credential_id)))

    def uses(self, credential_id: str) -> AsyncGenerator[CredentialUse, None]:
        """Yield the record of each use of a credential, newest first."""
        return self._transport.each(CredentialUse, f"{_path_of(credential_id)}/uses")


def _path_of(credential_id: str) -> str:
    return f"{_PATH}/{segment(credential_id)}"
