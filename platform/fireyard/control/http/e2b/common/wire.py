"""Types and helpers for E2B's request and response formats."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

from fastapi import Response
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from fireyard.control.http.ports.addressing import AddressHeaders
from fireyard.model.e2b import DAEMON_PORT, PORT_HEADER, SANDBOX_HEADER, TRAFFIC_TOKEN_HEADER
from fireyard.model.errors import Code, InvalidRequestError
from fireyard.model.fields import Name, Page, describe_invalid

Item = TypeVar("Item")
Json = dict[str, Any]

ENVD_VERSION = "0.6.4"
"""The envd version to report. Clients use it to decide which features to request."""
NEXT_PAGE_HEADER = "X-Next-Token"
PORT_HEADERS = AddressHeaders(SANDBOX_HEADER, PORT_HEADER, TRAFFIC_TOKEN_HEADER, DAEMON_PORT)


class Body(BaseModel):
    """The base of E2B's request bodies. An unknown field is an error, so no option is ignored."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, alias_generator=to_camel, allow_inf_nan=False
    )


def only(*honoured: object) -> AfterValidator:
    """Return a validator for an option that Fireyard supports only with these values."""

    def check(value: object) -> object:
        if value is not None and value not in honoured:
            raise ValueError("Fireyard does not support this")
        return value

    return AfterValidator(check)


Unsupported = Annotated[Any, only([], {})]
AnyCaseName = Annotated[
    Name, BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name)
]


def _split(values: Sequence[str]) -> list[str]:
    return [part for value in values for part in value.split(",") if part]


CommaJoined = Annotated[list[str], AfterValidator(_split)]


@contextmanager
def translating(field: str = "") -> Iterator[None]:
    """Report an invalid native request as an error in the E2B request that it was built from."""
    try:
        yield
    except ValidationError as error:
        finding = error.errors()[0]
        place, detail = describe_invalid((*filter(None, [field]), *finding["loc"]), finding["msg"])
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, place) from None


def invalid(field: str, cause: str) -> InvalidRequestError:
    """Return the error for an invalid field."""
    return InvalidRequestError(Code.INVALID_REQUEST, f"{field}: {cause}.", field)


def items_of(listed: Page[Item], response: Response) -> list[Item]:
    """Return a page's items, and put the next cursor in the response's headers."""
    if listed.next_cursor:
        response.headers[NEXT_PAGE_HEADER] = listed.next_cursor
    return listed.items
