"""Settings from one `fireyard up` to the next."""

import json

import pytest

from harness.platform import free_metrics_ports
from harness.waiting import eventually


@pytest.mark.slow
def test_settings_are_kept_until_they_are_changed_or_unset(spare_platform):
    platform = spare_platform(pools="{}")
    shell = platform.env
    platform.env = shell | {
        "FIREYARD_HOST_MEMORY_MIB": "2000",
        "FIREYARD_MAX_SANDBOXES": "7",
        "FIREYARD_METRICS_PORT": str(free_metrics_ports()),
        "FIREYARD_MEMORY_OVERCOMIT": "2",
    }
    assert "Did you mean FIREYARD_MEMORY_OVERCOMMIT?" in platform.up().stderr
    platform.env = shell
    platform.cli("down")
    targets = platform.data_dir / "metrics-targets.json"
    targets.unlink(missing_ok=True)

    def capacity():
        (host,) = platform.client.list_hosts()
        return host.memory_mib, host.max_sandboxes

    assert "Warning" not in platform.up().stderr
    assert capacity() == (2000, 7)
    eventually(lambda: targets.exists() and len(json.loads(targets.read_text())) == 3)
    assert "already up" in platform.up().stdout

    box = platform.create()
    vmm = platform.vmm_of(box.id)
    change = {"FIREYARD_HOST_MEMORY_MIB": "3000"}
    refused = platform.cli("up", "--unset", "FIREYARD_MAX_SANDBOXES", env=change, check=False)
    assert refused.returncode == 1
    assert "FIREYARD_HOST_MEMORY_MIB, FIREYARD_MAX_SANDBOXES" in refused.stderr
    invalid = platform.cli("up", "--restart", env={"FIREYARD_MAX_SANDBOXES": "x"}, check=False)
    assert invalid.returncode == 1
    assert "already up" in platform.up().stdout

    platform.cli("up", "--restart", "--unset", "FIREYARD_MAX_SANDBOXES", env=change)

    eventually(lambda: capacity() == (3000, 1000))
    assert box.run("echo alive").stdout == "alive\n"
    assert platform.vmm_of(box.id) == vmm

    unreachable = {"FIREYARD_DATABASE_URL": "postgresql:///none?host=/nonexistent"}
    failed = platform.cli("up", "--restart", env=unreachable, check=False)
    assert "saved settings" in failed.stderr
    platform.up()
    assert capacity() == (3000, 1000)
    assert box.run("echo alive").stdout == "alive\n"
    for log in platform.data_dir.glob("logs/*.log"):
        assert "is not a setting" not in log.read_text(), log
