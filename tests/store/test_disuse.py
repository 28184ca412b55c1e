"""Marking unused objects reads each table a few times, however many objects there are."""

import pytest

from fireyard.store.storage import stored_objects

_SNAPSHOTS = 3000
_MANY_SNAPSHOTS = f"""
    INSERT INTO snapshots (id, organisation_id, sandbox_id, timeline, host)
        SELECT md5(number::text), 'x', 'x', 0, 'x' FROM generate_series(1, {_SNAPSHOTS}) AS number;
    INSERT INTO stored_objects (id, kind, organisation_id)
        SELECT id, 'snapshot', 'x' FROM snapshots UNION ALL SELECT 'orphan', 'volume', 'x';
    ANALYZE"""
_ROWS_READ = """SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables
    WHERE relname = 'snapshots'"""


@pytest.mark.parametrize("organisation_id", [None, "x"])
async def test_the_snapshots_are_not_read_again_for_each_object(database, sandbox, organisation_id):
    async with database.connection() as connection:
        await connection.execute(_MANY_SNAPSHOTS)

    async with database.transaction() as transaction:
        # With little memory, a small table gets the plan that a large table would get.
        await transaction.value("SET LOCAL work_mem = '64kB'")
        before = await transaction.value(_ROWS_READ)
        await stored_objects.note_disuse(transaction, organisation_id)
        rows_read = await transaction.value(_ROWS_READ) - before

    unused = "SELECT array_agg(id) FROM stored_objects WHERE unused_since IS NOT NULL"
    assert await database.value(unused) == ["orphan"]
    assert _SNAPSHOTS <= rows_read <= 10 * _SNAPSHOTS
