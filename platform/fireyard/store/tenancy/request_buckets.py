"""The token buckets of organisations' rate limits, which all replicas share."""

from fireyard.store.database import Database

# One second, and a margin for the rounding of floats near the present time.
_FULL_SECONDS = 1.0001


async def take(database: Database, organisation_id: str, seconds_worth: float) -> float:
    """Take tokens from a bucket that holds one second's worth.

    Returns 0 if the tokens were taken, and otherwise the seconds until the bucket has them.
    """
    now = "date_part('epoch', now())"
    wait: float = await database.value(
        f"""WITH taken AS (
            INSERT INTO request_buckets AS bucket VALUES (:organisation_id, {now} + :cost)
            ON CONFLICT (organisation_id)
            DO UPDATE SET full_at = greatest(bucket.full_at, {now}) + :cost
            WHERE bucket.full_at + :cost <= {now} + {_FULL_SECONDS} RETURNING 0::float AS wait
        ) SELECT coalesce(
            (SELECT wait FROM taken),
            -- This does not see a row that another replica has just written.
            (SELECT greatest(full_at + :cost - 1 - {now}, 0.001) FROM request_buckets
                WHERE organisation_id = :organisation_id),
            :cost
        )""",
        organisation_id=organisation_id,
        cost=seconds_worth,
    )
    return wait
