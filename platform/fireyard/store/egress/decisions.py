"""What the gateways decided. Only each sandbox's newest decisions are kept."""

from fireyard.model import limits
from fireyard.model.fields import Model
from fireyard.model.gateway import DecisionBatch
from fireyard.model.network import EgressDecision
from fireyard.store.database import Database


class NumberedDecision(Model):
    number: int
    decision: EgressDecision


async def record(database: Database, batch: DecisionBatch) -> None:
    """A host may speak only of the sandboxes that were last placed on it."""
    async with database.connection() as connection:
        await connection.executemany(
            """WITH last AS (
                SELECT coalesce(
                    (SELECT max(number) FROM egress_decisions WHERE sandbox_id = $1), 0
                ) AS number
                FROM sandboxes WHERE id = $1 AND host = $2
            ), forgotten AS (
                DELETE FROM egress_decisions WHERE sandbox_id = $1
                    AND number <= (SELECT number FROM last) + jsonb_array_length($3) - $4
            ) INSERT INTO egress_decisions
            SELECT $1, last.number + new.position, new.decision
            FROM last, jsonb_array_elements($3) WITH ORDINALITY AS new (decision, position)""",
            [
                (
                    *(sandbox_id, batch.host),
                    [decision.model_dump(mode="json") for decision in decisions],
                    limits.KEPT_DECISIONS,
                )
                for sandbox_id, decisions in batch.decisions.items()
            ],
        )


async def list_after(
    database: Database, sandbox_id: str, is_allowed: bool | None, after: int, limit: int
) -> list[NumberedDecision]:
    return await database.all(
        NumberedDecision,
        """SELECT * FROM egress_decisions WHERE sandbox_id = $1 AND number > $3
            AND coalesce((decision -> 'is_allowed')::boolean = $2, true)
        ORDER BY number LIMIT $4""",
        *(sandbox_id, is_allowed, after, limit),
    )
