"""What operators have told the autoscaler, and what it has done."""

from datetime import datetime
from typing import Literal

from fireyard.model.fields import Model
from fireyard.model.fleet import Decision, FleetEvent, Floor, GroupInfo, ScaleFleet, Switch
from fireyard.store.database import Database

EventKind = Literal["launch", "give_up", "retire", "recall", "drain", "terminate", "fence", "roll"]
"""Only `retire` counts towards the rate ceiling."""

_EVENTS_SHOWN = 20


class FleetRow(Model):
    now: datetime
    floor: Floor | None
    growing: Switch
    retiring: Switch
    memory: dict[str, object]
    decision: Decision | None
    groups: list[GroupInfo]
    alerts: dict[str, str]
    retired_in_last_hour: int

    @property
    def current_floor(self) -> Floor | None:
        return self.floor if self.floor and self.floor.until > self.now else None


async def read(database: Database) -> FleetRow:
    row = await database.one(
        FleetRow,
        """SELECT *, now(), (
            SELECT count(*) FROM fleet_events
            WHERE kind = 'retire' AND NOT is_dry_run AND at > now() - interval '1 hour'
        ) AS retired_in_last_hour FROM fleet""",
    )
    assert row is not None, "its one row is never removed"
    return row


async def scale(database: Database, changes: ScaleFleet) -> None:
    await database.value(
        """UPDATE fleet SET floor = CASE WHEN $1 THEN $2 ELSE floor END,
            growing = coalesce($3, growing), retiring = coalesce($4, retiring)""",
        "floor" in changes.model_fields_set,
        changes.floor and changes.floor.model_dump(mode="json"),
        *(changes.growing, changes.retiring),
    )


async def note_decision(database: Database, decision: Decision, memory: dict[str, object]) -> None:
    statement = "UPDATE fleet SET decision = $1, memory = $2"
    await database.value(statement, decision.model_dump(mode="json"), memory)


async def note_findings(
    database: Database, alerts: dict[str, str], groups: list[GroupInfo] | None
) -> None:
    await database.value(
        "UPDATE fleet SET alerts = $1, groups = coalesce($2, groups)",
        alerts,
        groups and [group.model_dump() for group in groups],
    )


async def add_event(database: Database, kind: EventKind, detail: str, is_dry_run: bool) -> bool:
    """A dry run wants the same thing again and again, and is recorded once an hour."""
    added = await database.value(
        """WITH forgotten AS (DELETE FROM fleet_events WHERE at < now() - interval '30 days')
        INSERT INTO fleet_events (kind, detail, is_dry_run) SELECT $1, $2, $3 WHERE NOT EXISTS (
            SELECT FROM fleet_events
            WHERE $3 AND is_dry_run AND detail = $2 AND at > now() - interval '1 hour'
        ) RETURNING true""",
        *(kind, detail, is_dry_run),
    )
    return bool(added)


async def list_events(database: Database) -> list[FleetEvent]:
    query = "SELECT * FROM fleet_events ORDER BY at DESC LIMIT $1"
    return await database.all(FleetEvent, query, _EVENTS_SHOWN)
