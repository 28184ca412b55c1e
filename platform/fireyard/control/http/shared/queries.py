"""Query strings, raw bodies and pagination, as the routes share them."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from fireyard.control.runtime.clock import Clock
from fireyard.model import limits
from fireyard.model.errors import Code, InvalidRequestError
from fireyard.model.fields import Name, Page
from fireyard.store.database import ShortPage

Item = TypeVar("Item")

Limit = Annotated[int, Field(ge=1, le=limits.PAGE_ITEMS)]
LAST_NUMBER = 2**63 - 1
RAW_BODY = {
    "requestBody": {
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
    }
}

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_FIRST_PAGE = f"{'9' * 17}.0"


class QueryString(BaseModel):
    """The base of query models. An unknown parameter is an error."""

    model_config = ConfigDict(extra="forbid")


class PageQuery(QueryString):
    """Pagination for a list that is sorted by name or id."""

    cursor: Name | None = None
    limit: Limit = 100


class NumberedQuery(QueryString):
    """Pagination for a list that is sorted by sequence number."""

    cursor: Annotated[int, Field(ge=1, le=LAST_NUMBER)] | None = None
    limit: Limit = 100


class NewestFirstQuery(QueryString):
    """Pagination for a list that is sorted by creation time, newest first."""

    cursor: Annotated[str, Field(pattern=r"^[0-9]{1,17}\.[a-z0-9]{1,64}$")] | None = None
    limit: Limit = 100

    @property
    def before(self) -> tuple[datetime, str]:
        """The creation time and id of the previous page's last item."""
        microseconds, _, last_id = (self.cursor or _FIRST_PAGE).partition(".")
        return _EPOCH + int(microseconds) * _MICROSECOND, last_id


def require_past(clock: Clock, since: datetime | None) -> None:
    """Reject a start in the future, for which the answer would be a misleading empty list."""
    if since and since > clock.now():
        detail = (
            f"since: {since.isoformat(timespec='seconds')} is in the future. Check its time zone."
        )
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "since")


def cursor_after(created_at: datetime, last_id: str) -> str:
    """Return the `NewestFirstQuery` cursor for the page that follows an item."""
    return f"{(created_at - _EPOCH) // _MICROSECOND}.{last_id}"


def page(items: Sequence[Item], limit: int, cursor_of: Callable[[Item], str]) -> Page[Item]:
    """Build a page. Fetch `limit + 1` items, since the extra item shows that more follow."""
    if isinstance(items, ShortPage):
        limit = len(items) - 1
    cursor = cursor_of(items[limit - 1]) if len(items) > limit else None
    return Page(items=list(items[:limit]), next_cursor=cursor)
