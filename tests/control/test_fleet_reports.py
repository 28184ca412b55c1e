"""The commands that answer an operator's questions about the fleet."""

import asyncio
import csv
import json
from datetime import timedelta

import pytest

from fireyard import ForbiddenError, NotFoundError, UnavailableError
from fireyard.control.controllers.clean_up import notice_lost_hosts
from fireyard.control.controllers.evacuation import evacuate_hosts
from fireyard.model.errors import Code
from fireyard.model.load import Load
from harness.waiting import until


async def test_top_ranks_current_use_and_owners_see_the_same_figures(control):
    acme, globex = await control.new_tenant("acme"), await control.new_tenant("globex")
    first, second = await control.create(acme), await control.create(acme)
    await control.client.fleet.cordon("host-1")
    scanner = await control.create(globex, memory_mib=4096)
    control.workers["host-1"].loads_by_vm = {it.id: Load(cpu_percent=60) for it in (first, second)}
    control.workers["host-2"].loads_by_vm[scanner.id] = Load(cpu_percent=90, denied_per_second=40)

    async def top(by, **options):
        found = await control.client.fleet.top(by, **options)
        return [(entry.name, entry.cpu_percent) for entry in found.items]

    assert await top("sandbox", limit=1) == [(scanner.id, 90)]
    assert await top("tenant") == [("acme", 120), ("globex", 90)]
    assert await top("host", sort="denied") == [("host-2", 90), ("host-1", 120)]
    assert await top("tenant", host="host-2") == await top("tenant", organisation="globex")
    assert (await scanner.metrics()).denied_per_second == 40
    row = (await control.cli("fleet", "top", "--sort", "denied")).splitlines()[1]
    assert row.split()[-3:] == ["40.0", "globex", "host-2"]
    with pytest.raises(NotFoundError):
        await acme.get_metrics(scanner.id)
    with pytest.raises(ForbiddenError):
        await acme.fleet.top()


async def test_top_names_the_hosts_that_it_could_not_measure(control):
    box = await control.create()
    control.workers["host-2"].fail_next("measure", UnavailableError(Code.HOST_UNREACHABLE, "Gone."))

    found = await control.client.fleet.top()

    assert ([it.name for it in found.items], found.unmeasured_hosts) == ([box.id], ["host-2"])


async def test_measuring_a_suspended_sandbox_does_not_wake_it(control):
    box = await control.create()
    await box.suspend()

    assert (await box.metrics()).state == (await box.refresh()).state == "suspended"


async def test_the_status_leads_with_alerts_and_fits_100_columns(start_control):
    control = await start_control(runbooks_url="https://wiki.example/fireyard/")
    await control.add_worker(name="ip-10-123-123-123." + "a" * 45)
    await control.create()
    await control.add_worker()
    await control.client.fleet.cordon("host-2")
    await control.client.pools.set("p" * 63)
    next(iter(control.workers.values())).is_frozen = True
    await control.advance(120)
    await control.reconcile(notice_lost_hosts)

    lines = (await control.cli("fleet", "status")).splitlines()

    assert lines[0].startswith("ALERT     HostLost: ")
    assert lines[2].strip() == "https://wiki.example/fireyard/host-lost.md"
    assert [line.split()[1] for line in lines[4:7]] == ["HEALTH", "cordoned", "lost"]
    assert max(map(len, lines)) <= 100


async def test_a_dry_run_of_a_drain_predicts_the_real_drain(control):
    await control.add_worker(memory_mib=1024)
    boxes = []
    await control.client.fleet.cordon("host-3")
    for memory_mib in (1024, 4096, 512):
        boxes.append(await control.create(memory_mib=memory_mib))
    await control.client.fleet.uncordon("host-3")
    await control.client.fleet.cordon("host-2")

    stuck = json.loads(
        await control.cli("fleet", "drain", "host-1", "--dry-run", "--json", exit_code=1)
    )
    await control.client.fleet.uncordon("host-2")
    plan = await control.client.fleet.plan_drain("host-1")

    assert [move["destination"] for move in stuck["moves"]] == [None, "host-3", None]
    assert (plan.obstacles, (await control.client.fleet.host("host-1")).health) == ([], "ok")
    await control.client.fleet.drain("host-1")
    await control.reconcile(evacuate_hosts)
    moved = {box.id: (await box.refresh()).host for box in boxes}
    assert moved == {move.sandbox: move.destination for move in plan.moves}


async def test_the_objectives_count_failures_and_forget_them_after_30_days(control):
    for _ in range(2):
        await control.create(memory_mib=8192)
    for _ in range(2):
        with pytest.raises(UnavailableError):
            await control.create()

    requests, creates = (await control.client.fleet.objectives()).items

    assert (requests.events, requests.bad_events, creates.events) == (4, 2, 4)
    assert (requests.attained, requests.budget_left, requests.burn_rate) == (0.5, -499, 500)
    assert creates.bad_events >= 2
    await control.advance(7200)
    assert (await control.client.fleet.objectives()).items[0].burn_rate == 0
    await control.advance(30 * 86_400)
    printed = (await control.cli("fleet", "objectives")).splitlines()
    assert printed[1].split()[-4:] == ["1", "0", "100%", "0.0"]


async def test_a_slow_create_says_where_its_time_went(control):
    worker, since = control.workers["host-1"], control.clock.now()
    with worker.blocking("start"):
        creating = asyncio.create_task(control.create())
        await until(lambda: worker.count("start"))
        await asyncio.sleep(1)
    box = await creating

    *_, created = [event async for event in box.events()]

    assert created.phases["host_call"] >= 1
    assert list(created.phases) == ["checks", "pool", "placement", "host_call", "database"]
    assert created.detail.endswith("No warm pool has this template and size.")
    feed = [event async for event in control.client.events(since=since, follow=False)]
    assert feed[0].detail == created.detail


async def test_usage_of_all_tenants_is_csv_in_which_names_stay_text(control):
    names = ["1e5", "2031-05-01", "mar-1", "marketing", "true"]
    tenants = [await control.new_tenant(name) for name in names]
    await control.create(tenants[3])
    await control.advance(3600)

    rows = list(csv.DictReader((await control.cli("org", "usage", "--all", "--csv")).splitlines()))

    hours = {row["organisation"]: round(float(row["sandbox_hours"]), 1) for row in rows}
    assert hours == {"'1e5": 0, "'2031-05-01": 0, "default": 0, "'mar-1": 0, "'true": 0} | {
        "marketing": 1
    }


async def test_demand_is_exported_by_the_minute_across_pages(control):
    async def at_the_middle_of_a_minute(minutes):
        await control.advance(60 * minutes + 30 - control.clock.now().second)

    acme = await control.new_tenant("acme")
    await at_the_middle_of_a_minute(1)
    since = control.clock.now() - timedelta(minutes=1)
    first = await control.create()
    await at_the_middle_of_a_minute(2)
    await control.create(acme, memory_mib=1024)
    await at_the_middle_of_a_minute(1)
    await first.suspend()
    await at_the_middle_of_a_minute(1100)

    demand = [it async for it in control.client.fleet.demand(since=since)]

    levels = [(it.sandboxes, it.memory_mib) for it in demand]
    assert levels == [(0, 0), (1, 512), (1, 512), (2, 1536), *[(1, 1024)] * 1100]
    assert demand[-1].time - demand[0].time == timedelta(minutes=len(demand) - 1)
