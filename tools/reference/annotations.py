"""Writes type annotations the way that a person would, with no module names."""

import re
from collections.abc import AsyncGenerator, Callable
from types import NoneType, UnionType
from typing import Annotated, Literal, Self, Union, Unpack, get_args, get_origin

from tools.reference import markdown


class TypeNames:
    """Formats annotations, and records the Fireyard classes that they mention in `seen`."""

    def __init__(self) -> None:
        self.seen: dict[type, None] = {}

    def plain(self, annotation: object) -> str:
        """Return the annotation as Python code."""
        origin, arguments = get_origin(annotation), get_args(annotation)
        if annotation in (None, NoneType):
            return "None"
        if annotation is Self:
            return "Self"
        if origin in (Annotated, Unpack):
            return self.plain(arguments[0])
        if origin is Literal:
            return " | ".join(map(repr, arguments))
        if origin in (Union, UnionType):
            # Python caches unions without regard to order, so give None a fixed place.
            return " | ".join(sorted(map(self.plain, arguments), key=lambda name: name == "None"))
        if origin is AsyncGenerator:
            return f"AsyncIterator[{self.plain(arguments[0])}]"
        if origin is Callable:
            parameters, result = arguments
            return f"Callable[[{', '.join(map(self.plain, parameters))}], {self.plain(result)}]"
        if origin is not None:
            return f"{origin.__name__}[{', '.join(map(self.plain, arguments))}]"
        if not isinstance(annotation, type):
            raise TypeError(f"The reference cannot show the annotation {annotation!r}.")
        if annotation.__module__.startswith("fireyard."):
            self.seen[annotation] = None
        return annotation.__name__

    def linked(self, annotation: object) -> str:
        """Return the annotation as a code span, linked to the first Fireyard class in it."""
        text = self.plain(annotation)
        documented = {kind.__name__ for kind in self.seen}
        target = next((word for word in re.findall(r"\w+", text) if word in documented), None)
        return markdown.link(target, f"`{text}`") if target else f"`{text}`"
