"""E2B's header rules. Each header is stored as a credential, so the guest never sees its value."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, Field

from fireyard.control.http.e2b.common.wire import Body, invalid, translating
from fireyard.control.wiring import Services
from fireyard.model import limits
from fireyard.model.credentials import CreateCredential, CredentialInfo
from fireyard.model.errors import Code, NotFoundError, TooLargeError
from fireyard.model.fields import text_within
from fireyard.model.gateway import CredentialHeader
from fireyard.model.ids import new_id
from fireyard.store.database import Database
from fireyard.store.e2b import secrets
from fireyard.store.egress import credentials
from fireyard.store.egress.credentials import Encrypted, Owner
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

_REFERENCE = re.compile(r"\$\{e2b\.secrets\.([A-Za-z0-9_-]+)\}")
_MOST_REFERENCES = 8
_FOR_A_SECRET = re.compile(
    "auth|cookie|credential|jwt|key|pass|secret|session|signature|token", re.IGNORECASE
)
# These describe a request, and replies repeat their values for good reasons.
_DESCRIPTIVE = re.compile(
    "accept.*|content-.*|cache-control|origin|referer|user-agent|.*-(beta|version)", re.IGNORECASE
)
_WORD = re.compile(r"""[^\s,;="']+""")
_SECRET_WORD_CHARACTERS = 16


def _check_content(text: str) -> str:
    literal, references = _REFERENCE.subn("", text_within(limits.CREDENTIAL_BYTES)(text))
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ValueError("must be one line of text")
    if "${e2b." in literal:
        raise ValueError("Fireyard supports no reference but ${e2b.secrets.NAME}")
    if references > _MOST_REFERENCES:
        raise ValueError(f"may refer to at most {_MOST_REFERENCES} secrets")
    return text.strip()


class _Transform(Body):
    headers: dict[str, Annotated[str, AfterValidator(_check_content)]] = Field({}, repr=False)


class _Rule(Body):
    transform: _Transform = _Transform()


Rules = dict[str, list[_Rule]]


@dataclass(frozen=True)
class Header:
    """A header that the gateway adds to a sandbox's requests to `host`."""

    host: str
    name: str
    content: str


@dataclass(frozen=True)
class EncryptedHeader:
    """A header rule that is ready to store as a credential."""

    id: str
    binding: CreateCredential
    encrypted: Encrypted


def headers_of(rules: Rules) -> list[Header]:
    """Validate and flatten rules. If a host and header appear twice, the later rule wins."""
    found = {
        (host.lower(), name.lower()): Header(host, name, content)
        for host, listed in rules.items()
        for rule in listed
        for name, content in rule.transform.headers.items()
    }
    if len(found) > limits.CREDENTIALS_PER_SCOPE:
        raise invalid("network.rules", f"the limit is {limits.CREDENTIALS_PER_SCOPE} headers")
    for header in found.values():
        _binding(header, rank=0)
    return list(found.values())


async def read_headers(services: Services, sandbox: SandboxRow) -> list[Header]:
    """Return a sandbox's header rules, decrypted."""
    return [
        Header(rule.hosts[0], rule.header, await services.vault.decrypt(rule.id, rule.sealed))
        for rule in await credentials.list_rules(services.database, sandbox.id)
    ]


async def encrypt(services: Services, headers: list[Header]) -> list[EncryptedHeader]:
    """Encrypt header rules, and name them in order of precedence.

    The gateway prefers credentials by name, so exact hosts come first and then the longest
    wildcards.
    """
    ranked = sorted(headers, key=lambda header: (header.host.startswith("*"), -len(header.host)))
    encrypted = []
    for rank, header in enumerate(ranked):
        rule_id = new_id()
        content = await services.vault.encrypt(rule_id, header.content)
        encrypted.append(EncryptedHeader(rule_id, _binding(header, rank), content))
    return encrypted


async def replace(
    database: Database, sandbox: SandboxRow, headers: list[EncryptedHeader], key_id: str
) -> None:
    """Replace a sandbox's header rules, in a transaction that has already updated its row."""
    await credentials.revoke_rules(database, sandbox.id)
    owner = Owner(sandbox.id, sandbox.organisation_id, sandbox.project_id)
    for header in headers:
        binding = header.binding.model_copy(update={"sandbox": sandbox.id})
        if not await credentials.create(
            database, header.id, owner, binding, header.encrypted, key_id, is_rule=True
        ):
            most = f"{limits.CREDENTIALS_PER_SCOPE} credentials and headers"
            raise invalid("network.rules", f"a sandbox may have {most} in all")


async def fill_in(
    services: Services, project_id: str, rule: CredentialInfo, content: str
) -> CredentialHeader:
    """Return a rule's header, with the secrets that it refers to filled in."""
    values = {}
    for name in set(_REFERENCE.findall(content)):
        if (secret := await secrets.find(services.database, project_id, name)) is None:
            raise NotFoundError(Code.SECRET_UNREADABLE, f"There is no secret {name!r}.")
        values[name] = await services.vault.decrypt(secret.id, secret.sealed)
    filled = _REFERENCE.sub(lambda reference: values[reference[1]], content)
    if len(filled.encode()) > 2 * limits.CREDENTIAL_BYTES:
        raise TooLargeError(Code.SECRET_UNREADABLE, "With its secrets, the header is too long.")
    hidden = sorted({*values.values(), *secret_parts(rule.header, filled)})
    return CredentialHeader(
        id=rule.id, name=rule.name, header=rule.header, content=filled, secrets=hidden
    )


def secret_parts(header: str, content: str) -> set[str]:
    """Return the parts of a header to mask in responses. Short text such as `v1` is not masked."""
    parts = set()
    if is_for_a_secret := bool(_FOR_A_SECRET.search(header)):
        parts.add(content.rpartition(" ")[2])
    if is_for_a_secret or not _DESCRIPTIVE.fullmatch(header):
        words = [word for word in _WORD.findall(content) if len(word) >= _SECRET_WORD_CHARACTERS]
        parts.update(sorted(words, key=len, reverse=True)[:_MOST_REFERENCES])
    return {part for part in parts if len(part) >= limits.MIN_CREDENTIAL_CHARACTERS}


def _binding(header: Header, rank: int) -> CreateCredential:
    with translating("network.rules"):
        return CreateCredential(
            name=f"e2b-rule-{rank:02}",
            hosts=[header.host],
            header=header.name,
            value="encrypted separately",
            uses_per_minute=limits.CREDENTIAL_USES_PER_MINUTE,
        )
