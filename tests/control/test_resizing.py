"""A sandbox's size, and the quota and host capacity that it takes."""

import pytest

from fireyard import ConflictError, InvalidRequestError, RateLimitError
from fireyard.integrations.provisioning import leased_sandbox
from fireyard.model.errors import Code


async def taken(control):
    organisation = await control.client.get_organisation("default")
    on_hosts = sum([host.used_memory_mib async for host in control.client.list_hosts()])
    return organisation.used_vcpus, organisation.used_memory_mib, on_hosts


def size_of(info):
    return info.vcpus, info.memory_mib


async def suspended(control, **options):
    box = await control.create(**options)
    await box.suspend()
    await control.settle()
    return box


async def test_a_boot_from_disk_takes_and_gives_back_the_new_size(control):
    box = await suspended(control)

    info = await box.resume(from_disk=True, vcpus=4, memory_mib=2048)

    assert (size_of(info), await taken(control)) == ((4, 2048), (4, 2048, 2048))
    assert size_of(await box.resume(from_disk=True, vcpus=4)) == (4, 2048), "a retry is harmless"
    await box.suspend()
    await control.settle()
    assert (size_of(await box.refresh()), await taken(control)) == ((4, 2048), (0, 0, 0))


async def test_a_failed_resize_leaves_the_size_that_the_saved_memory_needs(control):
    box = await suspended(control)
    for worker in control.workers.values():
        worker.fail_next("start", ConflictError(Code.SANDBOX_FAILED, "No boot."))

    with pytest.raises(ConflictError, match="No boot"):
        await box.resume(from_disk=True, vcpus=4, memory_mib=2048)

    await control.settle()
    assert (size_of(await box.refresh()), await taken(control)) == ((1, 512), (0, 0, 0))
    assert size_of(await box.resume()) == (1, 512)


async def test_recovering_a_save_from_before_a_resize_restores_the_earlier_size(control):
    box = await suspended(control)
    await box.resume(from_disk=True, memory_mib=2048)
    executor = control.services.executor
    await executor.fail(await executor.get(box.id), "The VM stopped.")
    await control.settle()

    assert size_of(await box.resume(recover=True)) == (1, 512)
    assert await taken(control) == (1, 512, 512)


async def test_a_new_size_must_fit_the_quota(control):
    box = await suspended(control, client=await control.new_tenant("small", max_memory_mib=1024))

    with pytest.raises(RateLimitError, match="1024 MiB"):
        await box.resume(from_disk=True, memory_mib=2048)

    assert size_of(await box.resume()) == (1, 512)


async def test_sizes_that_cannot_apply_are_refused(control):
    box = await control.create()

    with pytest.raises(ConflictError, match=f"fireyard sandbox suspend {box.id}"):
        await box.resume(from_disk=True, vcpus=2, disk_mib=9000)
    with pytest.raises(InvalidRequestError, match="only with `from_disk`"):
        await box.resume(memory_mib=1024)
    with pytest.raises(InvalidRequestError, match="cannot shrink"):
        await box.update(disk_mib=box.info.disk_mib - 1)

    assert (await box.refresh()).model_dump(include={"vcpus", "disk_mib"}) == {
        "vcpus": 1,
        "disk_mib": box.info.disk_mib,
    }


async def test_only_a_sandbox_with_a_vm_needs_its_host_to_grow_the_disk(control):
    running, paused, asleep = (
        await control.create(),
        await control.create(),
        await suspended(control),
    )
    await paused.pause()

    grown = [await box.update(disk_mib=9000) for box in (running, paused, asleep)]

    assert [(info.state, info.disk_mib) for info in grown] == [
        ("running", 9000),
        ("running", 9000),
        ("suspended", 9000),
    ]
    assert sum(worker.count("grow_disk") for worker in control.workers.values()) == 2


async def test_a_trial_that_could_never_fit_the_quota_does_not_wait(control):
    client = await control.new_tenant("small", max_vcpus=4)

    with pytest.raises(RateLimitError, match=r"with 8 vCPU.* can never fit"):
        async with leased_sandbox(client, "base", vcpus=8):
            pass
