"""Query strings, raw bodies, and the paging that lists share."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from fireyard.model import limits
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
    model_config = ConfigDict(extra="forbid")


class PageQuery(QueryString):
    cursor: Name | None = None
    limit: Limit = 100


class NumberedQuery(QueryString):
    cursor: Annotated[int, Field(ge=1, le=LAST_NUMBER)] | None = None
    limit: Limit = 100


class NewestFirstQuery(QueryString):
    cursor: Annotated[str, Field(pattern=r"^[0-9]{1,17}\.[a-z0-9]{1,64}$")] | None = None
    limit: Limit = 100

    @property
    def before(self) -> tuple[datetime, str]:
        microseconds, _, last_id = (self.cursor or _FIRST_PAGE).partition(".")
        return _EPOCH + int(microseconds) * _MICROSECOND, last_id


def cursor_after(created_at: datetime, last_id: str) -> str:
    return f"{(created_at - _EPOCH) // _MICROSECOND}.{last_id}"


def page(items: Sequence[Item], limit: int, cursor_of: Callable[[Item], str]) -> Page[Item]:
    """`items` is fetched with one to spare, which shows whether another page follows."""
    if isinstance(items, ShortPage):
        limit = len(items) - 1
    cursor = cursor_of(items[limit - 1]) if len(items) > limit else None
    return Page(items=list(items[:limit]), next_cursor=cursor)
