"""The operators' settings for the autoscaler, and the record of what it has done."""

from datetime import datetime
from typing import Literal

from fireyard.model.fields import Model
from fireyard.model.fleet import Decision, FleetEvent, Floor, GroupInfo, ScaleFleet, Switch
from fireyard.store.database import Database

EventKind = Literal[
    "launch", "give_up", "retire", "recall", "drain", "terminate", "fence", "roll", "status"
]
"""Only `retire` (scale-in) counts towards the hourly limit on removing hosts."""

_EVENTS_SHOWN = 20


class FleetRow(Model):
    """The one row of `fleet`.

    `floor` is the minimum fleet size. `growing` and `retiring` switch scale-out and scale-in.
    `memory` is the state that the autoscaler keeps between passes.
    """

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
        """Return the minimum fleet size, unless it has expired."""
        return self.floor if self.floor and self.floor.until > self.now else None


async def read(database: Database) -> FleetRow:
    """Return the autoscaler's settings and state."""
    row = await database.one(
        FleetRow,
        """SELECT *, now(), (
            SELECT count(*) FROM fleet_events
            WHERE kind = 'retire' AND NOT is_dry_run AND at > now() - interval '1 hour'
        ) AS retired_in_last_hour FROM fleet""",
    )
    assert row is not None, "the one row of `fleet` is never removed"
    return row


async def scale(database: Database, changes: ScaleFleet) -> None:
    """Apply the settings that `changes` names."""
    await database.value(
        """UPDATE fleet SET floor = CASE WHEN :sets_floor THEN :floor ELSE floor END,
            growing = coalesce(:growing, growing), retiring = coalesce(:retiring, retiring)""",
        sets_floor="floor" in changes.model_fields_set,
        floor=changes.floor and changes.floor.model_dump(mode="json"),
        growing=changes.growing,
        retiring=changes.retiring,
    )


async def note_decision(database: Database, decision: Decision, memory: dict[str, object]) -> None:
    """Store the latest decision, and the state for the next pass."""
    statement = "UPDATE fleet SET decision = :decision, memory = :memory"
    await database.value(statement, decision=decision.model_dump(mode="json"), memory=memory)


async def note_findings(
    database: Database, alerts: dict[str, str], groups: list[GroupInfo] | None
) -> None:
    """Store the current alerts, and the host groups if they could be read."""
    await database.value(
        "UPDATE fleet SET alerts = :alerts, groups = coalesce(:groups, groups)",
        alerts=alerts,
        groups=groups and [group.model_dump() for group in groups],
    )


async def add_event(database: Database, kind: EventKind, detail: str, is_dry_run: bool) -> bool:
    """Record an action, and return whether it was recorded.

    A dry run repeats the same action in every pass, so a repeat is recorded only once an hour.
    """
    added = await database.value(
        """WITH forgotten AS (DELETE FROM fleet_events WHERE at < now() - interval '30 days')
        INSERT INTO fleet_events (kind, detail, is_dry_run) SELECT :kind, :detail, :is_dry_run
        WHERE NOT EXISTS (
            SELECT FROM fleet_events
            WHERE :is_dry_run AND is_dry_run AND detail = :detail AND at > now() - interval '1 hour'
        ) RETURNING true""",
        kind=kind,
        detail=detail,
        is_dry_run=is_dry_run,
    )
    return bool(added)


async def list_events(database: Database) -> list[FleetEvent]:
    """Return the latest actions, newest first."""
    query = "SELECT * FROM fleet_events ORDER BY at DESC LIMIT :limit"
    return await database.all(FleetEvent, query, limit=_EVENTS_SHOWN)
