"""`fireyard doctor --bundle`, on a platform that holds real secrets."""

import json
import os
import secrets
import subprocess
import tarfile
from urllib.parse import quote

import pytest

from fireyard.local.bug_report import LOG_BYTES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def planted():
    """It has no shape to be known by."""
    return f"Plain{secrets.token_hex(6)}"


def bundle(platform, file, *options, **env):
    made = platform.cli("doctor", "--bundle", file, "--json", *options, env=env)
    assert file.stat().st_mode & 0o077 == 0
    with tarfile.open(file) as archive:
        parts = {
            member.name.partition("/")[2]: archive.extractfile(member).read().decode()
            for member in archive
        }
    assert json.loads(parts["manifest.json"])["missing"] == json.loads(made.stdout)["missing"]
    return parts, json.loads(made.stdout)["missing"]


def found_in(parts, values):
    return [(name, what) for name in parts for what in values if values[what] in parts[name]]


@pytest.fixture
def database_with_password(platform):
    name, password = f"reported_{secrets.token_hex(4)}", f"{planted()}/@ x"
    rules = platform.data_dir / "postgres/data/pg_hba.conf"
    rules.write_text(f"local {name} {name} scram-sha-256\n{rules.read_text()}")
    platform.sql(f"CREATE ROLE {name} LOGIN PASSWORD '{password}'")
    platform.sql(f"CREATE DATABASE {name} OWNER {name}")
    platform.sql("SELECT pg_reload_conf()")
    url = f"postgresql://{name}:{quote(password, safe='')}@/{name}?host=/run/{platform.name}"
    return url, password


def test_a_bundle_has_no_secret_whether_the_platform_runs_hangs_or_is_down(
    spare_platform, database_with_password, tmp_path
):
    url, password = database_with_password
    values = {name: planted() for name in ("credential", "env", "aws", "unknown setting")}
    platform = spare_platform(boot_seconds=345, pools="{}")
    only_at_start = {
        "FIREYARD_DATABASE_URL": url,
        "AWS_SECRET_ACCESS_KEY": values["aws"],
        "FIREYARD_MY_OWN": values["unknown setting"],
    }
    shell, platform.env = platform.env, platform.env | only_at_start
    platform.up()
    platform.env = shell
    platform.client.credentials.create("token", hosts=["a.test"], value=values["credential"])
    box = platform.create(env={"SETTING": values["env"]})
    assert box.run("echo $SETTING").stdout.strip() == values["env"]
    (record,) = platform.data_dir.glob(f"volume/*/vms/*/{box.id}/record.json")
    own = {
        "database password": password,
        "operator's key": platform.api_key,
        "tenant's key": platform.new_tenant("acme").key,
        "master key": (platform.data_dir / "master-key").read_text(),
        "worker token": (platform.data_dir / "worker-token").read_text(),
        "port token": box.ports.expose(8000).token,
        "gateway key": json.loads(record.read_text())["egress"]["key"],
    }
    with (platform.data_dir / "logs/gateway-1.log").open("a") as log:
        log.write("filler\n" * LOG_BYTES + f"a careless line: {' '.join(own.values())} {url}\n")
    values |= own | {"start of the password": password[:17]}

    running, missing = bundle(platform, tmp_path / "running.tar.gz")

    assert (missing, found_in(running, values)) == ({}, [])
    assert "a careless line: [removed] [removed]" in running["logs/gateway-1.log"]
    assert len(running["logs/gateway-1.log"]) <= LOG_BYTES
    assert "FIREYARD_BOOT_SECONDS 345" in running["settings/control.txt"]
    assert json.loads(running["api/fleet.json"])["hosts"][0]["used_sandboxes"] == 1
    assert os.uname().release in running["machine/kernel.txt"]
    assert "Metadata" in running["machine/btrfs.txt"]
    assert "memory /sys/fs/cgroup" in running["machine/cgroups.txt"]

    with platform.cut_off("control"):
        hung, missing = bundle(platform, tmp_path / "hung.tar.gz")

    assert "no answer within" in missing["api/fleet.json"]
    assert "control runs" in hung["machine/programs.txt"]

    platform.cli("down", "--discard")
    down, missing = bundle(platform, tmp_path / "down.tar.gz", "--data-dir", platform.data_dir)

    assert "No answer from Fireyard" in missing["api/fleet.json"]
    assert "FIREYARD_BOOT_SECONDS 345" in down["settings/saved.txt"]
    assert "control is down" in down["machine/programs.txt"]
    assert "registered as worker-1" in down["logs/worker-1.log"]
    assert found_in(hung, values) + found_in(down, values) == []


def test_a_row_that_postgresql_quotes_in_its_log_is_left_out(platform, tmp_path):
    value = planted()
    with platform.create(env={"SETTING": value}) as box:
        spoil = f"UPDATE sandboxes SET vcpus = NULL WHERE id = '{box.id}'"
        assert subprocess.run([*platform.psql, "-c", spoil], capture_output=True).returncode
    assert value in (platform.data_dir / "logs/postgres.log").read_text()

    parts, _ = bundle(platform, tmp_path / "report.tar.gz")

    assert found_in(parts, {"env": value}) == []
    assert "violates not-null constraint" in parts["logs/postgres.log"]


def test_a_platform_elsewhere_is_described_as_far_as_the_key_allows(platform, tmp_path):
    elsewhere = {"FIREYARD_DATA_DIR": str(tmp_path / "none"), "FIREYARD_URL": platform.url}
    keys = {"operator": platform.api_key, "tenant": platform.new_tenant(planted().lower()).key}

    whole, missing = bundle(
        platform, tmp_path / "a", **elsewhere, FIREYARD_API_KEY=keys["operator"]
    )
    some, refused = bundle(platform, tmp_path / "b", **elsewhere, FIREYARD_API_KEY=keys["tenant"])

    assert (missing, found_in(whole, keys) + found_in(some, keys)) == ({}, [])
    assert json.loads(whole["api/fleet.json"])["hosts"][0]["name"] == "worker-1"
    assert "operates the platform" in refused["api/fleet.json"]
    assert (
        json.loads(some["api/version.json"])["version"] == platform.cli("--version").stdout.strip()
    )
