"""A throwaway PostgreSQL server that needs no root, with a clock that tests can advance."""

import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import asynccontextmanager, contextmanager, nullcontext
from pathlib import Path

import asyncpg

from fireyard.local.postgres import installed_versions
from fireyard.store.database import open_database
from fireyard.store.schema import migrate
from fireyard.worker.network import inside

# pg_catalog comes last on the search path, so these hide PostgreSQL's own functions. They exist
# before the migrations run, so column defaults and views use them too.
_CLOCK = """
CREATE SCHEMA test_clock;
CREATE TABLE test_clock.advanced (by interval);
INSERT INTO test_clock.advanced VALUES ('0');
CREATE FUNCTION test_clock.now() RETURNS timestamptz LANGUAGE plpgsql STABLE
    AS 'BEGIN RETURN pg_catalog.now() + (SELECT by FROM test_clock.advanced); END';
CREATE FUNCTION test_clock.clock_timestamp() RETURNS timestamptz LANGUAGE plpgsql
    AS 'BEGIN RETURN pg_catalog.clock_timestamp() + (SELECT by FROM test_clock.advanced); END';
"""
_SETTINGS = """
listen_addresses = ''
search_path = 'public, test_clock, pg_catalog'
fsync = off
jit = off
"""


class Server:
    def __init__(self, folder):
        self._folder = folder
        self._numbers = itertools.count()
        self._has_migrated_template = False

    def url_of(self, name):
        return f"postgresql://postgres@/{name}?host={self._folder}"

    @asynccontextmanager
    async def new_database(self, migrated=True):
        """Yields the URL of a database that is dropped afterwards."""
        if migrated and not self._has_migrated_template:
            await self._run("CREATE DATABASE migrated")
            async with open_database(self.url_of("migrated")) as database:
                await migrate(database)
            self._has_migrated_template = True
        name = f"test_{next(self._numbers)}"
        template = "migrated" if migrated else "template1"
        await self._run(f"CREATE DATABASE {name} TEMPLATE {template}")
        try:
            yield self.url_of(name)
        finally:
            await self._run(f"DROP DATABASE {name} WITH (FORCE)")

    async def _run(self, statement):
        async with open_database(self.url_of("postgres")) as database:
            await database.value(statement)


@contextmanager
def running_postgres(namespace=None):
    """In a sealed `namespace`, the server also takes TLS connections on port 5432."""
    versions = installed_versions()
    assert versions, "PostgreSQL is not installed. Run scripts/setup --dev."
    programs = Path(f"/usr/lib/postgresql/{versions[-1]}/bin")
    user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.

    def run(program, *arguments):
        done = subprocess.run(
            [shutil.which(program, path=f"{programs}:/usr/bin"), *arguments],
            user=user,
            cwd="/",
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr

    with tempfile.TemporaryDirectory(prefix="fireyard-postgres-") as folder:
        if user:
            shutil.chown(folder, user)
        data = Path(folder, "data")
        run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "-N", data)
        with (data / "postgresql.conf").open("a") as settings:
            settings.write(f"{_SETTINGS}unix_socket_directories = '{folder}'\n")
            if namespace:
                settings.write("listen_addresses = '*'\nssl = on\n")
                (data / "pg_hba.conf").write_text(
                    "local all all trust\nhostssl all all all trust\n"
                )
                files = ("-keyout", data / "server.key", "-out", data / "server.crt")
                run("openssl", "req", "-x509", "-nodes", "-subj", "/CN=database", *files)
        with inside(namespace.path) if namespace else nullcontext():
            run("pg_ctl", "start", "-D", data, "-l", data / "server.log")
        try:
            run("psql", "-h", folder, "-U", "postgres", "-X", "-c", _CLOCK, "template1")
            yield Server(folder)
        finally:
            run("pg_ctl", "stop", "-D", data, "-m", "immediate")


async def advance_database_clock(database, seconds):
    await database.value(
        "UPDATE test_clock.advanced SET by = by + make_interval(secs => :seconds)",
        seconds=float(seconds),
    )


@asynccontextmanager
async def an_old_replica(database_url):
    """Control knows an older replica by the name of its database session."""
    name = {"application_name": "fireyard controllers 9"}
    connection = await asyncpg.connect(database_url, server_settings=name)
    yield
    await connection.close()
