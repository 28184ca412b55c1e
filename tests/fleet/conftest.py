"""Three hosts with room for four default sandboxes each, and an autoscaler that acts at once."""

import pytest

from harness.platform import SHORT_LIMITS, Platform
from harness.waiting import eventually


@pytest.fixture(scope="package")
def platform(tmp_path_factory):
    platform = Platform(
        tmp_path_factory.mktemp("fleet"),
        pools="{}",
        host_memory_mib=2048,
        max_workers=4,
        host_silence_seconds=5,
        host_boot_seconds=1,
        spare_capacity_percent=0,
        scale_in_after_seconds=1,
        retirements_per_hour=1000,
        fleet_seconds=0.3,
        save_retry_seconds=3,
        **SHORT_LIMITS,
    )
    with platform.cleaned_up():
        platform.up_with_workers(3)
        platform.client.fleet.switch(growing="off")
        yield platform
    logs = (platform.data_dir / "logs").glob("*.log")
    platform.assert_clean_logs(*(log.stem for log in logs))


@pytest.fixture
def fleet(platform):
    return platform.client.fleet


@pytest.fixture(autouse=True)
def nothing_leaks(platform):
    yield
    client = platform.client
    for pool in client.pools.list():
        client.pools.delete(pool.name)
    for sandbox in client.list_sandboxes():
        platform.delete(sandbox.id)
    for checkpoint in client.list_checkpoints():
        client.delete_checkpoint(checkpoint.id)
    for host in client.list_hosts():
        if host.cause == "operator":
            client.fleet.uncordon(host.name)
    client.fleet.switch(growing="off", retiring="on")
    client.fleet.remove_floor()
    client.set_quota("default", max_stored_mib=None)
    platform.sql("DELETE FROM refusals")

    def leaks():
        hosts = list(client.list_hosts())
        found = {
            "VMs": platform.traces_of("[a-z0-9]" * 20),
            "room": [
                h.name for h in hosts if h.used_memory_mib or h.used_sandboxes or h.pooled_vms
            ],
            "hosts": [h.status for h in hosts if h.status != "ending"] != ["in_service"] * 3,
            "snapshots": platform.sql("SELECT id FROM snapshots WHERE discarded_at IS NULL"),
            "quota": platform.sql("SELECT name FROM organisations WHERE used_stored_bytes <> 0"),
        }
        return {kind: left for kind, left in found.items() if left}

    eventually(lambda: not leaks(), explain=leaks)
