"""runbooks/scaling-for-a-launch.md, pasted into a shell."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from harness.platform import SHORT_LIMITS
from harness.runbooks import Runbook
from harness.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HOST_MIB = 51_200
USUAL = (40, 20_480)
DECOY = (400, 25_600)  # The most sandboxes, but they are small and fit on one host.
LAUNCH = (60, 122_880)
FORECAST = {0: USUAL, 60: USUAL, 61: DECOY, 90: DECOY, 91: USUAL}
FORECAST |= {300: USUAL, 301: LAUNCH, 330: LAUNCH, 331: USUAL, 480: USUAL}
ADVICE = r"Recommended: .*\n +At (.*) UTC, run `fireyard fleet scale --min (\d+) --until (\w+)`"


def test_hosts_are_ready_for_the_peak_of_memory_and_not_of_sandboxes(spare_platform, tmp_path):
    platform = spare_platform(
        host_memory_mib=HOST_MIB,
        max_workers=4,
        scale_in_after_seconds=1,
        retirements_per_hour=1000,
        **SHORT_LIMITS,
    )
    platform.up()
    runbook, fleet = Runbook("scaling-for-a-launch"), platform.client.fleet
    start = datetime.now(UTC) + timedelta(minutes=10)

    runbook.run("1. Days before: describe the demand", platform)
    with (tmp_path / "launch.csv").open("a") as trace:
        for minute, (sandboxes, mib) in FORECAST.items():
            trace.write(f"{start + timedelta(minutes=minute):%FT%TZ},{sandboxes},{mib}\n")
    plan = runbook.run("2. Days before: find the minimum fleet size", platform, PRICE="1")
    at, hosts, until = re.search(ADVICE, plan).groups()

    ahead = start + timedelta(minutes=300) - datetime.fromisoformat(f"{at}Z")
    assert timedelta(minutes=15) <= ahead <= timedelta(minutes=30)
    assert (int(hosts) - 1) * HOST_MIB < LAUNCH[1] <= int(hosts) * HOST_MIB

    pool = {"POOL": "default", "WARM": "2"}
    step = "6. On the day: launch the hosts and fill the pool"
    runbook.run(step, platform, HOSTS=hosts, UNTIL=until, **pool)
    eventually(lambda: fleet.status().headroom.free_mib >= LAUNCH[1])
    eventually(lambda: platform.client.pools.get("default").ready >= 2)
    assert len(re.findall(r"^worker-\d +ok ", runbook.run("Verify", platform), re.M)) == int(hosts)

    runbook.run("Roll back", platform, POOL="default", USUAL_MIN="1")
    eventually(lambda: len(fleet.status().hosts) == 1)
    assert platform.client.pools.get("default").min_size == 1
