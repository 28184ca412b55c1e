"""Creates from an image, on hosts that pretend to convert it."""

import asyncio
import re

import pytest

from fireyard import AsyncSandbox, InvalidRequestError, NotFoundError
from fireyard.control.controllers.storage import collect_garbage
from fireyard.control.runtime.clock import Clock
from fireyard.control.wiring import open_services
from fireyard.model import limits
from fireyard.model.errors import Code
from fireyard.model.images import Digest, JobStatus
from fireyard.store.tenancy import keys
from harness.control import ScriptedWorker

IMAGE = "registry.test/team/app:1"


def digest(character):
    return f"sha256:{character * 64}"


class Converting(ScriptedWorker):
    """`registry` maps a tag to an image's digest and its layers. `jobs` has each job's request."""

    async def _on_job(self, request):
        name, pull = request.match_info["job"], await request.json()
        self.jobs.append((name, request.match_info["id"], pull))
        if name == "resolve-image" and (found := self.registry.get(pull["image"])):
            return JobStatus(
                result=Digest(digest=digest(found[0]), layers=[*map(digest, found[1])])
            )
        await asyncio.sleep(0.05)
        return await super()._on_job(request)


@pytest.fixture
async def control(start_control):
    control = await start_control()
    control.jobs, control.registry = [], {IMAGE: ("a", "1")}
    for _ in range(2):
        worker = await control.add_worker(kind=Converting)
        worker.jobs, worker.registry = control.jobs, control.registry
    return control


def jobs_named(control, wanted):
    return [(job_id, pull) for name, job_id, pull in control.jobs if name == f"{wanted}-image"]


async def test_concurrent_creates_convert_once_and_record_the_digest(control):
    boxes = await asyncio.gather(*(control.create(image=IMAGE) for _ in range(6)))
    (fork,) = await boxes[0].fork()
    (batched,) = await AsyncSandbox.create_batch(1, client=control.client, image=IMAGE)

    assert {box.info.image for box in (*boxes, fork, batched)} == {f"{IMAGE}@{digest('a')}"}
    assert [name for name, *_ in control.jobs] == ["resolve-image", "import-image"]
    assert jobs_named(control, "import")[0][1]["image"] == f"registry.test/team/app@{digest('a')}"
    assert (await control.create()).info.image is None


async def test_a_retry_finds_its_sandbox_after_the_tag_is_gone(control):
    request = {"json": {"image": IMAGE}, "headers": {"Idempotency-Key": "once"}}
    first = await control.http.post("/v1/sandboxes", **request)
    control.registry.clear()
    await control.advance(3600)
    asked = len(control.jobs)

    again = await control.http.post("/v1/sandboxes", **request)

    assert (again.json()["id"], len(control.jobs)) == (first.json()["id"], asked)


async def test_two_replicas_convert_once(control):
    caller = await keys.authenticate(control.database, control.api_key)
    async with open_services(control.database, control.settings, Clock()) as other:
        replicas = (control.services, other)
        found = await asyncio.gather(
            *(it.creator.sources.images.get(caller, IMAGE) for it in replicas)
        )

    assert found[0] == found[1]
    assert (len(jobs_named(control, "resolve")), len(jobs_named(control, "import"))) == (2, 1)


async def test_a_moved_tag_is_followed_and_a_digest_needs_no_registry(control):
    old = (await control.create(image=IMAGE)).info
    control.registry[IMAGE] = ("b", "2")
    await control.advance(limits.TAG_SECONDS + 1)

    assert (await control.create(image=IMAGE)).info.image.endswith(digest("b"))
    control.jobs.clear()
    assert (await control.create(image=old.image)).info.release_id == old.release_id
    assert control.jobs == []


async def test_another_project_gets_nothing_from_the_cache(control):
    pinned = (await control.create(image=IMAGE)).info.image
    denied = NotFoundError(Code.IMAGE_NOT_FOUND, "Denied.")
    for worker in control.workers.values():
        worker.fail_next("job", denied)

    with pytest.raises(NotFoundError, match="Denied"):
        await control.create(await control.new_tenant("acme"), image=pinned)


async def test_images_that_arrive_together_share_their_deepest_common_layers(control):
    layers = {"a": "123", "b": "124", "c": "125", "d": "6"}
    control.registry |= {name: (name, chain) for name, chain in layers.items()}

    await asyncio.gather(*(control.create(image=name) for name in layers))

    relatives = {job_id: pull["relative_id"] for job_id, pull in jobs_named(control, "import")}
    assert sorted(map(bool, relatives.values())) == [False, False, True, True]
    assert set(relatives.values()) - {None} <= relatives.keys()


async def test_a_pull_logs_in_with_the_stored_credential_that_covers_the_image(control):
    store = control.client.credentials.create
    await store("other", value="wrong", hosts=["registry.test"], username="u", path_prefix="/v2/x")
    await store("bearer", value="wrong", hosts=["registry.test"])
    ours = await store(
        "ours", value="right", hosts=["registry.test"], username="u", path_prefix="/v2/team"
    )
    await store(
        "hub", value="for-hub", hosts=["docker.io"], username="h", path_prefix="/v2/library"
    )

    for image in (IMAGE, "python:3.12", "elsewhere.test/team/app"):
        await control.create(image=image)

    assert [pull["login"] for _, pull in jobs_named(control, "import")] == [
        {"username": "u", "password": "right"},
        {"username": "h", "password": "for-hub"},
        None,
    ]
    assert [use.path async for use in control.client.credentials.uses(ours.id)] == ["/v2/team/app/"]


async def test_placement_prefers_the_host_that_has_the_disk(control):
    first = await control.create(image=IMAGE)
    await first.delete()
    (converter,) = [worker for worker in control.workers.values() if worker.count("start")]
    (other,) = set(control.workers.values()) - {converter}
    assert ("job", jobs_named(control, "import")[0][0]) in converter.calls
    await control.client.fleet.cordon(converter.name)
    assert (await control.create()).info.host == other.name  # That host is now the fullest.
    await control.client.fleet.uncordon(converter.name)

    assert (await control.create(image=IMAGE)).info.host == converter.name


async def test_the_pool_of_base_serves_an_image_that_its_host_has(start_control):
    control = await start_control()
    worker = await control.add_worker()
    await control.client.pools.set("warm", min_size=2, max_size=2)
    await control.reconcile()
    pooled = set(worker.vms)

    box = await control.create(image=IMAGE, disk_mib=5000)
    larger = await control.create(image=IMAGE, memory_mib=1024)
    await control.settle()

    assert (box.info.source, box.id in pooled, worker.vms[box.id].is_spare) == ("pool", True, False)
    assert larger.info.source == "snapshot"
    assert (await control.client.pools.get("warm")).hits == 1
    worker.fail_next("start", NotFoundError(Code.NOT_FOUND, "A worker of release 0.1.0."))
    assert (await control.create(image=IMAGE)).info.source == "snapshot"


async def test_an_unused_image_expires_and_frees_its_storage(control):
    async def stored_bytes():
        await control.reconcile(collect_garbage)
        return await control.database.value("SELECT sum(used_stored_bytes) FROM organisations")

    box = await control.create(image=IMAGE)
    await control.advance(control.settings.build_cache_seconds + 1)
    assert await stored_bytes() > 0, "the sandbox still needs the disk"
    await box.delete()

    assert await stored_bytes() == 0
    assert await control.database.value("SELECT count(*) FROM image_layers") == 0


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"image": "UPPER/Case"}, "is not an image name"),
        ({"image": IMAGE, "template": "other"}, "only one of"),
        ({"image": IMAGE, "checkpoint": "c"}, "only one of"),
    ],
)
async def test_a_bad_request_reaches_no_registry(control, options, text):
    with pytest.raises(InvalidRequestError, match=re.escape(text)):
        await control.create(**options)
    assert control.jobs == []
