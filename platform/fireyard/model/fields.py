"""The base classes and the validated field types of every message."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Generic, TypeVar

from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field

from fireyard.model import limits
from fireyard.model.ids import derived_id


class Request(BaseModel):
    """The base of request bodies that users send. Unknown fields and wrong types are errors."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Model(BaseModel):
    """The base of replies, messages between components, and stored records.

    Unknown fields are ignored, because the sender may be a newer release.
    """

    model_config = ConfigDict(frozen=True)


Item = TypeVar("Item")


class Page(Model, Generic[Item]):
    """One page of a list."""

    items: list[Item]
    next_cursor: str | None = Field(
        None, description="Pass this as `cursor` to get the next page. Null on the last page."
    )


def fingerprint(request: Request) -> str:
    """Hash a request, to tell a retry from a different request with the same idempotency key."""
    return derived_id(json.dumps(request.model_dump(exclude_defaults=True), sort_keys=True))


def byte_length(text: str) -> int:
    """Return the UTF-8 length of `text`. Reject text that PostgreSQL or a system call would."""
    if "\0" in text:
        raise ValueError("must not contain a NUL character")
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise ValueError("must be valid Unicode, with no lone surrogate") from None


def within_bytes(size: int, limit: int) -> None:
    """Raise ValueError if `size` is above `limit`."""
    if size > limit:
        raise ValueError(f"has {size} bytes, and the limit is {limit}")


def text_within(limit: int) -> Callable[[str], str]:
    """Return a validator for text of at most `limit` bytes."""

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


def _check_year(time: datetime) -> datetime:
    if not 2000 <= time.year < 3000:
        raise ValueError("a time must be in the years 2000 to 2999")
    return time


Time = Annotated[AwareDatetime, Field(strict=False), AfterValidator(_check_year)]
Reason = Annotated[str, Field(min_length=1), AfterValidator(text_within(limits.REASON_BYTES))]
_NAME_PATTERN = r"^[a-z0-9][a-z0-9._-]*$"
Name = Annotated[str, Field(pattern=_NAME_PATTERN, max_length=limits.NAME_CHARACTERS)]
_NAME = r"[a-z0-9][a-z0-9._-]{0,62}"
_TAG = r"[A-Za-z0-9_][A-Za-z0-9._-]{0,62}"
_TAGGED_PATTERN = f"^{_NAME}(:{_TAG})?$"
_REFERENCE_PATTERN = f"^{_NAME}(:{_TAG}|@[a-z0-9]{{1,64}})?$"
Tag = Annotated[str, Field(pattern=f"^{_TAG}$")]
TaggedName = Annotated[str, Field(pattern=_TAGGED_PATTERN, description="`name` or `name:tag`.")]
TemplateReference = Annotated[
    str,
    Field(
        pattern=_REFERENCE_PATTERN,
        description="A template: `name`, `name:tag`, or `name@id` for one template version.",
    ),
]
StepNumber = Annotated[int, Field(ge=0, lt=2**31)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
USER_NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9._$-]*$"
UserName = Annotated[str, Field(pattern=USER_NAME_PATTERN, max_length=limits.NAME_CHARACTERS)]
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


_NAME_RULE = (
    "use up to 63 lower-case letters, digits, `.`, `_` and `-`, starting with a letter or digit"
)
# pydantic would show the regular expression.
_NAME_RULES = {
    f"'{_NAME_PATTERN}'": _NAME_RULE,
    f"'{_TAGGED_PATTERN}'": f"write name or name:tag. In the name, {_NAME_RULE}",
    f"'{_REFERENCE_PATTERN}'": f"write name, name:tag or name@version. In the name, {_NAME_RULE}",
}


def describe_invalid(location: tuple[int | str, ...], message: str) -> tuple[str, str]:
    """Turn one pydantic validation error into the field's name and a sentence for the user."""
    field = ".".join(map(str, location))[:200].encode(errors="backslashreplace").decode()
    message = message.removeprefix("Value error, ").replace(
        "Extra inputs are not permitted", "no such field"
    )
    message = _NAME_RULES.get(message.removeprefix("String should match pattern "), message)
    return field, f"{field}: {message}." if field else f"{message}."
