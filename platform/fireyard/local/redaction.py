"""Redaction of secrets from text that is about to leave the machine.

No component logs a secret on purpose, but a library may quote a secret in an error, and settings
contain secrets. Redaction removes the secrets that this machine is known to hold, and any text that
looks like a secret.
"""

import json
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, unquote

REMOVED = "[removed]"

_MIN_SECRET_LENGTH = 6
_SECRET_WORDS = r"(?:key|token|password|passphrase|secret|signature|authorization|cookie)"
_SECRET_NAME = re.compile(rf"{_SECRET_WORDS}(?:_id)?$", re.IGNORECASE)
_SHOWN_NAME = re.compile(
    r"_(?:DIR|FILE|URL|ARN|PREFIX|STORE|VMM|POOLS|GROUPS?|NAME|ADDRESS|SOCKET|PARENT|REGISTRIES)$"
    r"|_EGRESS_"
)
_SHOWN_VALUE = re.compile(r"[\d.]{1,12}|true|false|", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^:/@]*:(.*)@|[?&](?:ssl)?password=([^&]*)", re.DOTALL)
# Each match is removed, except for its first group. The patterns allow for JSON's escapes.
_SECRET_PATTERNS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r"-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*",
        r"^[A-Za-z0-9+/]{64}$",
        r"e2b_[0-9a-f]{8,}",
        r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
        r"\beyJ[\w-]{8,}\.[\w-]+\.[\w-]+",
        r"(?<!sha256:)\b[0-9a-f]{40,}\b",
        r"(?<![\w-])[\w-]{43}=",
        r"\b((?:Bearer|Basic) )[^\s\"'\\]+",
        r"(://[^\s:/@]{0,256}:)\S{1,1024}(?=@)",
        rf"(?i)({_SECRET_WORDS}(?:=|\\?[\"']: ?\\?[\"']|: )[\"']?)[^\s\"'&\\]+",
        # The output of a template's start command or readiness check, to the end of a JSON string.
        r'((?:The start command printed:|The check exited with -?\d+\.)\\+n)(?:[^"\\\n]|\\.)*',
        # Pydantic, asyncpg and PostgreSQL quote the data that they reject.
        r"(input_value=).*?(?=, input_type=|$)",
        r"(invalid input for query argument \$\d+: ).*",
        r"((?:DETAIL|CONTEXT|STATEMENT):  ).*(?:\n\t.*)*",
        r"(invalid input (?:syntax|value) for [^:\n]{1,64}: ).*",
    )
]


class Redactor:
    """Removes known secrets, and text that looks like a secret."""

    def __init__(self, secrets: Iterable[str]) -> None:
        """Take the known secrets. Very short secrets are ignored, as they would match words."""
        forms = {
            form
            for secret in secrets
            for form in (secret, unquote(secret), quote(secret, safe=""), json.dumps(secret)[1:-1])
            if len(form) >= _MIN_SECRET_LENGTH
        }
        self._known = sorted(forms, key=len, reverse=True)

    def clean(self, text: str) -> str:
        """Return the text with each secret replaced by a marker."""
        for secret in self._known:
            text = text.replace(secret, REMOVED)
        for pattern in _SECRET_PATTERNS:
            text = pattern.sub(rf"\g<1>{REMOVED}" if pattern.groups else REMOVED, text)
        return text


def secrets_among(variables: Mapping[str, str]) -> set[str]:
    """Return the secrets in environment variables, including those inside URLs and headers."""
    found = {value.strip() for name, value in variables.items() if _SECRET_NAME.search(name)}
    for value in variables.values():
        found.update(*_URL_PASSWORD.findall(value))
    for name, value in variables.items():
        if name.startswith("OTEL_") and name.endswith("_HEADERS"):
            found.update(header.partition("=")[2].strip() for header in value.split(","))
    return found


def describe_settings(variables: Mapping[str, str]) -> str:
    """List the FIREYARD_* variables. A value is shown only if its kind is known to be harmless."""
    lines = []
    for name, value in sorted(variables.items()):
        is_harmless = _SHOWN_NAME.search(name) or _SHOWN_VALUE.fullmatch(value)
        if name.startswith("FIREYARD_"):
            shown = bare_url(value) if is_harmless and not _SECRET_NAME.search(name) else REMOVED
            lines.append(f"{name} {shown}\n")
    return "".join(lines)


def bare_url(text: str) -> str:
    """Return a URL without its login and query. Other text is returned unchanged."""
    scheme, is_url, rest = text.partition("://")
    if not is_url:
        return text
    rest = re.sub(r"[?&](?:ssl)?password=.*", "", rest, flags=re.DOTALL)
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"
