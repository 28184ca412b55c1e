"""One server: TLS for other machines, `config`, `doctor`, monitoring and a lost database."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from fireyard.local.layout import DataDir
from fireyard.model.hosts import HEARTBEAT_PATH
from fireyard.system.hardware import has_virtualisation_flag
from harness import prometheus, servers
from harness.platform import REPOSITORY, SHORT_LIMITS, free_metrics_ports, free_port
from harness.waiting import eventually

pytestmark = pytest.mark.slow


def examine(platform):
    """The exit code of `doctor`, and the status of each check."""
    done = platform.cli("doctor", "--json", "--data-dir", platform.data_dir, check=False)
    return done.returncode, {item["name"]: item["status"] for item in json.loads(done.stdout)}


def test_clients_reach_the_api_and_exposed_ports_through_tls(spare_platform, tmp_path):
    platform, port = spare_platform(pools="{}"), free_port()
    url, ca = f"https://localhost:{port}", DataDir(platform.data_dir).generated_ca
    assert (
        f"fireyard login {url}" in platform.up("--listen", "127.0.0.1", "--public-url", url).stdout
    )
    key = platform.new_tenant("acme").key
    user = {"FIREYARD_DATA_DIR": "", "FIREYARD_LOGIN_DIR": str(tmp_path / "login")}

    def as_user(*arguments, **options):
        return platform.cli(*arguments, env=user, **options)

    def curl(address, *options):
        command = ["curl", "-sS", "--noproxy", "*", "--cacert", ca, "-w", " %{http_code}"]
        return subprocess.check_output([*command, *options, address], text=True)

    assert "not trusted" in as_user("login", url, input=key, check=False).stderr
    as_user("login", url, "--ca-file", ca, input=key)
    box = as_user("sandbox", "create").stdout.strip()
    as_user("sandbox", "exec", box, "--", "mkdir internal; printf hello >internal/page")
    as_user("sandbox", "exec", box, "--background", "--", "python -m http.server 8000")
    link = as_user("sandbox", "expose", box, 8000, "--public").stdout.strip().rstrip("/")

    assert link == f"https://8000-{box}.localhost:{port}"
    # OpenSSL accepts no wildcard directly under a one-label name, such as *.localhost.
    page = (f"{url}/internal/page", "-H", f"Host: {link.removeprefix('https://')}")
    eventually(lambda: curl(*page) == "hello 200")
    assert curl(f"{url}/metrics").endswith(" 401")
    assert curl(f"{url}/metrics", "--oauth2-bearer", key).endswith(" 403")
    assert curl(f"{url}/metrics", "--oauth2-bearer", platform.api_key).endswith(" 200")
    token = (platform.data_dir / "worker-token").read_text()
    as_worker = ("--oauth2-bearer", token, "--json", "{}")
    assert curl(url + HEARTBEAT_PATH, *as_worker).endswith(" 404")
    assert curl(platform.url + HEARTBEAT_PATH, *as_worker).endswith(" 400")

    settings_file = DataDir(platform.data_dir).settings_file
    settings = settings_file.read_text()
    settings_file.write_text("{ a bad edit must not stop the saves")
    platform.cli("down")
    settings_file.write_text(settings)
    assert "new CA" not in platform.cli("up", "--detach").stderr

    assert as_user("sandbox", "exec", box, "--", "cat internal/page").stdout == "hello"
    assert examine(platform)[1]["TLS certificate"] == "ok"
    platform.assert_clean_logs("control")


@pytest.mark.skipif(has_virtualisation_flag(), reason="needs a machine without KVM")
def test_a_public_platform_does_not_start_with_qemu_by_itself(spare_platform):
    platform = spare_platform(public_url="https://box.test")

    refused = platform.cli("up", "--detach", "--port", platform.port, check=False)

    assert (refused.returncode, "does not fall back to QEMU" in refused.stderr) == (1, True)
    assert platform.processes() == []


def test_doctor_finds_each_fault_and_config_applies_at_a_restart(spare_platform):
    platform = spare_platform(pools="{}", host_silence_seconds=3, **SHORT_LIMITS)
    platform.up()
    code, healthy = examine(platform)
    assert code == 0
    assert {healthy[name] for name in ("API", "hosts", "postgres", "settings and data")} == {"ok"}

    with platform.without("gateway-1"):
        code, statuses = examine(platform)
        assert (code, statuses["gateway-1"], statuses["worker-1"]) == (1, "failed", "ok")
    with platform.cut_off("worker-1"):
        eventually(lambda: not next(platform.client.list_hosts()).is_ready)
        assert examine(platform)[1]["hosts"] == "failed"
    with platform.cut_off("control"):
        assert examine(platform)[1]["API"] == "failed"

    changed = platform.cli("config", "set", "max_sandboxes", 7)
    assert "Not yet in use: FIREYARD_MAX_SANDBOXES" in changed.stderr
    assert examine(platform)[1]["settings and data"] == "warning"
    platform.cli("up", "--restart")
    eventually(lambda: next(platform.client.list_hosts()).max_sandboxes == 7)
    assert examine(platform) == (0, healthy)

    platform.cli("down")
    code, statuses = examine(platform)
    assert (code, statuses["platform"]) == (1, "failed")


def test_up_does_not_replace_a_lost_database(spare_platform, postgres, tmp_path):
    platform = spare_platform(pools="{}")
    platform.up()
    key = platform.client.create_key("kept")
    platform.cli("down")
    (platform.data_dir / "postgres").rename(tmp_path / "postgres")

    def refusal(**settings):
        done = platform.cli("up", "--detach", env=settings, check=False)
        assert (done.returncode, platform.processes()) == (1, [])
        return done.stderr

    assert "The database is missing" in refusal()
    assert not (platform.data_dir / "postgres").exists()
    assert "The database is empty" in refusal(FIREYARD_DATABASE_URL=postgres.url_of("postgres"))

    (tmp_path / "postgres").rename(platform.data_dir / "postgres")
    platform.up()
    assert key.id in [listed.id for listed in platform.client.list_keys()]


def test_the_sample_prometheus_configuration_scrapes_every_component(spare_platform, tmp_path):
    first_port = free_metrics_ports()
    platform = spare_platform(pools="{}", metrics_port=first_port)
    platform.up()
    shutil.copy(prometheus.RULES, tmp_path / "fireyard-alerts.yaml")
    sample = (REPOSITORY / "examples/prometheus/prometheus.yml").read_text()
    (file := tmp_path / "prometheus.yml").write_text(sample)
    subprocess.run([prometheus.program("promtool"), "check", "config", file], check=True)
    config = yaml.safe_load(re.sub(r":972(\d)", lambda n: f":{first_port + int(n[1])}", sample))
    del config["alerting"]
    file.write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    command = [prometheus.program("prometheus"), "--config.file", file]
    command += ["--storage.tsdb.path", tmp_path / "tsdb", "--web.listen-address", address]

    with servers.running(command, tmp_path / "log", servers.answers(f"http://{address}/-/ready")):
        watcher = prometheus.Prometheus(f"http://{address}")
        watcher.until_firing("Heartbeat")
        eventually(lambda: len(watcher.query("up == 1")) == 3)
        scraped = [target["labels"] for target in watcher.get("/targets")["activeTargets"]]

    listed = json.loads((platform.data_dir / "metrics-targets.json").read_text())
    assert sorted(scraped, key=lambda labels: labels["instance"]) == [
        target["labels"] | {"instance": target["targets"][0]} for target in listed
    ]
