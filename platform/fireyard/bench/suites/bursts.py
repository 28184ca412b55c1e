"""Creates a second, singly and in batches, and the cost of a create among many images."""

import asyncio
from functools import partial
from itertools import cycle

from fireyard.bench.baselines.first_release import measure_single_creates
from fireyard.bench.create_rates import batch_creates, sustained_creates
from fireyard.bench.results import Row, Rows, figure
from fireyard.bench.simulated_platform import SimulatedPlatform, open_simulated_platform
from fireyard.bench.target import Target
from fireyard.bench.timing import Probe, milliseconds, sample_interleaved
from fireyard.local.postgres import Postgres
from fireyard.store.database import open_database

_PLACES = 500
_USED_IMAGES = 10
_ADDED_AT_ONCE = 10_000

# Each copy of a converted image has its own disk, template name and place in a host's cache.
_ADD_IMAGES = """WITH copies AS (
        SELECT md5(number::text) AS id, first.* FROM generate_series(:first::int, :last::int)
        AS number, (
            SELECT project_id, organisation_id, release
            FROM build_cache JOIN template_releases ON id = release_id LIMIT 1
        ) AS first
    ), versions AS (
        INSERT INTO template_releases (id, release)
        SELECT id, release || jsonb_build_object('disk_sha256', id) FROM copies
    ), disks AS (
        INSERT INTO stored_objects (id, kind, organisation_id, bytes)
        SELECT id, 'disk', organisation_id, 1 FROM copies
    ), names AS (
        INSERT INTO project_tags (project_id, name, release_id)
        SELECT project_id, 'copy-' || id, id FROM copies
    ), cached AS (
        INSERT INTO cached_disks (disk_id, host) SELECT id, 'host-0' FROM copies
    ) INSERT INTO build_cache (project_id, key, organisation_id, release_id)
    SELECT project_id, id, organisation_id, id FROM copies"""


def measure(target: Target) -> Rows:
    """Measure each rate on a new, empty fleet."""
    machine, effort = target.require_machine(), target.effort
    hosts, baseline = effort.of(20, quick=2), None
    if checkout := effort.first_release:
        baseline = measure_single_creates(checkout, machine.scratch, effort, hosts, _PLACES)
    else:
        machine.missing["release 0.1.0"] = "Give `--first-release` a checkout of that release."
    open_fleet = partial(open_simulated_platform, machine, effort, sandboxes_each=0)
    for rows_of in (sustained_creates, batch_creates):
        with open_fleet(hosts, spare_places=_PLACES) as fleet:
            yield from rows_of(fleet, baseline)
    images = effort.of(100_000, quick=100)
    with (
        open_fleet(2, spare_places=_PLACES) as many,
        open_fleet(2, spare_places=_PLACES, name="few-images") as few,
    ):
        probes = _create_among(many, images), _create_among(few, _USED_IMAGES)
        ours, theirs = sample_interleaved(effort.of(300, quick=5), *probes)
    yield Row(
        measure=f"Create from an image, in a project with {images:,} images",
        value=milliseconds(ours),
        unit="ms",
        baseline=figure(f"{_USED_IMAGES} images", theirs, milliseconds),
        at_most=1.2,
    )


def _create_among(fleet: SimulatedPlatform, images: int) -> Probe:
    """Give the project that many images, and return a probe that uses a few of them in turn."""
    used = cycle(f"registry.invalid/image-{number}" for number in range(_USED_IMAGES))

    def create() -> float:
        return fleet.target.time_create("snapshot", image=next(used))[0]

    async def add_images() -> None:
        async with open_database(Postgres(fleet.data).url) as database:
            for first in range(_USED_IMAGES, images, _ADDED_AT_ONCE):
                last = min(first + _ADDED_AT_ONCE, images) - 1
                await database.value(_ADD_IMAGES, first=first, last=last)
            await database.value("VACUUM ANALYZE")

    for _ in range(_USED_IMAGES):
        create()
    asyncio.run(add_images())
    return create
