from typing import NamedTuple


class ObjectVersion(NamedTuple):
    """What the store says about an object without reading it."""

    size: int
    tag: str
    """Changes whenever the object's content is changed or replaced."""
