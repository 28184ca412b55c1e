"""How many VMs stay warm and how many hosts run, as pure functions."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from fireyard.model.pools import PoolSchedule, PoolSpec
from fireyard.planning.fleet import FleetView, GroupView, HostView, Plan
from fireyard.planning.hosts import plan_hosts
from fireyard.planning.policy import ScalingPolicy
from fireyard.planning.pools import PoolDemand, observe, pool_target
from fireyard.planning.state import Memory

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

NOON = datetime(2026, 3, 2, 12, tzinfo=UTC)
HOST = 100 * 1024
POLICY = ScalingPolicy(spare_capacity_percent=20)
METAL = GroupView("metal", min_size=0, max_size=100, host_mib=HOST)
SPARE = replace(METAL, name="spare")


def after(arrivals, demand=None, seconds=1.0, refill=2.0):
    demand = demand or PoolDemand()
    for count in arrivals:
        demand = observe(demand, count, seconds, refill)
    return demand


def target(demand, **spec):
    return pool_target(demand, PoolSpec(**spec), NOON)


@pytest.mark.parametrize("refill", [0.1, 2, 20])
def test_a_pool_covers_the_creates_that_arrive_during_a_refill(refill):
    needed = 10 * (refill + 1)

    assert needed < target(after([10] * 900, refill=refill)) < 2.5 * needed


def test_a_pool_remembers_a_batch_until_the_next():
    assert target(after([0, 100] + [0] * 30)) >= 75


@pytest.mark.parametrize("refill", [None, 0.05, 2, 30, 600])
@pytest.mark.parametrize("tick", [0, 0.01, 1, 30])
def test_one_create_hardly_moves_a_pool(refill, tick):
    assert target(after([0, 1], seconds=tick, refill=refill), min_size=1) <= 2


@pytest.mark.parametrize("least", [0, 1, 5])
def test_a_quiet_pool_returns_to_its_minimum(least):
    assert target(after([200] * 60 + [0] * 2700), min_size=least) == least


def test_a_late_tick_is_not_taken_for_a_burst():
    steady = after([10] * 600)

    assert target(observe(steady, 600, 60, None)) == pytest.approx(target(steady), abs=1)


def test_a_refill_time_is_kept_until_another_is_measured():
    assert observe(after([0], refill=9), 0, 1, None).refill_seconds == 9


@seeded
@given(
    st.lists(st.tuples(st.integers(0, 10**6), st.floats(-5, 1e7), st.none() | st.floats(0, 1e4))),
    st.integers(0, 50),
    st.integers(50, 500),
)
def test_a_pool_stays_within_its_bounds_and_survives_storage(ticks, least, most):
    demand = PoolDemand()
    for tick in ticks:
        demand = observe(demand, *tick)

    assert least <= target(demand, min_size=least, max_size=most) <= most
    assert PoolDemand.model_validate_json(demand.model_dump_json()) == demand


@pytest.mark.parametrize(
    ("day", "start", "end", "zone", "moment", "is_open"),
    [
        ("mon", "09:00", "17:00", "UTC", "2026-03-02 09:00", True),
        ("mon", "09:00", "17:00", "UTC", "2026-03-02 17:00", False),
        ("mon", "09:00", "17:00", "UTC", "2026-03-03 10:00", False),
        ("mon", "08:00", "10:00", "Asia/Tokyo", "2026-03-01 23:30", True),
        # A window belongs to the day on which it starts.
        ("sun", "22:00", "02:00", "UTC", "2026-03-02 01:59", True),
        ("sun", "22:00", "02:00", "UTC", "2026-03-01 01:00", False),
        ("mon", "06:00", "06:00", "UTC", "2026-03-03 05:59", True),
        # Paris is an hour ahead in winter, and two in summer.
        ("mon", "09:00", "17:00", "Europe/Paris", "2026-03-23 07:30", False),
        ("mon", "09:00", "17:00", "Europe/Paris", "2026-03-30 07:30", True),
        # Its clocks skip 02:00 to 03:00 on 29 March, and repeat it on 25 October.
        ("sun", "02:30", "03:15", "Europe/Paris", "2026-03-29 01:05", True),
        ("sun", "01:00", "02:30", "Europe/Paris", "2026-10-25 00:45", True),
        ("sun", "01:00", "02:30", "Europe/Paris", "2026-10-25 01:30", False),
    ],
)
def test_a_schedule_raises_the_minimum_in_local_time(day, start, end, zone, moment, is_open):
    schedule = PoolSchedule(days=[day], start=start, end=end, time_zone=zone, min_size=40)
    now = datetime.fromisoformat(f"{moment}Z")

    assert pool_target(PoolDemand(), PoolSpec(schedules=[schedule]), now) == (40 if is_open else 1)


def fleet(used, demand=None, groups=(METAL,), retiring=(), **fields):
    """`used` and `demand` are in hosts."""
    hosts = [
        HostView(f"h{number}", "metal", HOST, int(share * HOST), 1e6, f"h{number}" in retiring)
        for number, share in enumerate(used)
    ]
    demand_mib = int((sum(used) if demand is None else demand) * HOST)
    return FleetView(0, list(groups), hosts, demand_mib, **{"may_retire": 10, **fields})


def plans(views, policy=POLICY, every=10):
    """The memory passes through JSON each time, as it does between leaders."""
    memory, made = Memory(), []
    for tick, view in enumerate(views):
        plan, memory = plan_hosts(replace(view, now=1.8e9 + tick * every), memory, policy)
        memory = Memory.model_validate_json(memory.model_dump_json())
        made.append(plan)
    return made


def settled(view):
    return plans([view] * 70)[-1]


def test_it_launches_for_demand_spare_capacity_and_pools():
    [plan] = plans([fleet([1] * 10, pool_mib=HOST)])

    assert plan.launch == {"metal": 3}
    assert plan.reason == (
        "Need 1,300.0 GiB (1,000.0 for sandboxes, 100.0 for pools, 200.0 spare). "
        "Have 1,000.0 GiB on 10 hosts. Launching 3 hosts in metal."
    )


def test_booting_hosts_are_counted():
    assert settled(fleet([1] * 10, groups=[replace(METAL, booting=2, unfilled=1)])).launch == {}


def test_a_steady_rise_is_projected_over_one_boot():
    rising = [fleet([1] * 40, demand=20 + tick / 90) for tick in range(361)]

    assert plans(rising)[-1].forecast_mib == pytest.approx(25 * 1.2 * HOST, rel=0.001)


def test_a_new_ramp_is_projected_within_minutes():
    ramp = [fleet([1] * 40, demand=20 + max(tick - 540, 0) / 10) for tick in range(581)]

    assert plans(ramp)[-1].forecast_mib >= (24 + 9) * HOST


def test_a_burst_that_fits_launches_nothing_until_it_has_become_usual():
    made = plans([fleet([1] * 24, demand=20)] * 540 + [fleet([1] * 24, demand=23)] * 360)

    assert not any(plan.launch for plan in made[: 540 + 180])
    assert made[-1].launch == {"metal": 4}


def test_a_full_fleet_grows_by_more_than_one_minute_of_refusals_but_not_without_bound():
    quiet = [fleet([1] * 10, demand=8)] * 100

    assert plans([*quiet, fleet([1] * 10, demand=11)])[-1].launch == {"metal": 6}
    assert plans([*quiet, fleet([1] * 10, demand=19)])[-1].launch == {"metal": 11}


def test_the_fullest_retiring_host_is_recalled_before_any_is_launched():
    view = fleet([1, 0.1, 0.4], retiring=["h1", "h2"])
    [enough], [short] = plans([view]), plans([replace(view, demand_mib=3 * HOST)])

    assert (enough.recall, enough.launch) == (["h2"], {})
    assert (short.recall, short.launch) == (["h2", "h1"], {"metal": 1})


def test_a_failed_launch_is_given_up_and_made_in_the_next_group():
    failed = replace(METAL, booting=2, unfilled=1, launch_error="InsufficientInstanceCapacity")

    [plan] = plans([fleet([1] * 10, groups=[failed, SPARE])])

    assert (plan.give_up, plan.launch) == (["metal"], {"spare": 1})
    assert "metal (InsufficientInstanceCapacity)" in plan.alerts["no_ec2_capacity"]


def test_a_failing_group_is_retried_ever_more_slowly_under_one_alert():
    failed = replace(METAL, booting=2, unfilled=2, launch_error="VcpuLimitExceeded")
    memory, group, waits, failed_at = Memory(), failed, [], 0
    for now in range(0, 3000, 10):
        view = replace(fleet([1] * 10, groups=[group]), now=now)
        plan, memory = plan_hosts(view, memory, POLICY)
        assert "no_ec2_capacity" in plan.alerts
        group = failed if plan.launch else METAL
        if plan.launch:
            waits.append(now - failed_at)
            failed_at = now + 10

    assert waits == [120, 240, 480, 960, 960]


def test_the_alert_ends_when_a_retry_is_filled():
    failed = fleet([1] * 10, groups=[replace(METAL, booting=2, unfilled=2, launch_error="None")])
    filled = fleet([1] * 10, groups=[replace(METAL, booting=2)])

    assert plans([failed, *[fleet([1] * 10)] * 12, filled])[-1].alerts == {}


def test_an_old_error_does_not_shut_a_group_for_ever():
    made = plans([fleet([1] * 10, groups=[replace(METAL, launch_error="Old")])] * 20)

    assert (made[0].launch, made[-1].launch) == ({}, {"metal": 2})


def test_a_fleet_that_cannot_grow_enough_says_so():
    [plan] = plans([fleet([1] * 10, groups=[replace(METAL, max_size=11)])])

    assert plan.launch == {"metal": 1}
    assert "100.0 GiB short" in plan.alerts["at_max_size"]


def test_a_floor_is_reached_and_kept():
    assert settled(fleet([0], floor=4)).launch == {"metal": 3}
    assert len(settled(fleet([0] * 6, floor=4)).retire) == 2


def test_every_group_is_brought_up_to_its_minimum():
    assert settled(fleet([0], groups=[METAL, replace(SPARE, min_size=2)])).launch == {"spare": 2}


@pytest.mark.parametrize("raised", [{"floor": 2}, {"groups": [replace(METAL, min_size=2)]}])
def test_a_higher_floor_or_minimum_recalls_a_host(raised):
    plan = settled(fleet([0, 0], retiring=["h1"], **raised))

    assert (plan.recall, plan.launch) == (["h1"], {})


def test_a_group_of_unknown_size_gets_one_host_at_a_time():
    unknown = replace(METAL, host_mib=0)

    assert settled(fleet([], demand=5, groups=[unknown])).launch == {"metal": 1}
    assert settled(fleet([], demand=5, groups=[replace(unknown, booting=1)])).launch == {}


def test_the_emptiest_hosts_retire_after_the_wait():
    made = plans([fleet([0.6, 0.1, 0.5, 0.0])] * 61)

    assert not any(plan.retire for plan in made[:60])
    assert "unneeded for 600 s" in made[0].reason
    assert made[60].retire == ["h3", "h1"]


def test_a_recent_peak_holds_hosts():
    busy, idle = fleet([0.7] * 3), fleet([0.1] * 3)

    made = plans([busy] * 100 + [idle] * 70)

    assert not any(plan.retire for plan in made[:159])
    assert len(made[-1].retire) == 2


def test_a_host_stays_while_demand_is_just_under_the_edge():
    assert settled(fleet([0.8, 0.8, 0.05])).retire == []


def test_a_new_host_is_waited_for_and_no_fuller_one_goes_instead():
    view = fleet([0.3, 0])
    view.hosts[1] = replace(view.hosts[1], age_seconds=30)

    assert settled(view).retire == []


@pytest.mark.parametrize("every", [3600, -10])
def test_a_gap_or_a_clock_that_goes_back_is_no_proof_of_quiet(every):
    assert not any(plan.retire for plan in plans([fleet([0] * 3)] * 70, every=every))


def test_settings_can_make_it_scale_in_within_seconds():
    views = [fleet([0.7] * 3)] * 100 + [fleet([0.1, 0, 0])] * 4

    made = plans(views, ScalingPolicy(scale_in_after_seconds=2), every=1)

    assert made[-1].retire == ["h1", "h2"]


def test_a_nearly_idle_fleet_keeps_one_host_through_its_ups_and_downs():
    loads = [0, 0.01, 0.02, 0.04, 0.08, 0.16, 0.3, 0.3, 0] * 20

    made = plans([fleet([load], pool_mib=1024) for load in loads], every=60)

    assert not any(plan.launch or plan.retire for plan in made)


@pytest.mark.parametrize("demand", [0, 50])
def test_a_fleet_of_fixed_size_is_left_alone(demand):
    fixed = replace(METAL, min_size=2, max_size=2, booting=1, unfilled=1, launch_error="None")

    plan = settled(fleet([0] * 3, demand, [fixed], retiring=["h0"], floor=9))

    assert plan == Plan(plan.reason, plan.forecast_mib)
    assert plan.reason.endswith("Autoscaling is off, because min_size equals max_size.")


def test_a_group_above_its_maximum_is_emptied_once_another_has_room():
    closed = replace(METAL, max_size=0)
    before = fleet([0.5, 0.2], groups=[closed, SPARE])
    joined = HostView("new", "spare", HOST, 0, 0)

    [waiting] = plans([before])
    [emptying] = plans([replace(before, hosts=[*before.hosts, joined])])

    assert (waiting.launch, waiting.retire) == ({"spare": 1}, [])
    assert (emptying.launch, sorted(emptying.retire)) == ({}, ["h0", "h1"])


def test_a_host_that_must_stay_is_passed_over_for_the_next_emptiest():
    view = fleet([0, 0.1, 0.2], may_retire=1)
    view = replace(view, hosts=[replace(view.hosts[0], must_stay=True), *view.hosts[1:]])

    assert settled(view).retire == ["h1"]


def test_the_memory_stays_small():
    memory = Memory()
    for tick in range(2000):
        group = replace(METAL, name=f"g{tick}", booting=1, unfilled=1, launch_error="None")
        view = replace(fleet([], demand=tick, groups=[group]), now=1.8e9 + 7.3 * tick)
        _, memory = plan_hosts(view, memory, POLICY)

    assert len(memory.model_dump_json()) < 5000


@pytest.mark.parametrize("value", [-1, "nan", "inf", "soon"])
@pytest.mark.parametrize("name", ScalingPolicy.model_fields)
def test_a_policy_refuses_nonsense(name, value):
    with pytest.raises(ValidationError, match=name):
        ScalingPolicy(**{name: value})


@st.composite
def fleets(draw):
    few = st.integers(0, 4)
    groups, hosts = [], []
    for name in "abc"[: draw(st.integers(1, 3))]:
        least, booting, size = draw(few), draw(few), draw(st.sampled_from([HOST, 3 * HOST]))
        error = draw(st.sampled_from([None, None, "No capacity"]))
        most, unfilled = least + draw(st.integers(0, 9)), min(booting, draw(few))
        groups.append(GroupView(name, least, most, size, booting, unfilled, error, draw(few) * 3))
        hosts += [
            HostView(f"{name}{number}", name, size, draw(st.integers(0, size)), 1e6, draw(few) == 4)
            for number in range(draw(st.integers(0, min(8, most))))
        ]
    demand = draw(st.integers(0, 30)) * HOST
    return FleetView(0, groups, hosts, demand, draw(few) * 1024, draw(few) * 2, draw(few))


@seeded
@given(fleets())
def test_a_plan_honours_every_bound(view):
    [plan] = plans([view], ScalingPolicy(scale_in_after_seconds=0))

    serving = {host.name for host in view.hosts if not host.is_retiring}
    assert set(plan.retire) <= serving
    assert not set(plan.recall) & serving
    assert len(plan.retire) <= view.may_retire
    kept = [host for host in view.hosts if host.name in {*serving, *plan.recall} - {*plan.retire}]
    sizes = Counter(host.group for host in kept)
    for group in view.groups:
        if launched := plan.launch.get(group.name):
            assert not group.launch_error
            assert 0 < launched <= group.room
            assert sizes[group.name] + group.booting + launched <= group.max_size
        if any(name.startswith(group.name) for name in plan.retire):
            assert sizes[group.name] >= group.min_size
    if plan.retire:
        assert (plan.launch, plan.recall) == ({}, [])
        assert len(kept) >= view.floor
        assert sum(host.capacity_mib for host in kept) >= view.demand_mib + view.pool_mib


@seeded
@given(fleets())
def test_a_plan_that_was_carried_out_is_neither_repeated_nor_undone(view):
    policy = ScalingPolicy(scale_in_after_seconds=0)
    [plan] = plans([view], policy)
    groups = []
    for group in view.groups:
        launched = plan.launch.get(group.name, 0)
        groups.append(replace(group, booting=group.booting + launched, room=group.room - launched))
    hosts = [
        replace(host, is_retiring=host.is_retiring != (host.name in plan.retire + plan.recall))
        for host in view.hosts
    ]

    _, second = plans([view, replace(view, groups=groups, hosts=hosts)], policy)

    assert (second.launch, second.recall) == ({}, [])
    assert not set(second.retire) & set(plan.recall)
