"""That the benchmarks run, and leave nothing. What they measure is not judged here."""

import json
import subprocess

import pytest

from fireyard.bench.results import Figure, Row
from fireyard.bench.timing import percentile
from harness.platform import REPOSITORY
from harness.release import extract_release


def bench(platform, *arguments, **options):
    done = platform.cli("bench", "--quick", "--json", *arguments, check=False, **options)
    report = json.loads(done.stdout)
    assert report["failed"] == {}
    assert done.returncode == any(row["is_met"] is False for row in report["rows"]), done.stderr
    return report


@pytest.mark.parametrize(
    ("fields", "ratio", "is_met"),
    [
        ({"baseline": Figure(name="", value=4), "at_most": 2}, 1.5, True),
        ({"baseline": Figure(name="", value=2), "at_most": 2}, 3, False),
        ({"baseline": Figure(name="", value=4), "at_least": 3}, 1.5, False),
        ({"baseline": Figure(name="", value=4)}, 1.5, None),
        ({"at_most": 10}, None, None),
        ({"at_most": 10, "needs_baseline": False}, None, True),
    ],
)
def test_a_target_is_judged_only_against_its_baseline(fields, ratio, is_met):
    row = Row(measure="", value=6, unit="ms", **fields)

    assert (row.ratio, row.is_met) == (ratio, is_met)


def test_a_percentile_is_one_of_the_samples():
    assert [percentile(range(10, 0, -1), rank) for rank in (1, 50, 90, 91)] == [1, 5, 9, 10]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["speed"], "'speed' is not one of"), (["soak", "--soak-minutes", "nan"], "at most 1440")],
)
def test_a_wrong_argument_is_refused_with_its_cause(spare_platform, arguments, cause):
    done = spare_platform().cli("bench", *arguments, check=False)

    assert done.returncode == 2
    assert cause in done.stderr


@pytest.mark.slow
def test_a_tenant_elsewhere_measures_what_it_can_and_hears_why_not_the_rest(platform, tmp_path):
    tenant = platform.new_tenant("measuring")
    elsewhere = {
        "FIREYARD_DATA_DIR": str(tmp_path),
        "FIREYARD_URL": platform.url,
        "FIREYARD_API_KEY": tenant.key,
    }

    report = bench(platform, "warm-create", "transfer", "gateway", env=elsewhere)

    assert [(row["measure"], row["is_met"]) for row in report["rows"]] == [
        (f"{kind} of 2 MB", None) for kind in ("Upload", "Download", "Stdout")
    ]
    assert set(report["not_measured"]) == {"baselines", "warm-create", "gateway"}
    assert "operator's key" in report["not_measured"]["warm-create"]
    assert list(tenant.list_sandboxes()) == []


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_every_suite_measures_its_baselines_and_leaves_nothing(spare_platform, tmp_path):
    extract_release(released := tmp_path / "released", "platform")
    subprocess.run([REPOSITORY / "scripts/setup", "--bench"], check=True)
    platform = spare_platform(pools="{}")
    platform.up()
    mounts = subprocess.check_output(["findmnt", "-rno", "TARGET"], text=True).split()

    reports = [
        bench(platform, "--first-release", released),
        bench(platform, "soak", "--soak-minutes", 0.1),
    ]

    assert [list(report["not_measured"]) for report in reports] == [["compose"], []]
    targets = [row for r in reports for row in r["rows"] if row["at_most"] or row["at_least"]]
    assert len(targets) >= 45
    assert [row for row in targets if row["is_met"] is None] == []
    assert list(platform.client.list_sandboxes()) == []
    assert list(platform.client.pools.list()) == []
    now = subprocess.check_output(["findmnt", "-rno", "TARGET"], text=True).split()
    assert [m for m in now if m not in mounts and m.startswith(str(platform.data_dir))] == []
