"""Transactions, and what counts as an outage."""

import pytest

from fireyard.model.errors import UnavailableError
from fireyard.store.database import open_database


@pytest.fixture(autouse=True)
async def table(database):
    await database.value("CREATE TABLE notes (text text)")


async def notes(database):
    return await database.value("SELECT array_agg(text ORDER BY text) FROM notes")


async def write_then(database, action):
    async with database.transaction() as transaction:
        await transaction.value("INSERT INTO notes VALUES ('written')")
        await action(transaction)


async def test_an_os_error_from_the_block_rolls_back_and_is_no_outage(database):
    async def fail(_):
        raise PermissionError("the object store said no")

    with pytest.raises(PermissionError):
        await write_then(database, fail)

    assert await notes(database) is None


@pytest.mark.parametrize("found_by", ["the next statement", "the commit"])
async def test_a_connection_lost_in_a_transaction_is_an_outage(database, database_url, found_by):
    async def lose_connection(transaction):
        backend = await transaction.value("SELECT pg_backend_pid()")
        async with open_database(database_url) as other:
            await other.value("SELECT pg_terminate_backend(:backend, 60000)", backend=backend)
        if found_by == "the next statement":
            await transaction.value("SELECT 1")

    with pytest.raises(UnavailableError, match="database is not answering"):
        await write_then(database, lose_connection)

    assert await notes(database) is None


async def test_a_nested_transaction_rolls_back_alone(database):
    async def fail(_):
        raise LookupError

    async with database.transaction() as transaction:
        await transaction.value("INSERT INTO notes VALUES ('outer')")
        with pytest.raises(LookupError):
            await write_then(transaction, fail)

    assert await notes(database) == ["outer"]
