"""OCI image references, such as `ghcr.io/team/app:1.2`."""

import re
from typing import Annotated

from pydantic import AfterValidator

DOCKER_HUB = "docker.io"
_REFERENCE = re.compile(
    r"(?P<repository>[A-Za-z0-9][\w.-]*(:\d{1,5}(?=/))?(/[a-z0-9][a-z0-9._-]*)*)"
    r"(:\w[\w.-]{0,127})?(@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_REFERENCE_CHARACTERS = 500


def check_reference(image: str) -> str:
    """Return `image` if it is a valid image reference, and otherwise raise ValueError."""
    if len(image) > _REFERENCE_CHARACTERS or not _REFERENCE.fullmatch(image):
        raise ValueError(f"{image[:100]!r} is not an image name like ghcr.io/team/app:1.2")
    return image


def registry_of(image: str) -> str:
    """Return the registry that an image reference names. The default is docker.io."""
    first, slash, _ = image.partition("/")
    is_host = slash and ("." in first or ":" in first or first == "localhost")
    return first.lower() if is_host else DOCKER_HUB


def pinned(image: str, digest: str | None = None) -> str:
    """Return `repository@digest`, using `digest` or else the reference's own digest.

    If there is no digest, return the reference unchanged.
    """
    parts = _REFERENCE.fullmatch(image)
    if parts and (digest := digest or parts["digest"]):
        return f"{parts['repository']}@{digest}"
    return image


def digest_in(image: str) -> str | None:
    """Return the digest in an image reference, if the reference has one."""
    return image.partition("@")[2] or None


def repository_of(image: str) -> str:
    """Return an image's path on its registry, such as `team/app`."""
    name = pinned(image, "-").removesuffix("@-")
    first, _, rest = name.partition("/")
    path = rest if first.lower() == registry_of(image) and rest else name
    return f"library/{path}" if registry_of(image) == DOCKER_HUB and "/" not in path else path


ImageReference = Annotated[str, AfterValidator(check_reference)]
