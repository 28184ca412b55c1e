import pytest

from fireyard.store.database import open_database
from fireyard.store.lifecycle import sandboxes

_ONE_OF_EACH = """
    INSERT INTO organisations (id, name, is_operator) VALUES ('x', 'x', true);
    INSERT INTO projects (id, organisation_id, name) VALUES ('x', 'x', 'x'), ('d', 'x', 'default');
    INSERT INTO hosts (name, url, vmm, vmm_version, worker_release, memory_mib, max_sandboxes)
        VALUES ('x', 'https://x', 'firecracker', 'v1', '0.1.0', 2000000, 10000);
    INSERT INTO template_releases VALUES ('x', '{"format_version": 1, "disk_sha256": "d",
        "user": "user", "size": {"vcpus": 1, "memory_mib": 512, "disk_mib": 4096}}');
    INSERT INTO snapshots (id, organisation_id, sandbox_id, timeline, host, sha256)
        VALUES ('x', 'x', 'x', 0, 'x', 'sum');
    INSERT INTO sandboxes (
        id, state, sequence, snapshot_id, organisation_id, project_id, template, release_id,
        vcpus, memory_mib, disk_mib, env, metadata, host, vmm, source, request_fingerprint
    ) VALUES (
        'x', 'paused', 1, 'x', 'x', 'x', 'base', 'x',
        1, 512, 4096, '{}', '{}', 'x', 'firecracker', 'snapshot', ''
    )"""


@pytest.fixture
async def database(database_url):
    async with open_database(database_url) as database:
        yield database


@pytest.fixture
async def sandbox(database):
    """A paused sandbox. It, its organisation, project, host and snapshot all have the id "x"."""
    async with database.connection() as connection:
        await connection.execute(_ONE_OF_EACH)
    return await sandboxes.find(database, "x")
