"""A real control process and real workers, whose instances are in a mock of Auto Scaling."""

import signal

import pytest

from fireyard import ConflictError, State
from harness.cloud import platform_on_mock_aws
from harness.counting import counting
from harness.waiting import eventually


@pytest.fixture(scope="module")
def running_cloud(tmp_path_factory):
    with platform_on_mock_aws(tmp_path_factory) as cloud:
        yield cloud


@pytest.fixture
def cloud(running_cloud):
    cloud, client = running_cloud, running_cloud.platform.client
    yield cloud
    for sandbox in client.list_sandboxes():
        cloud.platform.delete(sandbox.id)
    client.fleet.remove_floor()
    eventually(
        lambda: len(cloud.serving()) == len(cloud.aws.instances(cloud.main)) == 2,
        explain=client.fleet.status,
    )


@pytest.mark.slow
def test_the_termination_hook_is_kept_alive_until_the_host_is_drained(cloud):
    aws, box = cloud.aws, cloud.platform.create()
    home, instance = box.info.host, cloud.instance_of(box.info.host)

    with counting(cloud.platform, [box]):
        aws.start_termination(instance)
        eventually(lambda: aws.lifecycle(instance) is None)

    assert (box.refresh().state, box.info.host != home) == (State.RUNNING, True)
    assert {call["InstanceId"] for call in aws.requests("RecordLifecycleActionHeartbeat")} == {
        instance
    }
    eventually(lambda: home not in [host.name for host in cloud.platform.client.list_hosts()])


@pytest.mark.slow
def test_with_nowhere_to_move_a_spot_notice_suspends(cloud):
    platform, box = cloud.platform, cloud.platform.create()
    box.run("echo kept >/dev/shm/note")
    instance, (other,) = cloud.instance_of(box.info.host), cloud.serving() - {box.info.host}
    platform.client.fleet.cordon(other)
    cloud.boots = False

    cloud.aws.interrupt_spot(instance)

    eventually(lambda: cloud.aws.lifecycle(instance) is None)
    assert box.refresh().state == State.SUSPENDED
    platform.client.fleet.uncordon(other)
    cloud.boots = True
    assert box.run("cat /dev/shm/note").stdout == "kept\n"


@pytest.mark.slow
def test_without_capacity_it_alerts_and_turns_to_the_next_group(cloud):
    aws, platform = cloud.aws, cloud.platform
    aws.run_out_of_capacity(cloud.main)
    cloud.boots = False

    platform.cli("fleet", "scale", "--min", 3, "--until", "1h")

    (instance,) = eventually(lambda: aws.instances(cloud.other))
    eventually(lambda: aws.desired(cloud.main) == 2)
    assert "main" in eventually(
        lambda: platform.client.fleet.status().alerts.get("no_ec2_capacity")
    )

    aws.age(instance, 3600)  # It has never joined.
    eventually(lambda: aws.lifecycle(instance) is None)
    platform.client.fleet.remove_floor()
    aws.restore_capacity(cloud.main)
    cloud.boots = True
    eventually(lambda: "never joined" in platform.cli("fleet", "status").stdout)
    eventually(lambda: not aws.instances(cloud.other))


@pytest.mark.slow
def test_a_silent_host_is_fenced_only_once_ec2_says_that_it_has_ended(cloud):
    platform, box = cloud.platform, cloud.platform.create()
    box.checkpoint()
    home, instance = box.info.host, cloud.instance_of(box.info.host)
    cloud.aws.age(instance, 3600)

    platform.process(home).send_signal(signal.SIGSTOP)
    eventually(lambda: "holds 1" in platform.client.fleet.status().alerts.get("host_lost", ""))
    assert (box.refresh().state, cloud.aws.lifecycle(instance)) == (State.RUNNING, "InService")

    cloud.aws.set_state(instance, "terminated")

    eventually(lambda: box.refresh().state == State.FAILED)
    with pytest.raises(ConflictError, match="was lost"):
        box.run("true")
    assert box.resume(recover=True).host != home
    eventually(lambda: cloud.aws.lifecycle(instance) is None)
    platform.kill(home)


@pytest.mark.slow
def test_hosts_that_are_all_due_for_maintenance_go_one_at_a_time_and_only_if_allowed(cloud):
    aws, fleet, box = cloud.aws, cloud.platform.client.fleet, cloud.platform.create()
    old = aws.instances(cloud.main)
    fleet.switch(retiring="off")
    for instance in old:
        aws.schedule_maintenance(instance)
    eventually(lambda: "notice_unheeded" in fleet.status().alerts)
    assert {host.cause for host in fleet.status().hosts if host.instance_id in old} == {None}

    def are_gone():
        assert sum(host.status == "draining" for host in fleet.status().hosts) <= 1
        return not any(map(aws.lifecycle, old))

    with counting(cloud.platform, [box]):
        fleet.switch(retiring="on")
        eventually(are_gone)


@pytest.mark.slow
def test_a_lost_host_that_comes_back_before_it_is_terminated_is_drained_first(cloud):
    platform, box = cloud.platform, cloud.platform.create()
    home, instance = box.info.host, cloud.instance_of(box.info.host)
    box.run("echo kept >/dev/shm/note")
    cloud.aws.fail("TerminateInstanceInAutoScalingGroup", times=1000)

    with platform.cut_off(home):
        eventually(lambda: platform.client.fleet.host(home).lost_at)
        cloud.aws.fail_status_check(instance)
        platform.sql("UPDATE hosts SET lost_at = lost_at - interval '1 hour'")
        eventually(lambda: "cloud_failing" in platform.client.fleet.status().alerts)
        assert platform.client.fleet.host(home).status == "ending"
    eventually(lambda: box.refresh().host != home)
    cloud.aws.fail("TerminateInstanceInAutoScalingGroup", times=0)

    eventually(lambda: cloud.aws.lifecycle(instance) is None)
    assert box.run("cat /dev/shm/note").stdout == "kept\n"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_new_image_rolls_the_fleet_new_before_old(cloud):
    aws, fleet = cloud.aws, cloud.platform.client.fleet
    box, old = cloud.platform.create(), set(aws.instances(cloud.main))
    fewest = 2

    def is_done():
        nonlocal fewest
        status = fleet.status()
        fewest = min(fewest, sum(host.status == "in_service" for host in status.hosts))
        return status.roll and status.roll.state == "done"

    with counting(cloud.platform, [box]):
        aws.publish_version(cloud.main)
        eventually(is_done, seconds=600, explain=fleet.status)

    eventually(lambda: old.isdisjoint(aws.instances(cloud.main)))
    assert (fewest, aws.desired(cloud.main), fleet.status().roll.replaces_all) == (2, 2, False)
