"""The stack's scrape configuration, rules and routes, in the programs that AWS runs for it.

Prometheus finds the stack's pods in a real kube-apiserver, and Alertmanager publishes to a mock of
SNS. Only addresses and credentials are added to what the stack declares.
"""

import itertools
import json
import random
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import httpx
import prometheus_client
import pytest
import yaml

from harness import servers
from harness.platform import free_port
from harness.query_server import query_server
from harness.stacks import shape
from harness.waiting import PATIENCE_SECONDS, eventually
from infra.k8s.names import METRICS_PORT
from stand_in.debian_programs import debian_program
from stand_in.engine import TOKEN

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

PATIENCE = PATIENCE_SECONDS + 240  # The stack's own intervals are minutes long.
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("alerts")


@pytest.fixture(scope="module")
def published():
    return []


def sent_to(published, severity):
    topic = shape("prod").one("Topic", f"fireyard-{severity}").outputs["arn"]
    return [message for message in published if message["TopicArn"] == topic]


@pytest.fixture(scope="module")
def alertmanager(folder, published):
    def answer(service, operation, request):
        assert (service, operation) == ("sns", "Publish")
        published.append(request)
        return {"MessageId": "1"}

    definition = yaml.safe_load(shape("prod").one("AlertManagerDefinition").inputs["definition"])
    configuration = yaml.safe_load(definition["alertmanager_config"])
    address = f"127.0.0.1:{free_port()}"
    with query_server(answer) as sns:
        for receiver in configuration["receivers"]:
            receiver["sns_configs"][0]["api_url"] = sns
        (folder / "alertmanager.yaml").write_text(yaml.safe_dump(configuration))
        program = debian_program("prometheus-alertmanager", "prometheus-alertmanager")
        command = [
            # It reads its templates from where the package would have put them.
            *("bwrap", "--die-with-parent", "--dev-bind", "/", "/"),
            *("--ro-bind", program.parents[1] / "share", "/usr/share", program),
            *("--config.file", folder / "alertmanager.yaml", "--storage.path", folder / "silences"),
            *("--web.listen-address", address, "--cluster.listen-address="),
        ]
        is_ready = servers.answers(f"http://{address}/-/ready")
        with servers.running(command, folder / "alertmanager.log", is_ready, CREDENTIALS):
            yield address


@pytest.fixture(scope="module")
def cluster(folder):
    """A pod of every workload, each with a server of metrics, and a worker's that was evicted."""
    stack, numbers = shape("prod"), itertools.count(1)
    subnet = f"127.{random.randrange(1, 255)}.{random.randrange(255)}"
    pods = [(f"{workload.name}-1", workload, pod, "Running") for workload, pod in stack.pods()]
    pods += [("evicted", *it[1:3], "Failed") for it in pods if it[0] == "worker-main-1"]
    with ExitStack() as exits:
        cluster = exits.enter_context(servers.kubernetes(folder))
        for resource in stack.all("Namespace") + stack.all("ServiceAccount"):
            cluster.create(resource.outputs).raise_for_status()
        for name, workload, template, phase in pods:
            namespace = workload.inputs["metadata"]["namespace"]
            metadata = template["metadata"] | {"name": name, "namespace": namespace}
            spec = template["spec"] | {"nodeName": "node-a"}
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
            cluster.create(pod).raise_for_status()
            address = f"{subnet}.{next(numbers)}"
            server, _ = prometheus_client.start_http_server(METRICS_PORT, address)
            exits.callback(server.server_close), exits.callback(server.shutdown)
            cluster.api.patch(
                f"/api/v1/namespaces/{namespace}/pods/{name}/status",
                content=json.dumps({"status": {"phase": phase, "podIP": address}}),
                headers={"Content-Type": "application/merge-patch+json"},
            ).raise_for_status()
        yield cluster


@pytest.fixture(scope="module")
def prometheus(folder, cluster, alertmanager):
    configuration = yaml.safe_load(shape("prod").one("Scraper").inputs["scrapeConfiguration"])
    for job in configuration["scrape_configs"]:
        job["kubernetes_sd_configs"][0] |= {
            "api_server": cluster.url,
            "authorization": {"credentials": TOKEN},
            "tls_config": {"ca_file": str(cluster.ca_file)},
        }
    configuration |= {
        "rule_files": ["rules.yaml"],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]},
    }
    (folder / "rules.yaml").write_text(shape("prod").one("RuleGroupNamespace").inputs["data"])
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(configuration))
    address = f"127.0.0.1:{free_port()}"
    command = [
        # Debian builds it without the discovery of pods.
        servers.conda_environment("prometheus=2.34") / "bin/prometheus",
        *("--config.file", folder / "prometheus.yaml", "--storage.tsdb.path", folder / "series"),
        *("--web.listen-address", address),
    ]
    is_ready = servers.answers(f"http://{address}/-/ready")
    with servers.running(command, folder / "prometheus.log", is_ready):
        yield f"http://{address}"


def test_the_three_programs_are_found_and_named_as_the_rules_expect(prometheus):
    def scraped():
        reply = httpx.get(f"{prometheus}/api/v1/targets", trust_env=False)
        targets = reply.json()["data"]["activeTargets"]
        return len(targets) >= 3 and all(it["health"] == "up" for it in targets) and targets

    labels = [target["labels"] for target in eventually(scraped, PATIENCE)]

    assert sorted((it["job"], it["pod"], it.get("host")) for it in labels) == [
        ("fireyard-control", "control-1", None),
        ("fireyard-gateway", "gateway-main-1", "node-a"),
        ("fireyard-worker", "worker-main-1", "node-a"),
    ]


def test_an_alert_reaches_the_topic_of_its_severity_with_its_summary_and_runbook(
    alertmanager, published
):
    topics = {"page": "page", "ticket": "ticket", "misspelt": "page"}
    alerts = [
        {
            "labels": {
                "alertname": f"Trial{severity}" + "x" * 100,
                "severity": severity,
                "host": "a",
            },
            "annotations": {"summary": 'Host "a" <is> {{ gone }}', "runbook": "runbooks/lost.md"},
            "endsAt": (datetime.now(UTC) + timedelta(hours=1)).isoformat(),
        }
        for severity in topics
    ]
    httpx.post(
        f"http://{alertmanager}/api/v2/alerts", json=alerts, trust_env=False
    ).raise_for_status()

    def trials(messages, severity=""):
        return [it for it in messages if f"alertname=Trial{severity}" in it["Message"]]

    eventually(lambda: len(trials(published)) >= len(topics), PATIENCE)
    for severity, topic in topics.items():
        (message,) = trials(sent_to(published, topic), severity)
        assert message["Subject"].startswith(f"[fireyard-prod] FIRING: Trial{severity}")
        assert len(message["Subject"]) < 100
        assert message["Message"].startswith(
            'FIRING: Host "a" <is> {{ gone }}\nRunbook: runbooks/lost.md\nSince: 2'
        )
        assert " host=a " in message["Message"]


def test_heartbeats_keep_coming_on_their_own_topic_and_on_no_other(prometheus, published):
    eventually(lambda: len(sent_to(published, "heartbeat")) >= 2, PATIENCE)

    beats = [it["TopicArn"] for it in published if "alertname=Heartbeat " in it["Message"]]
    assert set(beats) == {shape("prod").one("Topic", "fireyard-heartbeat").outputs["arn"]}
    assert all("FIRING: Heartbeat" in it["Subject"] for it in sent_to(published, "heartbeat"))
