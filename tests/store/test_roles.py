"""The control plane's role. `test_every_statement` shows that the role can do control's work."""

import asyncpg
import pytest

from fireyard.store.roles import grant_to_control

ROLE = 'an "odd" role; DROP'


@pytest.mark.parametrize(
    "statement",
    [
        "DROP TABLE audit_log",
        "TRUNCATE hosts CASCADE",
        "ALTER TABLE hosts ADD other text",
        "CREATE TABLE public.other ()",
        "CREATE ROLE other",
        "DELETE FROM schema_migrations",
    ],
)
async def test_the_role_cannot_change_the_schema(database, statement):
    for _ in range(2):
        await grant_to_control(database, ROLE, "it's secret")

    async with database.connection() as connection, connection.transaction():
        await connection.execute("SELECT set_config('role', $1, true)", ROLE)
        assert await connection.fetchval("SELECT count(*) FROM hosts") == 0
        with pytest.raises(asyncpg.InsufficientPrivilegeError):
            await connection.execute(statement)
