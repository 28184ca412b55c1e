"""Batches, deleting by metadata, and the metadata of forks."""

import asyncio

import pytest

from fireyard import (
    AsyncSandbox,
    ConflictError,
    InvalidRequestError,
    RateLimitError,
    UnavailableError,
)
from fireyard.model.errors import Code, NotFoundError
from harness.waiting import PATIENCE_SECONDS


async def usage_of(control):
    hosts = [host async for host in control.client.list_hosts()]
    return [(host.used_sandboxes, host.used_vcpus, host.used_memory_mib) for host in hosts]


async def live_ids(client, **filters):
    return {info.id async for info in client.list_sandboxes(**filters)}


async def test_a_batch_is_spread_with_one_request_to_each_host(control):
    boxes = await AsyncSandbox.create_batch(20, client=control.client, vcpus=2, metadata={"a": "b"})

    assert [(box.info.state, box.info.metadata) for box in boxes] == [("running", {"a": "b"})] * 20
    assert await usage_of(control) == [(12, 24, 12 * 512), (8, 16, 8 * 512)]
    assert [worker.count("start_many") for worker in control.workers.values()] == [1, 1]
    assert {vm for worker in control.workers.values() for vm in worker.vms} == {b.id for b in boxes}
    assert (await control.client.get_organisation("default")).used_vcpus == 40


@pytest.mark.parametrize(
    ("count", "error", "text"),
    [(6, RateLimitError, "5 sandboxes"), (33, UnavailableError, "32 of 33")],
)
async def test_a_batch_that_does_not_fit_creates_nothing(control, count, error, text):
    tenant = await control.new_tenant("acme", max_sandboxes=5 if error is RateLimitError else None)

    with pytest.raises(error, match=text):
        await AsyncSandbox.create_batch(count, client=tenant)

    assert await live_ids(tenant) == set()
    assert await usage_of(control) == [(0, 0, 0)] * 2


async def test_one_vm_that_fails_undoes_the_batch_and_frees_its_key(control):
    request = {"json": {"count": 12}, "headers": {"Idempotency-Key": "k"}}
    control.workers["host-2"].fail_next("start", ConflictError(Code.SANDBOX_FAILED, "It died."))

    failed = await control.http.post("/v1/sandboxes/batch", **request)

    assert (failed.status_code, failed.json()["code"]) == (409, "restore_failed")
    assert [worker.vms for worker in control.workers.values()] == [{}, {}]
    assert await usage_of(control) == [(0, 0, 0)] * 2
    assert len((await control.http.post("/v1/sandboxes/batch", **request)).json()["items"]) == 12


async def test_repeats_of_a_batch_give_the_same_sandboxes(control):
    def post(count):
        headers = {"Idempotency-Key": "k"}
        return control.http.post("/v1/sandboxes/batch", json={"count": count}, headers=headers)

    replies = [*await asyncio.gather(post(5), post(5), post(5)), await post(5)]

    ids = await live_ids(control.client)
    assert [{item["id"] for item in reply.json()["items"]} for reply in replies] == [ids] * 4
    assert len(ids) == 5
    assert (await post(6)).json()["code"] == "idempotency_key_reused"


async def test_a_policy_that_changes_during_a_batch_reaches_its_sandbox(control):
    worker = control.workers["host-1"]
    with worker.blocking("start"):
        creating = asyncio.create_task(AsyncSandbox.create_batch(3, client=control.client))
        async with asyncio.timeout(PATIENCE_SECONDS):
            while worker.count("start") < 3:
                await asyncio.sleep(0.01)
        changed = await AsyncSandbox.connect(worker.calls[-1][1], client=control.client)
        updating = asyncio.create_task(changed.update(network={"allow": ["example.com"]}))
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not (await changed.refresh()).network.allow:
                await asyncio.sleep(0.01)
    await asyncio.gather(creating, updating)

    assert [subject for call, subject in worker.calls if call == "set_egress"] == [changed.id]


async def test_a_worker_of_the_first_release_gets_one_request_for_each_vm(control):
    for worker in control.workers.values():
        worker.fail_next("start_many", NotFoundError(Code.NOT_FOUND, "No such route."))

    boxes = await AsyncSandbox.create_batch(3, client=control.client)

    assert set(control.workers["host-1"].vms) == {box.id for box in boxes}


async def test_a_batch_is_limited_in_count_and_in_total_size(control):
    for options, text in (
        ({"count": 1001}, "1000"),
        ({"count": 99, "env": {"A": "x" * 10**5}}, "at most 83"),
    ):
        with pytest.raises(InvalidRequestError, match=text):
            await AsyncSandbox.create_batch(client=control.client, **options)


async def test_deleting_by_metadata_takes_every_page_and_nothing_else(start_control):
    control = await start_control()
    await control.add_worker(memory_mib=1 << 17, max_sandboxes=200)
    client, label = control.client, {"run": "7"}
    doomed = await AsyncSandbox.create_batch(120, client=client, metadata=label | {"more": "x"})
    other_run = await control.create(metadata={"run": "8"})
    await client.create_project("other")
    key = (await client.create_key("k", project="other")).key
    other_project = await control.create(type(client)(control.url, key), metadata=label)
    await client.quarantine(doomed[0].id, reason="Evidence.")

    deletions = await client.delete_sandboxes(metadata=label)

    assert sorted(it.id for it in deletions) == sorted(box.id for box in doomed)
    assert [(it.id, "quarantine" in it.error) for it in deletions if it.error] == [
        (doomed[0].id, True)
    ]
    assert await live_ids(client) == {doomed[0].id, other_run.id, other_project.id}


@pytest.mark.parametrize("query", ["", "?metadata=run", "?metadata=a=1&metadata=a=2"])
async def test_deleting_needs_clear_metadata(control, query):
    box = await control.create(metadata={"a": "2"})

    assert (await control.http.delete(f"/v1/sandboxes{query}")).status_code == 400
    assert await live_ids(control.client) == {box.id}


async def test_each_fork_can_have_its_own_metadata(control):
    box = await control.create(metadata={"task": "t", "seed": "0"})

    children = await box.fork(3, metadata=[{"seed": str(seed)} for seed in (1, 2, 3)])
    (same,) = await box.fork(metadata={"role": "judge"})

    assert [child.info.metadata for child in children] == [
        {"task": "t", "seed": it} for it in "123"
    ]
    assert same.info.metadata == {"task": "t", "seed": "0", "role": "judge"}
    with pytest.raises(InvalidRequestError, match="2 items, and `count` is 3"):
        await box.fork(3, metadata=[{}, {}])
    with pytest.raises(InvalidRequestError, match="includes the original's"):
        await box.fork(metadata={str(number): "" for number in range(64)})


async def test_the_cli_creates_forks_and_deletes_in_bulk(control):
    ids = (
        await control.cli("sandbox", "create", "--count", "2", "--wait", "5m", "-m", "a=b")
    ).split()
    forks = (await control.cli("sandbox", "fork", ids[0], "-n", "2", "-m", "seed=s{n}")).split()

    assert await live_ids(control.client, metadata={"seed": "s2"}) == {forks[1]}
    assert sorted((await control.cli("sandbox", "delete", "-m", "a=b")).split()) == sorted(
        ids + forks
    )
    assert await live_ids(control.client) == set()
