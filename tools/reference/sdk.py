"""Renders docs/reference/sdk.md from the signatures and docstrings of what `fireyard` exports."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from enum import Enum
from itertools import pairwise
from typing import get_type_hints, is_typeddict

from pydantic import BaseModel

from fireyard import client
from tools.reference import markdown
from tools.reference.annotations import TypeNames

_INTRODUCTION = """\
Import these classes from `fireyard`. The [Python guide](../guides/python.md) has examples.

Each blocking class has an asyncio twin with the same methods and arguments. A method's entry shows
the blocking signature, and then how to call the twin."""

_OPTIONS = """\
These are the keyword arguments that a method takes as `**options`, or the keys of a plain `dict`.
Each is optional unless it says otherwise."""

_RESULTS = "Methods return these types. Times are `datetime` objects with a time zone."

_ERRORS = """\
Any call can raise `AuthenticationError`, `InvalidRequestError`, `RateLimitError` or
`UnavailableError`, so a method's entry lists only the errors that are particular to the method.
[Errors](errors.md) explains each `code`."""

# The order of the page. Any other class that has an asyncio twin follows these.
_FIRST = ["Sandbox", "Command", "Files", "Ports", "Client", "Templates", "Volumes", "Credentials"]
_LINE_WIDTH = 100


def render() -> str:
    """Return the page."""
    exported: dict[str, type] = {name: getattr(client, name) for name in client.__all__}
    twins = {
        name: exported[f"Async{name}"]
        for name in (*_FIRST, *exported)
        if f"Async{name}" in exported
    }
    errors = [kind for kind in exported.values() if issubclass(kind, client.FireyardError)]
    names = TypeNames()
    classes = [
        block for name, twin in twins.items() for block in _class(exported[name], twin, names)
    ]
    data_types = _data_types([*names.seen, *exported.values()], names)
    options = {kind: text for kind, text in data_types.items() if is_typeddict(kind)}
    results = {kind: text for kind, text in data_types.items() if kind not in options}
    contents = [[markdown.link(name, f"`{name}`"), _methods_index(name)] for name in twins]
    sections = (markdown.link(title, title) for title in ("Options", "Results", "Errors"))
    blocks = [
        *(_INTRODUCTION, markdown.table(["Class", "Methods"], contents), " · ".join(sections)),
        *classes,
        *("## Options", _OPTIONS, *options.values()),
        *("## Results", _RESULTS, *results.values()),
        *(
            "## Errors",
            f"`FireyardError`: {_doc(client.FireyardError)}",
            _ERRORS,
            _error_table(errors),
        ),
    ]
    return markdown.page("SDK reference", "platform/fireyard/client and model", blocks)


def _methods(kind: type) -> list[str]:
    return [
        name for name in vars(kind) if name[0] != "_" and inspect.isroutine(getattr(kind, name))
    ]


def _methods_index(name: str) -> str:
    methods = _methods(getattr(client, f"Async{name}"))
    return ", ".join(markdown.link(f"{name}.{method}", method) for method in methods)


def _class(blocking: type, twin: type, names: TypeNames) -> Iterator[str]:
    name = blocking.__name__
    yield f"## {name}"
    if "__init__" in vars(blocking):
        call = _call(name, inspect.signature(blocking), "", names)
        yield f"```python\n{call}\n{twin.__name__}(...)\n```"
    yield _doc(blocking)
    yield markdown.table(
        ["Attribute", "Type", "Description"],
        (
            [f"`{attribute}`", names.linked(get_type_hints(value.fget)["return"]), _doc(value)]
            for attribute, value in vars(blocking).items()
            if isinstance(value, property)
        ),
    )
    for method in _methods(twin):
        yield from _method(blocking, twin, method, names)


def _method(blocking: type, twin: type, name: str, names: TypeNames) -> Iterator[str]:
    path, twin_method = f"{blocking.__name__}.{name}", getattr(twin, name)
    # A generated wrapper reports its twin's signature, whose async types are renamed here.
    signature = inspect.signature(getattr(blocking, name))
    result = names.plain(signature.return_annotation).replace("Self", blocking.__name__)
    result = result.replace("AsyncIterator", "Iterator")
    if inspect.iscoroutinefunction(twin_method):
        usage = "await {}"
    elif hasattr(twin_method, "__wrapped__"):  # @asynccontextmanager
        usage, result = "async with {} as events", result.replace("Iterator", "ContextManager", 1)
    else:
        usage = "async for item in {}" if result.startswith("Iterator") else "{}"
    call = _call(path, signature, f" -> {result}", names)
    yield f"### {path}"
    yield f"```python\n{call}\n{usage.format(f'{twin.__name__}.{name}(...)')}\n```"
    yield _doc(getattr(blocking, name))
    related = [kind for kind in names.seen if _is_data(kind) and re.search(_word(kind), call)]
    links = (names.linked(kind) for kind in sorted(related, key=lambda kind: kind.__name__))
    yield f"Types: {', '.join(links)}." if related else ""


def _word(kind: type) -> str:
    return rf"\b{kind.__name__}\b"


def _call(name: str, signature: inspect.Signature, result: str, names: TypeNames) -> str:
    """Format a signature on one line if it fits, and otherwise with a line for each parameter."""
    parts: list[str] = []
    for parameter in signature.parameters.values():
        if parameter.name == "self":
            continue
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        stars = "**" if parameter.kind == parameter.VAR_KEYWORD else ""
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        parts.append(f"{stars}{parameter.name}: {names.plain(parameter.annotation)}{default}")
    if len(line := f"{name}({', '.join(parts)}){result}") <= _LINE_WIDTH:
        return line
    if len(inner := f"    {', '.join(parts)}") > _LINE_WIDTH:
        inner = "\n".join(f"    {part}," for part in parts)
    return f"{name}(\n{inner}\n){result}"


def _is_data(kind: type) -> bool:
    return is_typeddict(kind) or is_dataclass(kind) or issubclass(kind, BaseModel | Enum)


def _data_types(roots: list[type], names: TypeNames) -> dict[type, str]:
    """Describe the data types among `roots`, and the types of their fields, in order of name."""
    sections: dict[type, str] = {}
    while pending := {kind for kind in (*roots, *names.seen) if _is_data(kind)} - sections.keys():
        for kind in pending:
            blocks = [f"### {kind.__name__}", _doc(kind), _members(kind, names)]
            sections[kind] = "\n\n".join(blocks)
    return dict(sorted(sections.items(), key=lambda item: item[0].__name__))


def _members(kind: type, names: TypeNames) -> str:
    if issubclass(kind, Enum):
        return f"Values: {', '.join(f'`{member.value}`' for member in kind)}."
    hints = get_type_hints(kind)
    if issubclass(kind, BaseModel):
        described = {name: field.description or "" for name, field in kind.model_fields.items()}
    else:
        docstrings = _attribute_docstrings(kind)
        members = [field.name for field in fields(kind)] if is_dataclass(kind) else list(hints)
        described = {name: docstrings.get(name, "") for name in members}
    rows = [
        [f"`{name}`", names.linked(hints[name]), markdown.escape(text)]
        for name, text in described.items()
    ]
    for name, value in vars(kind).items():
        if isinstance(value, property):
            result = get_type_hints(value.fget)["return"]
            rows.append([f"`{name}`", names.linked(result), _doc(value)])
    return markdown.table(["Name", "Type", "Description"], rows)


def _attribute_docstrings(kind: type) -> dict[str, str]:
    """Read the strings that follow a class's attributes, and its bases', from the source."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    assert isinstance(definition, ast.ClassDef)
    docstrings: dict[str, str] = {}
    # A TypedDict forgets its bases at run time in Python 3.11, so look them up by name.
    for base in definition.bases:
        parent = getattr(inspect.getmodule(kind), ast.unparse(base), None)
        if isinstance(parent, type) and is_typeddict(parent):
            docstrings |= _attribute_docstrings(parent)
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                docstrings[name] = text
    return docstrings


def _error_table(errors: list[type[client.FireyardError]]) -> str:
    rows = (
        [f"`{kind.__name__}`", str(kind.status), _doc(kind)]
        for kind in sorted(errors, key=lambda kind: kind.status)
        if kind is not client.FireyardError
    )
    return markdown.table(["Subclass", "HTTP status", "Meaning"], rows)


def _doc(subject: object) -> str:
    if not subject.__doc__:
        raise ValueError(f"{subject!r} is public, so it needs a docstring.")
    return markdown.escape(inspect.cleandoc(subject.__doc__))
