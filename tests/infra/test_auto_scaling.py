"""`AutoScaling` through boto3 and HTTP, against moto and the layer that completes it."""

import asyncio
import os
import re
from datetime import UTC, datetime, timedelta
from functools import cache

import pytest
from botocore.loaders import create_loader

from fireyard.control.cloud import aws_calls
from fireyard.control.cloud.aws import AutoScaling
from fireyard.control.cloud.provider import CloudError
from harness.autoscaling import NO_CAPACITY, mock_aws

TERMINATE = "TerminateInstanceInAutoScalingGroup"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        # Each new session would spend half a second reading EC2's model again.
        patch.setattr("botocore.session.create_loader", cache(create_loader))
        with mock_aws(tmp_path_factory.mktemp("aws")) as aws:
            for name, value in aws.environment.items():
                patch.setenv(name, value)
            yield aws


@pytest.fixture
def aws(server):
    server.calls.clear()
    server.page_size = None
    return server


async def look(cloud):
    (group,) = await cloud.list_groups()
    return group, {instance.id: instance for instance in group.instances}


async def test_listing_groups_reads_every_page_and_keeps_the_order_of_preference(aws):
    last = aws.create_group("last", min_size=0, max_size=5, surge=2)
    first = aws.create_group("first", desired=3)
    named = aws.instances(first)[0]
    aws.name_host(named, "worker-1")
    aws.age(named, 3600)
    aws.page_size = 1

    groups = await AutoScaling([first, last]).list_groups()

    assert [(g.settings, g.desired, g.size_limit) for g in groups] == [(first, 3, 4), (last, 0, 7)]
    instances = {instance.id: instance for instance in groups[0].instances}
    assert set(instances) == set(aws.instances(first))
    old = instances.pop(named)
    assert (old.host, old.group) == ("worker-1", "first")
    assert 3600 <= (datetime.now(UTC) - old.launched_at).total_seconds() < 3700
    for instance in instances.values():
        assert re.fullmatch(r"ip-[\d-]+\.ec2\.internal", instance.host)
        assert not any((instance.notice, instance.is_outdated, instance.is_terminating))


async def test_listing_groups_takes_three_calls_and_never_asks_for_the_whole_account(aws):
    groups = [aws.create_group(name, desired=2) for name in ("a", "b")]
    await AutoScaling(groups).list_groups()
    assert len(aws.calls) == 3

    aws.calls.clear()
    empty = AutoScaling([aws.create_group(min_size=0)])
    await empty.list_groups()
    assert await empty.find_terminated([]) == set()
    assert await AutoScaling([]).list_groups() == []
    assert [call.operation for call in aws.calls] == ["DescribeAutoScalingGroups"]


async def test_more_instances_than_one_call_takes_are_all_seen(aws, monkeypatch):
    monkeypatch.setattr(aws_calls, "_IDS_PER_CALL", 5)
    settings = aws.create_group(max_size=6, desired=6)
    for instance in aws.instances(settings):
        aws.schedule_maintenance(instance)

    group, _ = await look(AutoScaling([settings]))

    assert [instance.notice.cause for instance in group.instances] == ["maintenance"] * 6
    assert [len(r["InstanceIds"]) for r in aws.requests("DescribeInstanceStatus")] == [5, 1]


async def test_a_new_template_version_outdates_only_what_was_launched_before_it(aws):
    settings = aws.create_group()
    cloud = AutoScaling([settings])
    before, _ = await look(cloud)

    aws.publish_version(settings)
    await cloud.resize(before, 2)

    after, instances = await look(cloud)
    assert after.version != before.version
    assert [instances[key].is_outdated for key in aws.instances(settings)] == [True, False]
    aws.point_at_version(settings, "$Latest")
    assert not any(instance.is_outdated for instance in (await look(cloud))[0].instances)


async def test_a_group_with_several_types_outdates_an_old_version_and_a_removed_type(aws):
    settings = aws.create_group(instance_types=("m6id.metal", "r6id.metal"))
    cloud = AutoScaling([settings])

    async def outdated():
        group, instances = await look(cloud)
        return group.version, [instances[key].is_outdated for key in aws.instances(settings)]

    first, before = await outdated()
    aws.set_instance_types(settings, "r6id.metal", "m6id.metal")
    await cloud.resize((await look(cloud))[0], 2)
    assert (before, await outdated()) == ([False], (first, [False, False]))

    aws.set_instance_types(settings, "r6id.metal", "c6id.metal")
    second, after_removal = await outdated()
    aws.publish_version(settings)
    await cloud.resize((await look(cloud))[0], 3)
    third, after_new_image = await outdated()

    assert (after_removal, after_new_image) == ([True, False], [True, True, False])
    assert len({first, second, third}) == 3


async def test_a_suspended_launch_process_is_reported_until_it_is_resumed(aws):
    settings = aws.create_group()
    cloud = AutoScaling([settings])

    aws.set_launch_suspended(settings, True)
    error = (await look(cloud))[0].launch_error
    aws.set_launch_suspended(settings, False)

    assert re.search(f"Suspended by a test.*resume-processes.*{settings.scaling_group}", error)
    assert (await look(cloud))[0].launch_error is None


@pytest.mark.parametrize(
    ("instance_type", "check", "minutes", "has_notice"),
    [
        ("m6id.metal", "SystemStatus", 20, False),
        ("i7i.metal-24xl", "InstanceStatus", 20, False),
        ("m6id.metal", "SystemStatus", 26, True),
        ("m6id.metal", "AttachedEbsStatus", 1, True),
        ("m8id.2xlarge", "SystemStatus", 1, True),
    ],
)
async def test_only_metal_may_fail_a_check_for_as_long_as_a_reboot_takes(
    aws, instance_type, check, minutes, has_notice
):
    settings = aws.create_group(instance_types=(instance_type,))
    (instance,) = aws.instances(settings)
    aws.age(instance, 24 * 3600)
    aws.fail_status_check(instance, check, for_seconds=minutes * 60)

    _, instances = await look(AutoScaling([settings]))

    assert bool(instances[instance].notice) == has_notice


async def test_each_notice_reaches_only_its_own_instance(aws):
    settings = aws.create_group(max_size=9, desired=9, spot=True)
    held, spot, retiring, past, broken, booting, hung, dead, well = aws.instances(settings)
    aws.start_termination(held)
    aws.interrupt_spot(spot)
    for instance in (spot, retiring, broken):
        aws.schedule_maintenance(instance)
    for outcome in ("[Completed]", "[Canceled]"):
        aws.schedule_maintenance(past, "system-reboot", f"{outcome} A reboot")
    aws.fail_status_check(broken)
    for instance in (booting, hung):
        aws.fail_status_check(instance, "InstanceStatus")
    aws.age(hung, 3600)
    aws.set_state(dead, "stopped")

    _, instances = await look(AutoScaling([settings]))

    assert {key: it.notice.cause for key, it in instances.items() if it.notice} == {
        held: "termination",
        spot: "spot",
        retiring: "maintenance",
        broken: "unhealthy",
        hung: "unhealthy",
        dead: "unhealthy",
    }
    assert well in instances
    assert "instance-retirement is scheduled for 20" in instances[retiring].notice.detail
    assert [
        key for key, it in instances.items() if it.is_in_lifecycle_hook and it.is_terminating
    ] == [held]


async def test_an_instance_that_died_is_listed_until_its_place_is_freed(aws):
    settings = aws.create_group(desired=3)
    cloud = AutoScaling([settings])
    dead, forgotten, just_launched = aws.instances(settings)
    for instance in (dead, forgotten):
        aws.set_state(instance, "terminated")
    for instance in (forgotten, just_launched):
        aws.set_state(instance, None)

    group, instances = await look(cloud)

    assert [instance.host for instance in group.instances] == [None] * 3
    assert {key for key, it in instances.items() if it.notice} == {dead, forgotten}
    assert (await look(cloud))[1][just_launched] == instances[just_launched]
    await cloud.terminate(group, instances[dead])
    await cloud.complete_hook(group, instances[dead])
    assert set((await look(cloud))[1]) == {forgotten, just_launched}


async def test_a_failed_launch_is_reported_only_while_it_explains_a_shortage(aws):
    settings = aws.create_group(desired=2)
    cloud = AutoScaling([settings])
    group, _ = await look(cloud)
    aws.run_out_of_capacity(settings)

    await cloud.resize(group, 4)
    await cloud.terminate(group, group.instances[0])
    assert (await look(cloud))[0].launch_error == NO_CAPACITY

    await cloud.resize(group, 1)
    assert (await look(cloud))[0].launch_error is None

    aws.stall_launches(settings)
    await cloud.resize(group, 2)
    assert (await look(cloud))[0].launch_error is None, "that failure was of an earlier request"


async def test_a_resize_ends_no_instance_even_one_that_is_not_yet_protected(aws):
    settings = aws.create_group()
    cloud = AutoScaling([settings])
    stale, _ = await look(cloud)
    await cloud.resize(stale, 3)
    launched = aws.instances(settings)
    aws.set_lifecycle(launched[-1], "Pending")

    await cloud.resize(stale, 1)

    assert (aws.instances(settings), aws.desired(settings)) == (launched, 3)
    with pytest.raises(CloudError, match=r"SetDesiredCapacity was refused \(ValidationError\)"):
        await cloud.resize(stale, stale.size_limit + 1)


async def test_a_termination_ends_that_instance_once_however_often_it_is_asked_for(aws):
    settings = aws.create_group(desired=3)
    cloud, next_leader = AutoScaling([settings]), AutoScaling([settings])
    group, instances = await look(cloud)
    first, chosen, last = aws.instances(settings)
    instance = instances[chosen]

    await asyncio.gather(*(cloud.terminate(group, instance) for _ in range(3)))
    await next_leader.terminate(group, instance)
    aws.set_lifecycle(chosen, "InService")  # A description that lags.
    await cloud.terminate(group, instance)
    assert (await look(cloud))[1][chosen].is_terminating
    aws.set_lifecycle(chosen, "Terminating:Wait")
    await cloud.extend_hook(group, instance)
    assert aws.requests("RecordLifecycleActionHeartbeat")[0]["InstanceId"] == chosen
    assert await cloud.find_terminated([chosen]) == set()

    await cloud.complete_hook(group, instance)
    for repeat in (cloud.complete_hook, cloud.extend_hook, cloud.terminate):
        await repeat(group, instance)

    assert (aws.instances(settings), aws.desired(settings)) == ([first, last], 2)
    assert await cloud.find_terminated([first, chosen, last]) == {chosen}
    assert len(aws.requests(TERMINATE)) == 1


async def test_a_termination_whose_reply_is_lost_shrinks_the_group_once(aws):
    settings = aws.create_group(desired=3)
    cloud = AutoScaling([settings])
    group, _ = await look(cloud)
    aws.lose_reply(TERMINATE)

    with pytest.raises(CloudError, match=f"{TERMINATE} failed"):
        await cloud.terminate(group, group.instances[0])
    await cloud.terminate(group, group.instances[0])

    assert aws.desired(settings) == 2


async def test_at_the_minimum_size_a_terminated_instance_is_replaced(aws):
    settings = aws.create_group(min_size=1)
    cloud = AutoScaling([settings])
    group, _ = await look(cloud)

    await cloud.terminate(group, group.instances[0])

    assert aws.desired(settings) == 1
    assert list(map(aws.lifecycle, aws.instances(settings))) == ["Terminating:Wait", "InService"]


async def test_an_instance_of_another_group_is_never_terminated(aws):
    cloud = AutoScaling([aws.create_group(name, desired=2) for name in ("a", "b")])
    one, other = await cloud.list_groups()

    await cloud.terminate(one, other.instances[0])

    assert aws.requests(TERMINATE) == []


async def test_only_a_terminated_or_stopped_instance_has_certainly_ended(aws):
    states = ("pending", "running", "stopping", "shutting-down", "stopped", "terminated")
    settings = aws.create_group(max_size=6, desired=6)
    state_of = dict(zip(aws.instances(settings), states, strict=True))
    for instance, state in state_of.items():
        aws.set_state(instance, state)

    ended = await AutoScaling([settings]).find_terminated([*state_of, "i-0123456789abcdef0"])

    assert {state_of[instance] for instance in ended} == {"stopped", "terminated"}


async def test_an_id_that_ec2_does_not_know_has_ended_only_once_that_has_lasted(aws):
    settings, now = aws.create_group(desired=3), datetime.now(UTC)
    gone, flickering, vouched_for = ids = aws.instances(settings)
    cloud = AutoScaling([settings], lambda: now)
    elsewhere = AutoScaling([settings.model_copy(update={"scaling_group": "no"})], lambda: now)
    aws.set_state(gone, "terminated")
    aws.fail_status_check(flickering)
    for instance in ids:
        aws.set_state(instance, None)
    assert await cloud.find_terminated(ids) == await elsewhere.find_terminated(ids) == set()

    now += timedelta(minutes=9)
    aws.set_state(flickering, "running")
    assert await cloud.find_terminated(ids) == set()
    now += timedelta(minutes=2)
    aws.set_state(flickering, None)

    assert await cloud.find_terminated([gone, flickering, vouched_for]) == {gone}
    with pytest.raises(CloudError, match="found no group named no"):
        await elsewhere.find_terminated(ids)


async def test_every_refusal_is_an_error_that_names_its_call(aws):
    settings = aws.create_group(desired=2, spot=True)
    cloud = AutoScaling([settings])
    group, _ = await look(cloud)
    instance = group.instances[0]
    aws.run_out_of_capacity(settings)
    await cloud.resize(group, 3)

    for operation, attempt in {
        "DescribeAutoScalingGroups": cloud.list_groups,
        "DescribeInstanceStatus": cloud.list_groups,
        "DescribeSpotInstanceRequests": cloud.list_groups,
        "DescribeScalingActivities": cloud.list_groups,
        "DescribeInstances": lambda: cloud.find_terminated([instance.id]),
        "SetDesiredCapacity": lambda: cloud.resize(group, 4),
        TERMINATE: lambda: cloud.terminate(group, instance),
        "RecordLifecycleActionHeartbeat": lambda: cloud.extend_hook(group, instance),
        "CompleteLifecycleAction": lambda: cloud.complete_hook(group, instance),
    }.items():
        aws.fail(operation, "ValidationError")
        with pytest.raises(CloudError, match=rf"^{operation} was refused \(ValidationError\): The"):
            await attempt()


async def test_a_throttled_call_is_tried_three_times(aws, monkeypatch):
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda seconds: None)
    cloud = AutoScaling([aws.create_group(min_size=0)])

    aws.fail("DescribeAutoScalingGroups", "Throttling", times=2)
    assert await cloud.list_groups()
    aws.fail("DescribeAutoScalingGroups", "Throttling", times=3)
    with pytest.raises(CloudError, match="Throttling"):
        await cloud.list_groups()


async def test_a_missing_region_is_an_error_of_the_first_call(aws, monkeypatch):
    cloud = AutoScaling([aws.create_group(min_size=0)])
    monkeypatch.delenv("AWS_DEFAULT_REGION")

    with pytest.raises(CloudError, match=r"DescribeAutoScalingGroups failed: .*region"):
        await cloud.list_groups()
