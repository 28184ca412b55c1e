"""`fireyard fleet simulate` as a planning tool: schedules, costs, comparisons and advice."""

import json
import re

import pytest
from typer.testing import CliRunner

from fireyard.cli.options import new_group
from fireyard.cli.simulate import simulate

# 2026-12-14 is a Monday. Demand triples at 09:30, and hosts take five minutes to boot.
LAUNCH = """time,sandboxes,memory_mib
2026-12-14T09:00:00Z,100,204800
2026-12-14T09:30:00Z,100,204800
2026-12-14T09:31:00Z,300,614400
2026-12-14T09:40:00Z,300,614400
2026-12-14T09:41:00Z,100,204800
2026-12-14T10:00:00Z,100,204800
"""


def invoke(*words):
    app = new_group("")
    app.command()(simulate)
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "launch.csv").write_text(LAUNCH)
    return tmp_path / "launch.csv"


@pytest.fixture
def launch(trace):
    def launch(*words):
        fleet = ("--host-sandboxes", 20, "--boot-seconds", 300)
        return json.loads(invoke(trace, *fleet, *words, "--json"))

    return launch


def hosts_at(report, minute):
    return next(period for period in report["timeline"] if period["hour"] >= minute / 60)["hosts"]


def test_a_floor_serves_a_jump_only_if_it_is_set_a_boot_time_ahead(launch):
    early, late = launch("--floor", "09:20..09:42=17"), launch("--floor", "09:29..09:42=17")

    assert early["autoscaled"]["refusals"] == 0
    assert late["autoscaled"]["refusals"] > 100
    assert hosts_at(early, 19) < 10
    assert hosts_at(early, 21) == 17
    assert hosts_at(early, 59) < 17


@pytest.mark.parametrize(
    "window", ["9:20..9:42", "20m..42m", "2026-12-14T10:20+01:00..2026-12-14 09:42"]
)
def test_a_floor_is_a_time_of_day_or_a_duration_or_a_date(launch, window):
    floors = launch("--floor", f"{window}=17")["scenario"]["floor"]

    assert floors == [{"hosts": 17, "from_seconds": 1200, "until_seconds": 2520}]


def test_a_floor_that_began_earlier_has_its_hosts_at_the_start(launch):
    report = launch("--floor", "2026-12-14T07:00Z..10m=30")

    assert hosts_at(report, 0) == 30


def test_a_pool_schedule_warms_the_jump_on_its_own_days_and_in_its_own_zone(launch):
    def warm_percent(*words):
        return launch("--min-hosts", 25, *words)["autoscaled"]["warm_hit_percent"]

    schedule = ("--pool-schedule", "mon 10:25-10:35 Europe/Paris=200")

    assert warm_percent(*schedule) > warm_percent() + 0.3
    assert warm_percent(*schedule, "--start", "2026-12-15T09:00Z") == warm_percent()


def test_cost_is_the_host_hours_at_the_price(launch, trace):
    steady = launch("--min-hosts", 40, "--max-hosts", 40, "--host-price", 2.5)

    assert steady["autoscaled"]["cost"] == 100
    assert launch()["autoscaled"]["cost"] is None
    assert "COST" in invoke(trace, "--host-price", 1)


@pytest.mark.parametrize(
    ("words", "slots", "price"),
    [
        ("--instance-type m6id.metal", 185, 7.594),
        ("--instance-type m6id.metal --sandbox-memory-mib 128 --host-price 3", 1000, 3),
        ("--host-memory-mib 65536", 32, None),
        ("--host-memory-mib 65536 --host-sandboxes 30", 30, None),
    ],
)
def test_a_hosts_size_comes_from_its_memory(trace, words, slots, price):
    scenario = json.loads(invoke(trace, *words.split(), "--json"))["scenario"]

    assert (scenario["host_sandboxes"], scenario["host_price"]) == (slots, price)


@pytest.mark.parametrize(
    ("compare", "same"),
    [
        ("spareCapacityPercent=22,250", "--set spare_capacity_percent=250"),
        ("min-hosts=1,20", "--min-hosts 20"),
    ],
)
def test_a_comparison_gives_the_rows_of_separate_runs(launch, compare, same):
    report, alone = launch("--compare", compare), launch(*same.split())["autoscaled"]
    default, changed = report["compared"]

    assert default | {"fleet": "autoscaled"} == report["autoscaled"]
    assert changed | {"fleet": "autoscaled"} == alone
    assert changed["refusals"] < default["refusals"]


def test_each_recommended_choice_meets_the_target_when_it_is_replayed(launch):
    report = launch("--recommend")
    choices = report["recommendation"]["choices"]

    assert report["autoscaled"]["refusal_percent"] > 5
    assert len(choices) == 3
    assert choices[0]["outcome"]["host_hours"] == min(c["outcome"]["host_hours"] for c in choices)
    assert re.fullmatch(
        r"At 2026-12-14 09:\d\d UTC, run `fireyard fleet scale --min \d+ --until \d+m`.",
        choices[0]["steps"][0],
    )
    for choice in choices:
        replayed = launch(*choice["options"])["autoscaled"]
        assert replayed == choice["outcome"] | {"fleet": "autoscaled"}
        assert replayed["refusal_percent"] <= 0.1


def test_lavish_settings_get_a_cheaper_recommendation():
    flat = ("--pattern", "bursty", "--sandboxes", 400, "--hours", 1, "--host-sandboxes", 20)

    printed = invoke(*flat, "--set", "spare_capacity_percent=200", "--recommend")

    assert int(re.search(r"1\. Recommended: spare_capacity_percent=(\d+)", printed)[1]) <= 40
    assert "2. no change" in printed


def test_a_maximum_that_is_too_low_is_named_as_the_cause(launch):
    advice = launch("--recommend", "--max-hosts", 8)["recommendation"]

    assert advice["choices"] == []
    assert "--max-hosts is 8" in advice["problem"]
