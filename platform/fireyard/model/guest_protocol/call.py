"""The base classes of calls and replies, and the validation of what a guest sends."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, Generic, TypeVar, cast, get_args

from pydantic import BaseModel, Field

from fireyard.model.errors import Code, GuestError
from fireyard.model.fields import Model

ReplyT = TypeVar("ReplyT", bound=BaseModel)


class EmptyReply(Model):
    """The reply to a call that has no result."""


class DataReply(Model):
    """A reply that is followed by raw bytes, which are never copied or encoded as JSON."""

    data: bytes = Field(exclude=True, repr=False)


@dataclass(frozen=True, kw_only=True)
class Call(Generic[ReplyT]):
    """A request to the guest agent. A subclass's fields are the handler's arguments.

    A field named `data` travels as raw bytes after the JSON header. Do not reorder fields:
    `Guest.call_once` derives its deduplication key from the arguments in order, and replicas of
    different versions must derive the same key.
    """

    method: ClassVar[str]
    reply_type: ClassVar[type[BaseModel]]

    def __init_subclass__(cls, *, method: str) -> None:
        super().__init_subclass__()
        cls.method = method
        (cls.reply_type,) = get_args(vars(cls)["__orig_bases__"][0])

    def to_wire(self) -> tuple[dict[str, Any], bytes]:
        """Return the header and the raw bytes of the call's `Message`.

        An argument that has its default value is left out, because an older agent may not know it.
        """
        arguments = {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if not field.init or getattr(self, field.name) != field.default
        }
        data = arguments.pop("data", b"")
        return {"method": self.method, "arguments": arguments}, data

    def parse_reply(self, result: dict[str, Any], data: bytes) -> ReplyT:
        """Validate a reply's `result` and raw bytes. Raise `GuestError` if they are invalid."""
        if issubclass(self.reply_type, DataReply):
            result = result | {"data": data}
        return cast(ReplyT, parse_untrusted(self.reply_type, result))


def parse_untrusted(model: type[ReplyT], value: object) -> ReplyT:
    """Validate JSON that came from a guest. Raise `GuestError` if it is invalid."""
    try:
        parsed = model.model_validate(value)
        parsed.model_dump_json()  # A lone surrogate passes validation, but cannot be sent on.
    except ValueError as error:
        raise invalid_reply() from error
    return parsed


def invalid_reply() -> GuestError:
    """Return the error for a reply that the real agent would never send."""
    return GuestError(Code.GUEST_ERROR, "The sandbox's agent sent an invalid reply.")
