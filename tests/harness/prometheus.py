"""A real Prometheus with the stack's own rules. Only its clock differs: a minute takes a second."""

import json
import re
from contextlib import contextmanager

import httpx

from harness import servers
from harness.platform import REPOSITORY, free_port
from harness.waiting import eventually
from stand_in.debian_programs import debian_program

RULES = REPOSITORY / "infra/monitoring/alerts.yaml"
DASHBOARD = REPOSITORY / "infra/monitoring/dashboard.json"


def program(name):
    """Debian's, since conda-forge has no promtool."""
    return debian_program("prometheus", name)


class Prometheus:
    def __init__(self, url):
        self._api = httpx.Client(base_url=f"{url}/api/v1", trust_env=False, timeout=60)

    def get(self, path, **params):
        return self._api.get(path, params=params).raise_for_status().json()["data"]

    def query(self, expression):
        return self.get("/query", query=expression)["result"]

    def active(self, name):
        alerts = self.get("/alerts")["alerts"]
        return [alert for alert in alerts if alert["labels"]["alertname"] == name]

    def until_firing(self, name):
        """Returns its labels, and the name of its runbook."""
        alert = eventually(
            lambda: next((it for it in self.active(name) if it["state"] == "firing"), None),
            explain=lambda: f"no {name}, but {self.get('/alerts')}",
        )
        page = alert["annotations"]["runbook"]
        return alert["labels"], page.removeprefix("runbooks/").removesuffix(".md")

    def until_clear(self, name):
        """Silence counts only while there is a leader to speak."""
        eventually(
            lambda: not self.active(name) and self.query("fireyard_leader == 1"),
            explain=lambda: self.active(name),
        )


@contextmanager
def prometheus(folder, platform):
    def hastened(duration):
        return f"{duration[1]}{int(duration[2]) * (60 if duration[3] == 'h' else 1)}s"

    (folder / "rules.yaml").write_text(
        re.sub(r"(\[|for: )(\d+)([mh])", hastened, RULES.read_text())
    )
    targets = {"files": [str(platform.data_dir / "metrics-targets.json")], "refresh_interval": "1s"}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "fireyard", "file_sd_configs": [targets]}],
    }
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    command = [program("prometheus"), "--config.file", folder / "prometheus.yaml"]
    command += ["--storage.tsdb.path", folder / "tsdb", "--web.listen-address", address]
    is_ready = servers.answers(f"http://{address}/-/ready")
    with servers.running(command, folder / "prometheus.log", is_ready):
        watcher = Prometheus(f"http://{address}")
        watcher.until_firing("Heartbeat")
        yield watcher
