"""A page of a list takes bounded memory, however large its items are."""

import tracemalloc

from fireyard.model import limits
from harness.rows import copy_sandbox


async def pages_of(control, path, **query):
    pages, query = [], {"limit": 1000} | query
    while True:
        pages.append((await control.http.get(path, params=query)).raise_for_status())
        if not (cursor := pages[-1].json()["next_cursor"]):
            return pages
        query["cursor"] = cursor


async def test_a_list_does_not_read_each_sandboxs_env(start_control):
    control = await start_control()
    await control.add_worker(memory_mib=2**20, max_sandboxes=1000)
    box = await control.create(env={"LARGE": "x" * 100_000})
    await copy_sandbox(control, box.id, 199)
    await pages_of(control, "/v1/sandboxes")  # The first request builds validators.

    tracemalloc.start()
    try:
        (page,) = await pages_of(control, "/v1/sandboxes")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert len(page.json()["items"]) == 200
    assert peak < 200 * 100_000 / 4


async def test_large_items_are_spread_over_pages_and_none_is_lost(start_control):
    control = await start_control()
    await control.add_worker(memory_mib=2**20, max_sandboxes=1000)
    box = await control.create(metadata={"large": "x" * 16_000})
    ids = {box.id, *await copy_sandbox(control, box.id, 599)}

    for path in ("/v1/sandboxes", "/v1/hosts/host-1/sandboxes"):
        pages = await pages_of(control, path)

        listed = [item["id"] for page in pages for item in page.json()["items"]]
        assert sorted(listed) == sorted(ids)
        assert max(len(page.content) for page in pages) < 1.1 * limits.PAGE_BYTES


async def test_a_list_is_filtered_and_paged_newest_first(control):
    boxes = [await control.create(metadata={"run": "a", "n": n}) for n in "123"]
    await control.create(metadata={"run": "b"})

    async def ids(**filters):
        return [info.id async for info in control.client.list_sandboxes(**filters)]

    pages = await pages_of(control, "/v1/sandboxes", metadata="run=a", limit=2)
    listed = [[item["id"] for item in page.json()["items"]] for page in pages]
    assert listed == [[boxes[2].id, boxes[1].id], [boxes[0].id]]
    assert await ids(metadata={"run": "a", "n": "2"}) == [boxes[1].id]
    await boxes[1].delete()
    assert await ids(metadata={"n": "2"}) == []
    assert await ids(states=["deleted"]) == [boxes[1].id]
