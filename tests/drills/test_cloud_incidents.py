"""Drills whose faults are AWS's, and so are staged in the mock of Auto Scaling."""

import re
from functools import partial

import pytest

from harness.cloud import platform_on_mock_aws
from harness.platform import free_metrics_ports
from harness.prometheus import prometheus
from harness.runbooks import Drill
from harness.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    with platform_on_mock_aws(tmp_path_factory, metrics_port=free_metrics_ports()) as cloud:
        yield cloud


@pytest.fixture
def paged(cloud, tmp_path):
    with prometheus(tmp_path, cloud.platform) as watcher:
        yield partial(Drill, cloud.platform, watcher)


def test_cloud_failing(cloud, paged):
    decoys = cloud.serving()  # These hosts seem to have no instances, and must not be removed.
    cloud.aws.fail("DescribeAutoScalingGroups", times=10_000)

    drill = paged("CloudFailing")
    assert "AccessDenied" in drill.paste("Diagnosis")
    cloud.aws.fail("DescribeAutoScalingGroups", times=0)  # The fix is `pulumi up`.

    assert drill.see_it_clear() == "true\n"
    assert len(cloud.serving()) == len(decoys) > 0


def test_host_not_joining(cloud, paged):
    aws, before = cloud.aws, cloud.aws.instances(cloud.main)
    cloud.boots = False
    cloud.platform.cli("fleet", "scale", "--min", 3, "--until", "1h")
    (late,) = eventually(lambda: set(aws.instances(cloud.main)) - set(before))
    cloud.name(late)
    cloud.boots = True
    for decoy in before:  # These instances are older, but have joined.
        aws.age(decoy, 2 * 3600)
    aws.age(late, 31 * 60)

    drill = paged("HostNotJoining")
    assert re.findall(r"\bi-\w+", drill.paste("Diagnosis")) == [late]
    aws.age(late, 3600)
    eventually(lambda: "switched off" in cloud.platform.client.fleet.status().decision.reason)
    assert late in aws.instances(cloud.main), "it is kept to be looked at"
    drill.paste("Fix")
    drill.see_it_clear()

    eventually(lambda: len(cloud.serving()) == 3)
    assert aws.lifecycle(late) is None
    cloud.platform.client.fleet.remove_floor()


def test_no_ec2_capacity(cloud, paged):
    cloud.aws.run_out_of_capacity(cloud.main)
    cloud.aws.run_out_of_capacity(cloud.other)
    cloud.platform.cli("fleet", "scale", "--min", 4, "--until", "1h")

    drill = paged("NoEc2Capacity")
    found = drill.paste("Diagnosis")
    assert "sufficient" in found
    # The decoy is the groups' maximum, which gives the same shortage but has another fix.
    assert re.findall(r"^ALERT +(\w+)", found, re.MULTILINE) == ["NoEc2Capacity"]
    drill.paste("Fix")

    assert drill.see_it_clear().startswith("true\n")
