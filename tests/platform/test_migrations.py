"""A database as each earlier release left it opens whole."""

import subprocess

import pytest

from fireyard.store.database import open_database
from fireyard.store.fleet import hosts
from fireyard.store.images import templates
from fireyard.store.lifecycle import sandboxes, transitions
from fireyard.store.schema import is_migrated, migrate
from harness.platform import REPOSITORY

AT_VERSION_3 = """
    CREATE TABLE schema_migrations (version integer PRIMARY KEY);
    INSERT INTO schema_migrations VALUES (1), (2), (3);
    INSERT INTO organisations (id, name) VALUES ('o', 'acme');
    INSERT INTO projects (id, organisation_id, name) VALUES ('p', 'o', 'default');
    INSERT INTO hosts (name, url, vmm, vmm_version, worker_release, memory_mib, max_sandboxes)
        VALUES ('h', 'https://h', 'firecracker', 'v1', '0.1.0', 4096, 10);
    INSERT INTO template_releases VALUES ('r', '{"format_version": 1, "disk_sha256": "d",
        "user": "user", "size": {"vcpus": 1, "memory_mib": 512, "disk_mib": 4096}}');
    INSERT INTO template_tags VALUES ('base', 'r');
    INSERT INTO snapshots (id, organisation_id, sandbox_id, timeline, host, sha256)
        VALUES ('s', 'o', 'asleep', 0, 'h', 'sum');
    INSERT INTO sandboxes (
        id, state, holds_host, snapshot_id, generation, organisation_id, project_id, template,
        release_id, vcpus, memory_mib, disk_mib, env, metadata, host, vmm, source,
        request_fingerprint
    ) SELECT *, 'o', 'p', 'base', 'r', 1, 512, 4096, '{}', '{}', 'h', 'firecracker', 'snapshot', ''
    FROM (VALUES ('awake', 'running', true, NULL, 1), ('asleep', 'suspended', false, 's', 7)) AS it;
"""


@pytest.fixture
def url(platform):
    platform.sql("CREATE DATABASE earlier")
    yield f"postgresql://postgres@/earlier?host=/run/{platform.name}"
    platform.sql("DROP DATABASE earlier WITH (FORCE)")


async def test_hosts_and_sandboxes_from_before_the_fleet_carry_on(platform, url):
    released = sorted(REPOSITORY.glob("platform/fireyard/store/migrations/000[123]_*.sql"))
    script = "".join(path.read_text() for path in released) + AT_VERSION_3
    psql = [*platform.psql, "--dbname=earlier", "--set=ON_ERROR_STOP=1"]
    subprocess.run(psql, input=script, text=True, check=True, capture_output=True)

    async with open_database(url) as database:
        assert not await is_migrated(database)
        await migrate(database)

        (host,) = await hosts.list_all(database, 15.0)
        assert (host.status, host.used_memory_mib, host.usage) == ("in_service", 512, None)
        asleep = await sandboxes.find(database, "asleep")
        assert (asleep.volumes, asleep.release.start, asleep.release.env) == ([], None, None)
        assert (await templates.resolve(database, "base", "p")).id == "r"
        resuming = await transitions.begin_resume(database, asleep, host, from_disk=False)
        assert (resuming.generation, resuming.snapshot_id) == (8, "s")
        assert (await hosts.find(database, 15.0, "h")).used_memory_mib == 1024
        deleted = await transitions.begin_delete(database, await sandboxes.find(database, "awake"))
        await transitions.finish_release(database, deleted)
        assert (await hosts.find(database, 15.0, "h")).used_memory_mib == 512
