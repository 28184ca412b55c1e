"""`fireyard config` and `fireyard env`, on a data folder whose platform is not running."""

import json
import os
import subprocess

import pytest
from typer.testing import CliRunner

from fireyard.cli.main import new_app
from fireyard.local.config import change_settings
from fireyard.local.health import examine_platform
from fireyard.local.layout import DataDir
from fireyard.local.saved_settings import read_saved_settings, save_settings
from fireyard.model.connection import Connection
from fireyard.system.programs import HostError


@pytest.fixture
def data(tmp_path):
    return DataDir(tmp_path / "it's $HOME")


def fireyard(data, *arguments):
    arguments = [*arguments, "--data-dir", str(data.root)]
    done = CliRunner().invoke(new_app(["config"]), arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def shown(data, *options):
    listed = json.loads(fireyard(data, "config", "show", "--json", *options))
    return {item["name"]: item["value"] for item in listed}


def test_settings_are_set_shown_and_unset(data, monkeypatch):
    monkeypatch.setenv("FIREYARD_BOOT_SECONDS", "this shell's value is not the platform's")

    fireyard(data, "config", "set", "max-workers", "4")
    fireyard(data, "config", "set", "port=8000", "FIREYARD_EGRESS_CLOSED=a.test,b.test")
    fireyard(data, "config", "unset", "max_workers")

    assert shown(data) == {"FIREYARD_EGRESS_CLOSED": "a.test,b.test", "FIREYARD_PORT": "8000"}
    assert os.environ["FIREYARD_BOOT_SECONDS"].startswith("this shell's")


def test_every_default_that_is_shown_can_be_set(data):
    defaults = {name: value for name, value in shown(data, "--all").items() if value}

    fireyard(data, "config", "set", *(f"{name}={value}" for name, value in defaults.items()))

    assert shown(data) == defaults
    assert (defaults["FIREYARD_VMM"], defaults["FIREYARD_PORT"]) == ("auto", "7720")


def test_passwords_are_saved_but_not_shown(data):
    url = "postgresql://fireyard:pw1@db.test/fireyard"

    fireyard(data, "config", "set", f"database_url={url}", "OTEL_EXPORTER_OTLP_HEADERS=a=hunter22")

    assert read_saved_settings(data)["FIREYARD_DATABASE_URL"] == url
    assert shown(data) == {
        "FIREYARD_DATABASE_URL": "postgresql://fireyard:[removed]@db.test/fireyard",
        "OTEL_EXPORTER_OTLP_HEADERS": "a=[removed]",
    }


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("memory_overcomit=2", r"Did you mean FIREYARD_MEMORY_OVERCOMMIT\?"),
        ("workers=17", "FIREYARD_WORKERS: .* 16"),
        ("vmm=kvm", "FIREYARD_VMM"),
        ("pools={", "not JSON"),
        ("listen=0.0.0.0", "needs the URL"),
        ("workers=", "config unset"),
        ("debian_mirror=" + "x" * 65_537, "the limit is 65536"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_setting_is_rejected_and_nothing_is_saved(data, setting, cause):
    fireyard(data, "config", "set", "port=8000")

    with pytest.raises(HostError, match=cause):
        fireyard(data, "config", "set", "port=9000", setting)

    assert read_saved_settings(data) == {"FIREYARD_PORT": "8000"}


def test_a_misspelt_name_in_the_file_is_reported_until_it_is_unset(data):
    data.root.mkdir()
    save_settings(data, {"FIREYARD_MEMORY_OVERCOMIT": "2"})
    advice = "Did you mean FIREYARD_MEMORY_OVERCOMMIT?"

    (warning,) = change_settings(data, {"FIREYARD_PORT": "8000"})
    finding = examine_platform(data, must_be_up=False)[0]
    assert advice in warning
    assert (finding.status, finding.remedy) == ("warning", warning)

    fireyard(data, "config", "unset", "FIREYARD_MEMORY_OVERCOMIT")

    assert examine_platform(data, must_be_up=False)[0].status == "ok"


def test_env_exports_the_folder_that_it_was_given(data):
    data.root.mkdir()
    data.write_connection(Connection(url="http://127.0.0.1:9", api_key="key"))

    script = fireyard(data, "env") + 'echo "$FIREYARD_DATA_DIR|$FIREYARD_API_KEY"'

    assert subprocess.check_output(["sh", "-c", script], text=True) == f"{data.root}|key\n"
