"""Making many sandboxes at once, for tests of scale."""

from fireyard.model.ids import new_id


async def copy_sandbox(control, sandbox_id, count):
    """Add copies of a running sandbox, to the database and to its simulated host."""
    ids = [new_id() for _ in range(count)]
    host = await control.database.value(
        """WITH added AS (
            INSERT INTO sandboxes SELECT copy.*
            FROM sandboxes AS original, unnest(:ids::text[]) AS new, jsonb_populate_record(
                original, jsonb_build_object('id', new, 'idempotency_key', new)
            ) AS copy
            WHERE original.id = :id
        ) SELECT host FROM sandboxes WHERE id = :id""",
        id=sandbox_id,
        ids=ids,
    )
    vms = control.workers[host].vms
    vms |= dict.fromkeys(ids, vms[sandbox_id])
    return ids
