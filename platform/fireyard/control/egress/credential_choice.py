"""Pure functions that choose the credentials for a sandbox and for each of its requests."""

import base64
from collections.abc import Iterable

from fireyard.model.credentials import VALUE_MARK, CredentialInfo
from fireyard.model.gateway import CredentialHeader, CredentialRequest

_NEAREST_FIRST = ("sandbox", "project", "organisation")


def in_effect(in_scope: Iterable[CredentialInfo], names: list[str] | None) -> list[CredentialInfo]:
    """Return the sandbox's credentials, in order of precedence.

    If several have the same name, only the one with the narrowest scope counts, whichever hosts it
    is for.
    """
    by_name: dict[str, CredentialInfo] = {}
    for credential in sorted(in_scope, key=_precedence):
        if credential.scope == "sandbox" or names is None or credential.name in names:
            by_name.setdefault(credential.name, credential)
    return list(by_name.values())


def for_request(
    credentials: list[CredentialInfo], request: CredentialRequest
) -> list[CredentialInfo]:
    """Return the best matching credential for each header.

    Among header rules, only the rules for the best matching host count.
    """
    facts = (request.host, request.port, request.method, request.path)
    matching = [credential for credential in credentials if credential.is_for(*facts)]
    best_hosts = next((credential.hosts for credential in matching if credential.is_rule), None)
    by_header: dict[str, CredentialInfo] = {}
    for credential in matching:
        if not credential.is_rule or credential.hosts == best_hosts:
            by_header.setdefault(credential.header.lower(), credential)
    return list(by_header.values())


def placeholder(credential: CredentialInfo) -> str:
    """Return the text that stands in for a credential's value inside the guest."""
    return f"fireyard-placeholder-{credential.name}"


def placeholders(credentials: list[CredentialInfo]) -> dict[str, str]:
    """Return the environment variables that stand in for credentials inside the guest."""
    return {c.env: placeholder(c) for c in reversed(credentials) if c.env}


def as_header(credential: CredentialInfo, value: str) -> CredentialHeader:
    """Return the header that carries `value`, with the strings to mask in replies."""
    secrets = [value]
    if credential.username is not None:
        secrets.append(base64.b64encode(f"{credential.username}:{value}".encode()).decode())
        content = f"Basic {secrets[-1]}"
    elif credential.format:
        content = credential.format.replace(VALUE_MARK, value)
    else:
        content = f"Bearer {value}" if credential.header.lower() == "authorization" else value
    return CredentialHeader(
        id=credential.id,
        name=credential.name,
        header=credential.header,
        content=content,
        secrets=secrets,
    )


def _precedence(credential: CredentialInfo) -> tuple[int, int, str]:
    return _NEAREST_FIRST.index(credential.scope), -len(credential.path_prefix), credential.name
