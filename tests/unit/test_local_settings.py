"""Saved settings, and the report of unknown variables."""

import json
import os
import stat
import tarfile

import pytest

from fireyard.control.settings import ControlTuning
from fireyard.gateway.settings import GatewayTuning
from fireyard.local.bug_report import Subject, write_bundle
from fireyard.local.config import export_settings
from fireyard.local.layout import DataDir
from fireyard.local.saved_settings import read_saved_settings, save_settings
from fireyard.local.settings import (
    combine_settings,
    describe_unknown_settings,
    load_local_settings,
    settings_among,
)
from fireyard.system.programs import HostError

# As commit fc98081 wrote it.
RELEASED_PLATFORM_JSON = """{
  "format_version": 1,
  "port": 7720,
  "workers": 2,
  "max_workers": 4,
  "vmm": "qemu",
  "firecracker_dir": null,
  "guest_bundle_dir": "/var/cache/fireyard/bundle-0123456789abcdef",
  "bucket": "s3://objects",
  "database_url": "postgresql://fireyard:hunter22@db.test/fireyard"
}"""


@pytest.fixture(autouse=True)
def clean_environment():
    before = dict(os.environ)
    for name in before:
        if name.startswith(("FIREYARD_", "OTEL_")):
            del os.environ[name]
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def data(tmp_path):
    return DataDir(tmp_path)


def test_only_settings_are_saved_and_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shell = {
        "FIREYARD_EGRESS_CLOSED": "admin.test",
        "fireyard_max_workers": "4",
        "FIREYARD_EGRESS_CA_FILE": "ca.pem",
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector.test",
        "FIREYARD_BOOT_SECONDS": "",
        "FIREYARD_API_KEY": "e2b_0123",
        "FIREYARD_DATA_DIR": "/data",
        "FIREYARD_MEMORY_OVERCOMIT": "2",
        "AWS_SECRET_ACCESS_KEY": "secret",
    }

    assert settings_among(shell) == {
        "FIREYARD_EGRESS_CLOSED": "admin.test",
        "FIREYARD_MAX_WORKERS": "4",
        "FIREYARD_EGRESS_CA_FILE": str(tmp_path / "ca.pem"),
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector.test",
    }


@pytest.mark.parametrize("spelling", ["FIREYARD_MAX_WORKERS", "max_workers", "max-workers"])
def test_a_setting_can_be_kept_changed_or_unset(spelling):
    saved = {"FIREYARD_POOLS": "{}", "FIREYARD_BOOT_SECONDS": "1", "FIREYARD_MAX_WORKERS": "4"}

    combined = combine_settings(saved, {"FIREYARD_BOOT_SECONDS": "2"}, [spelling])

    assert combined == {"FIREYARD_POOLS": "{}", "FIREYARD_BOOT_SECONDS": "2"}


def test_unset_rejects_a_misspelt_name_and_one_that_the_shell_sets():
    with pytest.raises(HostError, match=r"Did you mean FIREYARD_MAX_WORKERS\?"):
        combine_settings({}, {}, ["FIREYARD_MAX_WORKER"])
    with pytest.raises(HostError, match="Run `unset FIREYARD_POOLS` first"):
        combine_settings({}, {"FIREYARD_POOLS": "{}"}, ["pools"])
    assert combine_settings({"FIREYARD_RETIRED": "1"}, {}, ["FIREYARD_RETIRED"]) == {}


def test_a_saved_value_that_has_become_invalid_says_how_to_remove_it(tmp_path):
    with pytest.raises(HostError, match="--unset FIREYARD_EGRESS_CA_FILE"):
        load_local_settings({"FIREYARD_EGRESS_CA_FILE": str(tmp_path / "deleted.pem")})


def test_a_value_that_should_be_json_is_rejected_by_name():
    os.environ["FIREYARD_POOLS"] = "{default: 2}"

    with pytest.raises(SystemExit, match="FIREYARD_POOLS: the value is not JSON"):
        ControlTuning.load()


def test_the_file_is_private_and_the_shell_overrides_it(data):
    save_settings(data, {"FIREYARD_BOOT_SECONDS": "1", "FIREYARD_DEBIAN_MIRROR": "deb a\ndeb b"})
    os.environ["FIREYARD_BOOT_SECONDS"] = "2"

    export_settings(data)

    assert stat.S_IMODE(data.settings_file.stat().st_mode) == 0o600
    assert settings_among(os.environ) == {
        "FIREYARD_BOOT_SECONDS": "2",
        "FIREYARD_DEBIAN_MIRROR": "deb a\ndeb b",
    }


@pytest.mark.parametrize("value", ['"soon"', "unquoted"])
def test_down_uses_the_defaults_if_the_file_is_invalid(data, value):
    settings = f'{{"FIREYARD_BOOT_SECONDS": {value}}}'
    data.settings_file.write_text(f'{{"format_version": 2, "settings": {settings}}}')

    export_settings(data)

    assert settings_among(os.environ) == {}


def test_a_folder_from_before_the_settings_file_keeps_what_it_recorded(data):
    (data.root / "platform.json").write_text(RELEASED_PLATFORM_JSON)

    assert read_saved_settings(data) == {
        "FIREYARD_DATABASE_URL": "postgresql://fireyard:hunter22@db.test/fireyard",
        "FIREYARD_OBJECT_STORE": "s3://objects",
        "FIREYARD_MAX_WORKERS": "4",
        "FIREYARD_WORKERS": "2",
    }


def test_a_version_1_file_keeps_the_port_and_workers_until_they_are_unset(data):
    (data.root / "platform.json").write_text(RELEASED_PLATFORM_JSON.replace("7720", "8000"))
    text = '{\n"format_version": 1,\n"settings": {"FIREYARD_POOLS": "{}"}\n}\n'
    data.settings_file.write_text(text, "utf-8-sig", newline="\r\n")

    saved = read_saved_settings(data)
    assert saved == {"FIREYARD_PORT": "8000", "FIREYARD_WORKERS": "2", "FIREYARD_POOLS": "{}"}

    save_settings(data, combine_settings(saved, {}, ["port", "workers"]))
    assert read_saved_settings(data) == {"FIREYARD_POOLS": "{}"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1"),
        ('{"format_version": 3, "settings": {}}', "format_version"),
        ('{"format_version": 1, "settings": {}, "FIREYARD_POOLS": "{}"}', "FIREYARD_POOLS"),
        ('{"format_version": 1, "settings": {"PATH": "/tmp"}}', "PATH"),
        ('{"format_version": 1, "settings": {"FIREYARD_POOLS": {}}}', "valid string"),
        ('{"format_version": 1, "settings": {"FIREYARD_POOLS": "\\u0000"}}', "NUL"),
    ],
)
def test_a_damaged_file_is_an_error_that_names_the_cause(data, text, cause):
    data.settings_file.write_text(text)

    with pytest.raises(HostError, match=rf"settings\.json: .*{cause}"):
        read_saved_settings(data)


def test_a_bug_report_lists_saved_settings_without_their_secrets(data):
    secrets = {
        "FIREYARD_DATABASE_URL": "postgresql://fireyard:first-secret@db.test/fireyard",
        "FIREYARD_DEBIAN_MIRROR": "https://ci:second-secret@mirror.test/debian",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-team=third-secret,x-other=fourth-secret",
    }
    save_settings(data, secrets | {"FIREYARD_BOOT_SECONDS": "345"})
    data.logs.mkdir()
    (data.logs / "control.log").write_text("first-secret second-secret third-secret fourth-secret")

    write_bundle(data.root / "report.tar.gz", Subject(data, None, None), [])

    with tarfile.open(data.root / "report.tar.gz") as archive:
        parts = {member.name: archive.extractfile(member).read().decode() for member in archive}
    assert "FIREYARD_BOOT_SECONDS 345" in parts["fireyard-report/settings/saved.txt"]
    assert "-secret" not in json.dumps(parts)


def test_up_reports_unknown_variables_with_the_nearest_name():
    os.environ |= {"FIREYARD_MEMORY_OVERCOMIT": "2", "FIREYARD_APIKEY": "k", "FIREYARD_XYZZY": "1"}

    assert describe_unknown_settings() == [
        "FIREYARD_APIKEY is not a setting of `fireyard up`. Did you mean FIREYARD_API_KEY?",
        "FIREYARD_MEMORY_OVERCOMIT is not a setting of `fireyard up`. "
        "Did you mean FIREYARD_MEMORY_OVERCOMMIT?",
        "FIREYARD_XYZZY is not a setting of `fireyard up`. See docs/reference/settings.md.",
    ]


def test_a_program_logs_unknown_variables_but_not_those_of_kubernetes_or_clients(caplog):
    injected = ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT", "PORT_80_TCP_ADDR")
    others = ("URL", "API_KEY", "DATA_DIR", "TEST_VMM", "METRICS_ADDRESS")
    os.environ |= {f"FIREYARD_{name}": "x" for name in (*injected, *others)}
    os.environ |= {f"FIREYARD_API_{name}": "x" for name in injected}
    os.environ |= {"FIREYARD_EGRESS_CONECTIONS": "9", "FIREYARD_METRIC_PORT": "9"}
    os.environ["FIREYARD_GATEWAY_PROCESSES"] = "3"

    assert GatewayTuning.load_for_program().gateway_processes == 3
    assert caplog.messages == [
        "FIREYARD_EGRESS_CONECTIONS is not a setting of this program. "
        "Did you mean FIREYARD_EGRESS_CONNECTIONS?",
        "FIREYARD_METRIC_PORT is not a setting of this program. "
        "Did you mean FIREYARD_METRICS_PORT?",
    ]
