"""`fireyard fleet simulate`: its traces, its model, and the targets that the defaults meet."""

import json
import re
import statistics

import pytest
from typer.testing import CliRunner

from fireyard.cli.options import new_group
from fireyard.cli.simulate import simulate
from fireyard.model import limits
from fireyard.model.errors import InvalidRequestError
from fireyard.planning.policy import ScalingPolicy
from fireyard.simulation.patterns import Pattern, Point
from fireyard.simulation.replay import replay
from fireyard.simulation.scenario import Scenario
from fireyard.simulation.trace import Hints, read_trace
from fireyard.simulation.workload import draw_workload

SMALL = ("--sandboxes", "200", "--hours", "1", "--host-sandboxes", "20")
RISE = [(0, 100), (600, 100), (660, 300), (3000, 300)]
FALL = [(0, 400), (60, 100), (2400, 100)]


def invoke(*words):
    app = new_group("")
    app.command()(simulate)
    return CliRunner().invoke(app, list(words), catch_exceptions=False)


def report(*words):
    return json.loads(invoke(*words, "--json").stdout)


def run(points, policy=None, **scenario):
    curve = [Point(*point) for point in points]
    return replay(curve, Scenario(host_sandboxes=20, **scenario), policy or ScalingPolicy())


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "trace.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, Hints(**options))

    return read


@pytest.mark.parametrize(
    "content",
    [
        "time,sandboxes\n0,950\n1800,1200\n3600,12500\n",
        "0,950\r1800,1200\r3600,12500",
        "\ufeff0,950\r\n\r\n1800,1200\r\n,\r\n3600,12500\r\n",
        "Zeit\tAnzahl\r\n0\t950\r\n1800\t1200\r\n3600\t12500\r\n".encode("utf-16"),
        "durée;nombre\n0;950\n1\xa0800;1\xa0200\n3\xa0600;12\xa0500\n".encode("cp1252"),
        'Demand, March\n\n"time","sandboxes"\n"0","950"\n"1,800","1,200"\n"3,600","12,500"\n',
        "sep=;\n0;950,0\n1800;1.200,0\n3600;12.500,0\n",
        "0;950\n1800;1.200\n3600;12.500\n",
        "0, 950\n1800, 1.2E+03\n3600, 12500.000\n",
        "# exported\nregion,sandboxes,time\neu,950,0\neu,1200,1800\neu,12500,3600\n",
        "hours;count\n0;950\n0,5;1200\n1;12500\n",
        "days,sandboxes\n46370,950\n46370.020833,1200\n46370.041667,12500\n",
        "46370,950\n48170,1200\n49970,12500\n",
        "1774000000,950\n1774001800,1200\n1774003600,12500\n",
        "3600,12500\n1800,1200\n0,950\n",
        "9:00,950\n9:30,1200\n10:00,12500\n",
        "2026-03-29T01:30:00+01:00,950\n2026-03-29T03:00+0200,1200\n2026-03-29T01:30:00.0Z,12500",
        "3/14/2026 11:30 PM,950\n3/15/2026,1200\n3/15/2026 12:30 AM,12500\n",
        "31.03.26 23:30;950\n01.04.26 00:00;1200\n01.04.26 00:30;12500\n",
        "03/04/2026 09:00,950\n03/04/2026 09:30,1200\n03/04/2026 10:00,12500\n",
        "Date,Time,Sandboxes\n3/14/2026,23:30,950\n3/15/2026,0:00,1200\n3/15/2026,0:30,12500\n",
        "Sandboxes;Time (UTC);Date\n950;9:00;14.03.2026\n1200;9:30;\n12500;10:00;\n",
        "Time,running,paused\n0,900,50\n1800,1200,\n3600,12000,500\n",
        "Time,suspended,paused,running\n0,7,50,900\n1800,7,0,1200\n3600,7,500,12000\n",
        "time,sandboxes,paused\n0,950,1\n1800,1200,2\n3600,12500,3\n",
        "time,sandboxes,cpu seconds\n0,950,1\n1800,1200,2\n3600,12500,3\n",
        "time,sandboxes\n9:00,950\n9:15,\n9:30,1200\n10:00,12500\n",
        "time,sandboxes\n9:00,950\n9:30,1200\n10:00,12500\nTotal,14650\nAverage:,4883\n",
        "Time,Sandboxes\n46370,950\n46370.02083,1200\n46370.04167,12500\n",
        "Time,Sandboxes\n1797209100000,950\n1797210900000,1200\n1797212700000,12500\n",
        "1797209100000000000,950\n1797210900000000000,1200\n1797212700000000000,12500\n",
        '"Mar 4, 2026 09:00",950\n"Mar 4, 2026 09:30",1200\n"Mar 4, 2026 10:00",12500\n',
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(read, content):
    assert read(content) == [(0, 950), (1800, 1200), (3600, 12500)]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "two rows or more"),
        ("time,sandboxes\n0,5\n", "two rows or more"),
        (b"PK\x03\x04\x14\x00\x06\x00", "save it as CSV"),
        ("0,5\n\n60,many\n", "line 3: 'many' is not a number"),
        ("0,5\n60,-1\n", "line 2: '-1' is not a number"),
        ("0,\n60,5\n120,5\n", "line 1: '0' needs a second cell"),
        ("0,5\n60\n", "two rows or more"),
        ("0,5\n60,5\n,10\n", "line 3: `column 1` is empty"),
        ("time,sandboxes\n,count\n0,5\n60,5\n", "line 2: `time` is empty"),
        (f"0,5\n{'9' * 400},5\n", "line 2: '9999"),
        ("time,sandboxes\n9:00,NaN\n9:10,5\n9:20,5\n", "line 2: 'NaN' is not a number"),
        ("#REF!,5\n60,5\n120,5\n", "line 1: '#REF!' is not a time"),
        ("0,950\n60,1,200\n", "line 2: '200' is a cell too many"),
        ("0,1,2\n60,1,2\n", "line 1: with 3 columns"),
        ("0,5\n120,5\n60,5\n", "line 3: '60' is not a second or more after"),
        ("0.375,5\n0.38542,5\n", "line 2: '0.38542' looks like a spreadsheet's fraction of a day"),
        ("1.79721E+12,5\n1.79722E+12,5\n", "line 1: '1.79721E+12' is a Unix time that a spread"),
        ("20260314090000,5\n20260314100000,5\n", "line 1: '20260314090000' is not a Unix time"),
        ("Time,eu,us\n0,1,2\n60,1,2\n", "'Time', 'eu', 'us' is named `sandboxes`. Give --column"),
        ("time,running eu,running us\n0,1,2\n60,1,2\n", "Give --column"),
        ("start time,end time,sandboxes\n0,60,2\n60,120,2\n", "Give --time-column"),
        ("0,5\n30,5\n", "line 2: '30' ends the trace within a minute"),
        ("2026-02-28,5\n2026-02-30,5\n", "line 2: '2026-02-30' is not a time"),
        ("2026-02-28 09:00,5\n09:30,5\n", "line 2: '09:30' is not a time"),
        ("0;1.200\n60;1.300\n", "line 1: '1.200' has two readings"),
        ("01/02/2026,5\n01/03/2026,5\n", "line 2: '01/03/2026' has two readings"),
        ("0,5\n60,1000001\n", "line 2: '1000001' is above the limit"),
        ("0,5\n2678401,5\n", "line 2: '2678401' is past the limit of 744 hours"),
        pytest.param('0,5\n60,"5\n' + "120,5\n" * 999, "line 2: a line may have", id="quote"),
        pytest.param("\n" * (limits.TRACE_LINES + 1), "line 200001: a trace may", id="lines"),
        pytest.param(b"0" * (limits.TRACE_BYTES + 1), "16 MiB", id="bytes"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(read, content, complaint):
    with pytest.raises(InvalidRequestError) as refused:
        read(content)

    assert complaint in str(refused.value)


def test_options_settle_what_a_trace_leaves_in_doubt(read):
    doubtful = "01/02/2026;1.200\n01/03/2026;1.300\n"

    assert read(doubtful, decimal="comma", date_order="mdy") == [(0, 1200), (86_400, 1300)]
    assert read(doubtful, decimal="point", date_order="dmy") == [(0, 1.2), (28 * 86_400, 1.3)]


def test_options_choose_the_columns(read):
    content = "Usage\nfrom,to,eu,US,note\n0,60,1,20,\n60,120,2,30,busy\n"

    assert read(content, time_column="from", columns=["eu", "us"]) == [(0, 21), (60, 32)]
    with pytest.raises(InvalidRequestError, match=r"named 'asia'\. The columns are 'from', 'to'"):
        read(content, time_column="from", columns=["asia"])


@pytest.mark.parametrize(
    ("content", "start"),
    [
        ("46370.5,5\n46371,5\n", "2026-12-14 12:00"),
        ("1797249600000,5\n1797253200000,5\n", "2026-12-14 12:00"),
        ("2026-12-14T14:00+01:00,5\n2026-12-14T13:00+01:00,5\n", "2026-12-14 12:00"),
        ("Date,Hour,Sandboxes\n2026-12-14,12,5\n2026-12-14,13,5\n", "2026-12-14 12:00"),
        ("Hour,Sandboxes\n9,5\n10,5\n", "Mon 09:00"),
        ("03/04/2026 09:00,5\n03/04/2026 10:00,5\n", "Mon 09:00"),
    ],
)
def test_a_trace_sets_the_clock(read, content, start):
    assert read(content).reading.clock.label(0) == start


def test_the_platforms_own_export_is_read_by_count_or_by_memory(read):
    rows = ["2026-12-14T09:00:00Z,10,5120", "2026-12-14T09:01:00Z,10,15360"]
    content = "\n".join(["time,sandboxes,memory_mib", *rows, ""])

    by_memory = read(content, by_memory=True)

    assert read(content) == [(0, 10), (60, 10)]
    assert (by_memory, by_memory.reading.mean_memory_mib) == ([(0, 5), (60, 15)], 1024)
    assert read(content.replace(",10,", ",0,"), by_memory=True) == [(0, 0), (60, 0)]
    with pytest.raises(InvalidRequestError, match=r"line 3: `memory_mib` is empty.*--sandbox-mem"):
        read(content.replace("15360", ""), by_memory=True)


def test_bursts_take_a_tenth_of_the_time_at_moments_that_the_seed_picks():
    first, second = (Pattern(pattern="bursty").curve(seed) for seed in (1, 2))

    assert [point.sandboxes for point in first].count(12_000) == 144
    assert first != second


@pytest.mark.parametrize("level", [1200, 60_000])
def test_creates_arrive_as_a_poisson_process(level):
    creates = draw_workload([Point(0, level), Point(3000, level)], Scenario()).creates

    assert statistics.mean(creates) == pytest.approx(level / 600, rel=0.05)
    assert statistics.variance(creates) == pytest.approx(level / 600, rel=0.1)


def test_sandboxes_follow_the_curve_up_and_down_without_lag():
    curve = [Point(0, 10_000), Point(60, 20_000), Point(120, 5000), Point(600, 5000)]

    wanted = draw_workload(curve, Scenario()).wanted

    assert [wanted[59], wanted[119], wanted[-1]] == pytest.approx([20_000, 5000, 5000], rel=0.05)


def test_a_jump_is_refused_until_hosts_have_booted_and_they_cost_meanwhile():
    result = run(RISE)
    hosts, refusals = result.autoscaled.hosts, result.autoscaled.refusals

    assert hosts[700] > hosts[0]
    assert sum(refusals[1300:1500]) > 0
    assert sum(refusals[-300:]) == 0
    assert sum(result.fixed.refusals) == 0


def test_the_autoscaler_sees_only_the_past_and_the_perfect_forecast_one_boot_ahead():
    jump, calm = run(RISE), run(RISE[:2])

    assert jump.autoscaled.hosts[:600] == calm.autoscaled.hosts
    assert jump.perfect.hosts == [max(jump.needed_hosts[now : now + 901]) for now in range(3000)]


def test_a_draining_host_costs_until_it_is_empty():
    quick, slow = (
        run(FALL, lifetime_seconds=100_000, moves_per_minute=moves).autoscaled for moves in (60, 0)
    )

    assert quick.hosts[-1] <= 8 < 20 <= slow.hosts[-1]
    assert sum(quick.refusals) == 0


def test_the_ceiling_on_retirements_holds():
    hosts = run(FALL, ScalingPolicy(retirements_per_hour=3)).autoscaled.hosts

    assert hosts[0] - hosts[-1] == 3


def test_a_pool_takes_room_and_gives_it_up_to_sandboxes():
    steady = [(0, 100), (600, 100)]

    assert run(steady, pool_min=200).autoscaled.hosts[0] >= 15
    assert sum(run(steady, pool_min=200, max_hosts=8, refill_seconds=900).autoscaled.refusals) == 0


def test_a_small_pool_serves_no_faster_than_it_refills():
    hits = run([(0, 2000), (600, 2000)], pool_max=2, refill_seconds=9).autoscaled.hits

    assert 100 <= sum(hits) <= 2 * 600 / 10


def test_a_seed_decides_the_result():
    assert report(*SMALL) == report(*SMALL)
    assert report(*SMALL)["timeline"] != report(*SMALL, "--seed", "2")["timeline"]


def test_options_default_to_what_the_library_does():
    scenario = report("--hours", "1", "--sandboxes", "1")["scenario"]

    assert scenario == Scenario().model_dump(mode="json")


def test_a_setting_changes_the_cost():
    lavish = report(*SMALL, "--set", "FIREYARD_SPARE_CAPACITY_PERCENT=200", "--boot-seconds", "60")

    assert lavish["policy"]["host_boot_seconds"] == 60
    assert lavish["autoscaled"]["host_hours"] > 2 * report(*SMALL)["autoscaled"]["host_hours"]


@pytest.mark.parametrize(
    "name", ["spareCapacityPercent", "autoscaling.spareCapacityPercent", "spare-capacity-percent"]
)
def test_a_setting_may_be_spelt_as_in_the_stack_file(name):
    policy = report("--hours", "1", "--sandboxes", "1", "--set", f"{name}=7")["policy"]

    assert policy["spare_capacity_percent"] == 7


def test_the_output_shows_the_traces_times_and_how_it_was_read(tmp_path):
    (tmp_path / "demand.csv").write_text(
        "Time,running,paused\n2026-12-14 09:10,90,10\n2026-12-14 09:20,,\n"
        "2026-12-14 10:10,100,10\nTotal,190,20\n"
    )

    printed = invoke(str(tmp_path / "demand.csv"), "--host-sandboxes", "10").stdout

    assert re.search(r"09:15 +09:30 +09:45 +10:00", printed)
    ticks = re.findall(r"^ *([\d.]+)┤", printed, re.MULTILINE)
    assert {tick.isdecimal() for tick in ticks} == {True}
    assert "Read 2 rows, with `Time` as dates and times." in printed
    assert "The demand is `running + paused`, which peaks at 110." in printed
    assert "no number of sandboxes: 3." in printed
    assert "are totals: 5." in printed


def test_a_trace_is_plotted_and_tabled_in_plain_text(tmp_path):
    (tmp_path / "demand.csv").write_text("0,100\n1800,100\n")

    printed = invoke(str(tmp_path / "demand.csv")).stdout

    assert "####" in printed
    assert "\x1b" not in printed
    assert printed.splitlines()[-1].split()[-3:] == ["0.5", "1.0", "1"]


def test_no_demand_gives_no_rates():
    idle = report("--sandboxes", "0", "--hours", "1", "--min-hosts", "0", "--pool-min", "0")

    assert (idle["autoscaled"]["warm_hit_percent"], idle["autoscaled"]["host_hours"]) == (None, 0)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--hours 745", "--hours"),
        ("--burst-percent nan", "--burst-percent"),
        ("--host-sandboxes 0", "--host-sandboxes"),
        ("--pool-min 5 --pool-max 4", "--pool-min is above --pool-max"),
        ("--set spare=1", "spare_capacity_percent"),
        ("--set retirements_per_hour=-1", "retirements_per_hour"),
        ("trace.csv --hours 2", "not a trace"),
        ("--column running", "need a trace"),
        ("--floor 12", "write '12' like 11:30..14:00=12"),
        ("--floor 9..12=5", "'9' is not a time"),
        ("--floor 3h..2h=5", "must end after it starts"),
        ("--floor 30h..31h=5", "runs from Mon 00:00 to Tue 00:00 UTC"),
        ("--floor 2031-05-01..2031-05-02=5", "has no dates. Add --start"),
        ("--floor 1h..2h=5 --max-hosts 4", "--floor is above --max-hosts"),
        ("--pool-schedule 8:00-9:00=2000", "--pool-schedule is above --pool-max"),
        ("--pool-schedule 8:00-25:00=2", "--pool-schedule"),
        ("--pool-schedule mornings", "--pool-schedule"),
        ("--start soon", "--start"),
        ("--instance-type t3.micro", "--host-memory-mib and --host-price"),
        ("--sandbox-memory-mib 512", "needs --instance-type"),
        ("--host-memory-mib 100", "does not fit"),
        ("--host-price nan", "--host-price"),
        ("--compare seed=1,2", "'seed' is not one of"),
        ("--compare pool-min=1,x", "--compare"),
        (f"--compare pool-min={'1,' * 20}1", "the limit is 20 values"),
        ("--max-rejected-percent 1", "--recommend"),
        ("--recommend --max-rejected-percent nan", "from 0 to 100"),
    ],
)
def test_a_bad_option_is_refused_by_name(words, complaint):
    result = invoke(*words.split())

    assert result.exit_code == 2
    assert complaint in result.stderr


@pytest.mark.parametrize(
    ("words", "unit"),
    [
        ("--sandboxes 1000000 --pattern bursty", "sandboxes at once"),
        ("--sandboxes 1000000 --hours 744", "creates"),
        ("--host-sandboxes 1", "host-hours"),
        ("--floor 0..24h=10000", "host-hours"),
        ("--hours 744 --recommend", "creates in 10 runs"),
    ],
)
def test_a_simulation_that_is_too_large_is_refused(words, unit):
    with pytest.raises(InvalidRequestError, match=f"{unit}, and the limit is"):
        invoke(*words.split())


@pytest.mark.slow
@pytest.mark.parametrize("seed", ["101", "102", "103"])
@pytest.mark.parametrize("pattern", ["daily", "bursty"])
def test_the_defaults_meet_their_targets_at_ten_thousand_sandboxes(pattern, seed):
    outcome = report("--pattern", pattern, "--seed", seed)["autoscaled"]

    assert outcome["warm_hit_percent"] >= 99
    assert outcome["refusal_percent"] < 0.1
    assert outcome["times_perfect"] <= 1.3
