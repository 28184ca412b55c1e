import pytest

from fireyard.store.database import open_database


@pytest.fixture
async def database(database_url):
    async with open_database(database_url) as database:
        yield database
