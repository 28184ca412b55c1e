"""The base of every group of settings, and the kinds of value that several groups share."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from cryptography import x509
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints
from pydantic.alias_generators import to_camel


class Section(BaseModel):
    """A group of settings. In a stack's file, keys are in camel case and must be known."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        extra="forbid",
        frozen=True,
        str_strip_whitespace=True,
    )


def matching(pattern: str, expected: str) -> AfterValidator:
    """Return a check of a whole string, whose error describes the expected value in words."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"give {expected}")
        return text

    return AfterValidator(check)


def _check_certificates(text: str) -> str:
    try:
        x509.load_pem_x509_certificates(text.encode())
    except ValueError:
        raise ValueError("give one or more certificates in PEM") from None
    return text


def _check_server_url(text: str) -> str:
    found = re.fullmatch(
        r"https?://[A-Za-z0-9][A-Za-z0-9.-]*(:([0-9]+))?(/[\w./-]*)?", text, re.ASCII
    )
    if not found or not 1 <= int(found[2] or 1) <= 65_535:
        raise ValueError("give a URL that starts with http:// or https://, with no login or query")
    return text


def port_of(url: str) -> int:
    """Return the TCP port of a `ServerUrl`."""
    parts = urlsplit(url)
    return parts.port or (443 if parts.scheme == "https" else 80)


Certificates = Annotated[str, Field(max_length=250_000), AfterValidator(_check_certificates)]
ServerUrl = Annotated[str, Field(max_length=2000), AfterValidator(_check_server_url)]
Port = Annotated[int, Field(ge=1, le=65_535)]
HostName = Annotated[
    str, matching(r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}", "a host's name or address, with no port")
]
SqlName = Annotated[
    str, matching(r"[A-Za-z_][\w.-]{0,49}", "a name of up to 50 letters and digits")
]
BucketName = Annotated[str, matching(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", "a bucket's bare name")]
PinnedImage = Annotated[
    str, matching(r"[\w.:/-]{1,255}@sha256:[0-9a-f]{64}", "an image with its @sha256: digest")
]
GroupName = Annotated[str, Field(pattern=r"^[a-z]([a-z0-9-]{0,18}[a-z0-9])?$")]
Domain = Annotated[
    str,
    StringConstraints(
        to_lower=True, max_length=64, pattern=r"^([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z0-9-]+$"
    ),
]
