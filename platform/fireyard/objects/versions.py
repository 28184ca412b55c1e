"""The value that identifies one version of an object."""

from typing import NamedTuple


class ObjectVersion(NamedTuple):
    """An object's metadata, which the store gives without reading the object."""

    size: int
    tag: str
    """Changes whenever the object's content is changed or replaced."""
