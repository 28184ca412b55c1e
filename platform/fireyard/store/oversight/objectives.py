"""The counts behind the service level objectives, for each minute."""

from datetime import datetime

from fireyard.model.fields import Model
from fireyard.store.database import Database


class Counts(Model):
    """The events of both objectives, and how many of the events were bad."""

    requests: int
    failed_requests: int
    creates: int
    slow_creates: int


class PeriodCounts(Counts):
    """The counts of a period. `since` is the first minute that has any."""

    since: datetime | None


async def add(database: Database, counts: Counts) -> None:
    """Add to the current minute's counts."""
    await database.value(
        """INSERT INTO objective_counts AS old
        VALUES (date_trunc('minute', now()), :requests, :failed_requests, :creates, :slow_creates)
        ON CONFLICT (minute) DO UPDATE
        SET requests = old.requests + :requests, creates = old.creates + :creates,
            failed_requests = old.failed_requests + :failed_requests,
            slow_creates = old.slow_creates + :slow_creates""",
        **counts.model_dump(),
    )


async def total(database: Database, seconds: float) -> PeriodCounts:
    """Return the counts of the last `seconds`."""
    sums = ", ".join(f"coalesce(sum({name}), 0) AS {name}" for name in Counts.model_fields)
    (counts,) = await database.all(
        PeriodCounts,
        f"""SELECT min(minute) AS since, {sums} FROM objective_counts
        WHERE minute > now() - make_interval(secs => :seconds)""",
        seconds=seconds,
    )
    return counts


async def purge(database: Database, older_than_seconds: float) -> None:
    """Delete old counts."""
    statement = (
        "DELETE FROM objective_counts WHERE minute < now() - make_interval(secs => :seconds)"
    )
    await database.value(statement, seconds=older_than_seconds)
