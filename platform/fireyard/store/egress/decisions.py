"""The gateways' egress decisions. Only each sandbox's newest decisions are kept."""

from datetime import datetime

from fireyard.model import limits
from fireyard.model.fields import Model
from fireyard.model.gateway import DecisionBatch
from fireyard.model.network import EgressDecision
from fireyard.store.database import Database


class NumberedDecision(Model):
    """A decision, with the number that is its cursor."""

    number: int
    decision: EgressDecision


async def record(database: Database, batch: DecisionBatch) -> None:
    """Append a host's decisions, ignoring those of sandboxes that were last placed elsewhere."""
    await database.run_for_each(
        """WITH last AS (
            SELECT coalesce(
                (SELECT max(number) FROM egress_decisions WHERE sandbox_id = :sandbox_id), 0
            ) AS number
            FROM sandboxes WHERE id = :sandbox_id AND host = :host
        ), forgotten AS (
            DELETE FROM egress_decisions WHERE sandbox_id = :sandbox_id
                AND number <= (SELECT number FROM last) + jsonb_array_length(:decisions) - :kept
        ) INSERT INTO egress_decisions
        SELECT :sandbox_id, last.number + new.position, new.decision
        FROM last, jsonb_array_elements(:decisions) WITH ORDINALITY AS new (decision, position)""",
        (
            {
                "sandbox_id": sandbox_id,
                "host": batch.host,
                "decisions": [decision.model_dump(mode="json") for decision in decisions],
                "kept": limits.KEPT_DECISIONS,
            }
            for sandbox_id, decisions in batch.decisions.items()
        ),
    )


async def list_after(
    database: Database, sandbox_id: str, is_allowed: bool | None, after: int, limit: int
) -> list[NumberedDecision]:
    """Return a page of a sandbox's decisions, oldest first."""
    return await database.all(
        NumberedDecision,
        """SELECT * FROM egress_decisions WHERE sandbox_id = :sandbox_id AND number > :after
            AND coalesce((decision -> 'is_allowed')::boolean = :is_allowed, true)
        ORDER BY number LIMIT :limit""",
        sandbox_id=sandbox_id,
        is_allowed=is_allowed,
        after=after,
        limit=limit,
    )


async def list_between(
    database: Database, sandbox_id: str, since: datetime | None, until: datetime
) -> list[EgressDecision]:
    """Return a sandbox's decisions in a period, oldest first."""
    found = await database.all(
        NumberedDecision,
        """SELECT number, decision
        FROM egress_decisions, CAST (decision ->> 'at' AS timestamptz) AS decided_at
        WHERE sandbox_id = :sandbox_id AND (decided_at <= :since) IS NOT TRUE
            AND decided_at <= :until
        ORDER BY decided_at""",
        sandbox_id=sandbox_id,
        since=since,
        until=until,
    )
    return [numbered.decision for numbered in found]
