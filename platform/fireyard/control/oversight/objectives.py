"""The service level objectives, kept in the database so that they need no Prometheus."""

from datetime import timedelta

from fireyard.control.runtime.metrics import read_objective_totals
from fireyard.model.objectives import (
    CREATES_TARGET,
    OBJECTIVE_DAYS,
    REQUESTS_TARGET,
    Objective,
    Objectives,
)
from fireyard.store.database import Database
from fireyard.store.oversight import objectives
from fireyard.store.oversight.objectives import Counts

WINDOW_SECONDS = timedelta(days=OBJECTIVE_DAYS).total_seconds()
_BURN_SECONDS = 3600


class ObjectiveLog:
    """Adds the growth of this replica's metrics to the counts of all replicas."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._written = read_objective_totals()

    async def flush(self) -> None:
        """Write what is new. Requests that fail during a database outage are written afterwards."""
        new = read_objective_totals() - self._written
        if not new:
            return
        self._written += new
        try:
            await objectives.add(
                self._database, Counts(**{name: new[name] for name in Counts.model_fields})
            )
        except BaseException:
            self._written -= new
            raise

    async def report(self) -> Objectives:
        """Return each objective's attainment and remaining error budget."""
        await self.flush()
        month = await objectives.total(self._database, WINDOW_SECONDS)
        hour = await objectives.total(self._database, _BURN_SECONDS)
        requests = ((counts.requests, counts.failed_requests) for counts in (month, hour))
        creates = ((counts.creates, counts.slow_creates) for counts in (month, hour))
        return Objectives(
            since=month.since,
            items=[
                _judge("requests", REQUESTS_TARGET, *requests),
                _judge("creates", CREATES_TARGET, *creates),
            ],
        )


def _judge(name: str, target: float, month: tuple[int, int], hour: tuple[int, int]) -> Objective:
    """`month` and `hour` each give a number of events, and how many of the events were bad."""

    def share_of_budget(events: int, bad_events: int) -> float:
        return bad_events / events / (1 - target) if events else 0

    events, bad_events = month
    return Objective(
        name=name,
        target=target,
        events=events,
        bad_events=bad_events,
        attained=1 - bad_events / events if events else None,
        budget_left=round(1 - share_of_budget(*month), 4),
        burn_rate=round(share_of_budget(*hour), 2),
    )
