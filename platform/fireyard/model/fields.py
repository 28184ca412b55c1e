"""The bases and field types of every message."""

import json
from collections.abc import Callable
from typing import Annotated, Generic, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from fireyard.model import limits
from fireyard.model.ids import derived_id


class Request(BaseModel):
    """What a user sends. A misspelt field or a wrong type is refused, never guessed at."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Model(BaseModel):
    """What another program sends. It may be a release ahead, so unknown fields are ignored."""

    model_config = ConfigDict(frozen=True)


Item = TypeVar("Item")


class Page(Model, Generic[Item]):
    items: list[Item]
    next_cursor: str | None = None


def fingerprint(request: Request) -> str:
    """Tells a repeated request from another that reuses its idempotency key."""
    return derived_id(json.dumps(request.model_dump(exclude_defaults=True), sort_keys=True))


def byte_length(text: str) -> int:
    """Measure text that must be able to pass through PostgreSQL and a system call."""
    if "\0" in text:
        raise ValueError("must not contain a NUL character")
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise ValueError("must be valid Unicode, with no lone surrogate") from None


def within_bytes(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"has {size} bytes, and the limit is {limit}")


def text_within(limit: int) -> Callable[[str], str]:
    def check(text: str) -> str:
        within_bytes(byte_length(text), limit)
        return text

    return check


def _pairs(limit: int) -> Callable[[dict[str, str]], dict[str, str]]:
    def check(pairs: dict[str, str]) -> dict[str, str]:
        within_bytes(sum(byte_length(name + value) for name, value in pairs.items()), limit)
        if any(not name or "=" in name for name in pairs):
            raise ValueError("a name must not be empty or contain '='")
        return pairs

    return check


Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9._-]*$", max_length=limits.NAME_CHARACTERS)]
_NAME = r"[a-z0-9][a-z0-9._-]{0,62}"
_TAG = r"[A-Za-z0-9_][A-Za-z0-9._-]{0,62}"
Tag = Annotated[str, Field(pattern=f"^{_TAG}$")]
TaggedName = Annotated[str, Field(pattern=f"^{_NAME}(:{_TAG})?$", description="`name[:tag]`")]
TemplateReference = Annotated[
    str,
    Field(
        pattern=f"^{_NAME}(:{_TAG}|@[a-z0-9]{{1,64}})?$",
        description="`name`, `name:tag` or `name@release`",
    ),
]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
UserName = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9._$-]*$", max_length=limits.NAME_CHARACTERS)
]
Label = Annotated[str, Field(min_length=1), AfterValidator(text_within(limits.NAME_CHARACTERS))]
GuestPath = Annotated[str, Field(min_length=1), AfterValidator(text_within(limits.PATH_BYTES))]
ShellText = Annotated[str, AfterValidator(text_within(limits.COMMAND_BYTES))]
Environment = Annotated[
    dict[str, str], Field(max_length=limits.ENV_ENTRIES), AfterValidator(_pairs(limits.ENV_BYTES))
]
Metadata = Annotated[
    dict[str, str],
    Field(max_length=limits.METADATA_ENTRIES),
    AfterValidator(_pairs(limits.METADATA_BYTES)),
]


def describe_invalid(location: tuple[int | str, ...], message: str) -> tuple[str, str]:
    """Turn one of pydantic's findings into the field's name and a sentence about it."""
    field = ".".join(map(str, location))[:200].encode(errors="backslashreplace").decode()
    message = message.removeprefix("Value error, ").replace(
        "Extra inputs are not permitted", "no such field"
    )
    return field, f"{field}: {message}." if field else f"{message}."
