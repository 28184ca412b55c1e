"""The history of settings: which key changed a setting, and what the setting was before."""

from collections.abc import Mapping
from typing import Literal

from fireyard.store.database import Database


async def note(
    transaction: Database,
    owners: Literal["sandboxes", "organisations"],
    owner_id: str,
    key_id: str,
    values: Mapping[str, object],
) -> None:
    """Lock the owner's row, and record each column that `values` is about to change.

    Variables may be secret, so their earlier values are not recorded. The value for `expires_at`
    is in seconds from now. Only an earlier deadline is recorded, so keep-alives add no rows.
    """
    await transaction.value(
        f"""INSERT INTO policy_changes (key_id, owner_id, setting, previous)
        SELECT :key_id, :owner_id, new.key,
            CASE new.key WHEN 'env' THEN 'null' ELSE old -> new.key END
        FROM (
            SELECT to_jsonb(owner) AS old FROM {owners} AS owner
            WHERE id = :owner_id FOR NO KEY UPDATE
        ) AS locked, jsonb_each(:values) AS new
        WHERE CASE new.key
            WHEN 'expires_at' THEN (old ->> 'expires_at')::timestamptz
                <= now() + make_interval(secs => new.value::float) IS NOT TRUE
            ELSE old -> new.key <> new.value
        END""",
        key_id=key_id,
        owner_id=owner_id,
        values=values,
    )


async def purge(database: Database, older_than_seconds: float) -> None:
    """Delete a batch of old changes."""
    await database.value(
        """DELETE FROM policy_changes WHERE number IN (
            SELECT number FROM policy_changes
            WHERE at < now() - make_interval(secs => :seconds) LIMIT 10000
        )""",
        seconds=older_than_seconds,
    )
