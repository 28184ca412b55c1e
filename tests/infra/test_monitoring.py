"""What the stack declares for metrics, alerts, logs, the dashboard and traces."""

import base64
import json
import subprocess
from fnmatch import fnmatchcase
from functools import cache

import pytest
import yaml

from harness.platform import REPOSITORY
from harness.stacks import declare, env_of, shape
from infra.k8s.names import METRICS_PORT
from stand_in.debian_programs import debian_program

PAGER = "https://pager.example/integration/s3cret"
COLLECTOR = "http://collector.example:4318"
RUNBOOKS = "https://git.example/fireyard/runbooks"
PROGRAMS = {"control": "control", "worker": "worker-main", "gateway": "gateway-main"}


@cache
def with_settings():
    monitoring = {
        "pageTo": [PAGER, "oncall@example.com", PAGER],
        "ticketTo": ["queue@example.com"],
        "otlpEndpoint": COLLECTOR,
        "runbooksUrl": RUNBOOKS,
        "logDays": 90,
        "metricsDays": 30,
        "shipLogs": False,
        "grafana": False,
    }
    declared = declare("dev", {"monitoring": monitoring, "network": {"avoidZones": ["us-east-1b"]}})
    assert declared.error is None, declared.error
    return declared


def pod_of(stack, name):
    (pod,) = [pod["spec"] for workload, pod in stack.pods() if workload.name == name]
    return pod


def ports_of(stack, program, direction):
    rules = stack.one("NetworkPolicy", f"allow-{program}").inputs["spec"].get(direction, [])
    return {port["port"] for rule in rules for port in rule["ports"]}


@pytest.mark.parametrize("program", PROGRAMS)
def test_each_program_serves_metrics_where_the_scraper_may_come(program):
    stack = shape("prod")
    env, pod = env_of(stack, PROGRAMS[program]), pod_of(stack, PROGRAMS[program])
    (named,) = [port for port in pod["containers"][0]["ports"] if "name" in port]

    assert env["FIREYARD_METRICS_ADDRESS"] == "0.0.0.0"
    assert int(env["FIREYARD_METRICS_PORT"]) == named["containerPort"] == METRICS_PORT
    assert METRICS_PORT in ports_of(stack, program, "ingress")


def test_only_the_scraper_is_let_through_to_the_metrics():
    stack = shape("public")
    (group,) = stack.one("Scraper").inputs["source"]["eks"]["securityGroupIds"]

    for nodes in stack.all("LaunchTemplate"):
        assert group in nodes.inputs["vpcSecurityGroupIds"]
    for rule in stack.all("SecurityGroupIngressRule"):
        assert not rule.inputs["fromPort"] <= METRICS_PORT <= rule.inputs["toPort"], rule.name
    assert METRICS_PORT not in {
        it["targetPort"] for it in stack.one("Service").inputs["spec"]["ports"]
    }
    for policy in stack.all("NetworkPolicy"):
        if "egress" in policy.inputs["spec"]:
            assert METRICS_PORT not in ports_of(stack, policy.name.removeprefix("allow-"), "egress")


def test_promtool_accepts_the_scrape_configuration(tmp_path):
    config = yaml.safe_load(shape("prod").one("Scraper").inputs["scrapeConfiguration"])
    for job in config["scrape_configs"]:
        del job["kubernetes_sd_configs"]  # Debian builds Prometheus without it.
    text = yaml.safe_dump(config)

    def check(text):
        (tmp_path / "prometheus.yaml").write_text(text)
        command = [debian_program("prometheus", "promtool"), "check", "config", "prometheus.yaml"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert (done := check(text)).returncode == 0, done.stdout + done.stderr
    assert check(text.replace("action: keep", "action: kept")).returncode != 0


def test_the_rules_and_the_dashboard_are_deployed_as_they_are():
    stack, folder = shape("prod"), REPOSITORY / "infra/monitoring"
    files = stack.one("ConfigMap", "grafana").inputs["data"]
    (source,) = yaml.safe_load(files["datasources.yaml"])["datasources"]
    (provider,) = yaml.safe_load(files["dashboards.yaml"])["providers"]
    mounts = pod_of(stack, "grafana")["containers"][0]["volumeMounts"]
    paths = {mount["subPath"]: mount["mountPath"] for mount in mounts if "subPath" in mount}

    assert stack.one("RuleGroupNamespace").inputs["data"] == (folder / "alerts.yaml").read_text()
    assert files["dashboard.json"] == (folder / "dashboard.json").read_text()
    assert set(paths) == set(files)
    assert paths["dashboard.json"].startswith(provider["options"]["path"] + "/")
    assert source["url"] + "/" == stack.one("Workspace").outputs["prometheusEndpoint"]
    assert not ports_of(stack, "grafana", "ingress")


def test_grafana_needs_the_password_that_the_stack_generated():
    stack = shape("prod")
    env = {it["name"]: it for it in pod_of(stack, "grafana")["containers"][0]["env"]}
    source = env["GF_SECURITY_ADMIN_PASSWORD"]["valueFrom"]["secretKeyRef"]
    secret = stack.one("Secret", "grafana").outputs
    generated = stack.one("SecretVersion", "grafana-password").inputs["secretString"]

    assert source["name"] == secret["metadata"]["name"]
    assert base64.b64decode(secret["data"][source["key"]]).decode() == generated
    assert generated != shape("dev").one("SecretVersion", "grafana-password").inputs["secretString"]
    assert "GF_AUTH_ANONYMOUS_ENABLED" not in env


def test_silence_on_the_heartbeats_topic_alarms_to_one_that_admits_the_alarm():
    stack = shape("prod")
    alarm = stack.one("MetricAlarm").inputs
    page, heartbeat = (stack.one("Topic", f"fireyard-{it}").outputs for it in ("page", "heartbeat"))

    def publishers(severity):
        policy = json.loads(stack.one("TopicPolicy", severity).inputs["policy"])
        return {
            it["Principal"]["Service"]: it["Condition"]["ArnEquals"]["aws:SourceArn"]
            for it in policy["Statement"]
        }

    assert alarm["dimensions"] == {"TopicName": heartbeat["name"]}
    assert (alarm["treatMissingData"], alarm["alarmActions"]) == ("breaching", [page["arn"]])
    assert (REPOSITORY / alarm["alarmDescription"].split()[-1]).is_file()
    assert publishers("page")["cloudwatch.amazonaws.com"].endswith(f":alarm:{alarm['name']}")
    assert publishers("heartbeat") == {"aps.amazonaws.com": stack.one("Workspace").outputs["arn"]}


def test_each_destination_is_subscribed_once_and_shows_in_no_name():
    subscriptions = with_settings().all("TopicSubscription")
    severities = {it.outputs["arn"]: it.name for it in with_settings().all("Topic")}

    assert sorted(
        (severities[it.inputs["topic"]], it.inputs["protocol"], it.inputs["endpoint"])
        for it in subscriptions
    ) == [
        ("fireyard-page", "email", "oncall@example.com"),
        ("fireyard-page", "https", PAGER),
        ("fireyard-ticket", "email", "queue@example.com"),
    ]
    assert not any("s3cret" in it.name for it in subscriptions)


def test_logs_and_metrics_are_kept_as_long_as_is_asked():
    stack = with_settings()

    assert stack.one("LogGroup", "programs").inputs["retentionInDays"] == 90
    assert stack.one("WorkspaceConfiguration").inputs["retentionPeriodInDays"] == 30
    assert all(group.inputs["retentionInDays"] for group in shape("prod").all("LogGroup"))


def test_the_shipper_runs_on_hosts_too_and_reads_the_logs_of_every_program_but_itself():
    stack = shape("public")
    (text,) = stack.one("ConfigMap", "log-shipper").inputs["data"].values()
    pipeline = yaml.safe_load(text)["pipeline"]
    (source,), (sink,) = pipeline["inputs"], pipeline["outputs"]

    def is_shipped(workload):
        metadata = workload.outputs["metadata"]
        path = f"/var/log/pods/{metadata['namespace']}_{metadata['name']}-x7_uid/main/0.log"
        return any(fnmatchcase(path, pattern) for pattern in source["path"].split(","))

    assert {it.name for it, _ in stack.pods() if not is_shipped(it)} == {"log-shipper", "grafana"}
    assert sink["log_group_name"] == stack.one("LogGroup", "programs").inputs["name"]
    shipper = pod_of(stack, "log-shipper")
    assert shipper["tolerations"] == pod_of(stack, "worker-main")["tolerations"]
    assert "nodeSelector" not in shipper


def test_the_shipper_keeps_its_place_and_its_unsent_lines_on_the_node():
    stack = shape("prod")
    (text,) = stack.one("ConfigMap", "log-shipper").inputs["data"].values()
    settings, pod = yaml.safe_load(text), pod_of(stack, "log-shipper")
    (source,), (sink,) = settings["pipeline"]["inputs"], settings["pipeline"]["outputs"]
    (mount,) = [it for it in pod["containers"][0]["volumeMounts"] if not it.get("readOnly")]
    (volume,) = [it for it in pod["volumes"] if it["name"] == mount["name"]]

    assert "hostPath" in volume
    for path in (source["db"], settings["service"]["storage.path"]):
        assert path.startswith(mount["mountPath"] + "/")
    assert (source["storage.type"], sink["retry_limit"]) == ("filesystem", "no_limits")


def test_every_node_may_write_to_the_log_group_that_records_shell_sessions():
    stack = shape("prod")
    group = stack.one("LogGroup", "sessions").outputs
    preferences = json.loads(stack.one("Document").inputs["content"])["inputs"]

    assert preferences["cloudWatchLogGroupName"] == group["name"]
    for role in ("host", "control-node"):
        statements = json.loads(stack.one("RolePolicy", f"{role}-permissions").inputs["policy"])[
            "Statement"
        ]
        (write,) = [it for it in statements if "logs:PutLogEvents" in it["Action"]]
        assert f"{group['arn']}:log-stream:*" in write["Resource"]


def test_without_logs_and_grafana_every_pod_runs_fireyards_own_image():
    stack = with_settings()

    assert len({pod["spec"]["containers"][0]["image"] for _, pod in stack.pods()}) == 1
    assert not [it for it in stack.resources if "grafana" in it.name or "log-shipper" in it.name]


def test_control_and_workers_alone_are_told_of_a_collector_and_may_reach_it():
    for program, name in PROGRAMS.items():
        is_traced = program != "gateway"
        told = env_of(with_settings(), name).get("OTEL_EXPORTER_OTLP_ENDPOINT")

        assert told == (COLLECTOR if is_traced else None)
        assert (4318 in ports_of(with_settings(), program, "egress")) == is_traced
        assert "OTEL_EXPORTER_OTLP_ENDPOINT" not in env_of(shape("dev"), name)
        assert 4318 not in ports_of(shape("dev"), program, "egress")


def test_alerts_and_the_status_link_to_the_companys_copy_of_the_runbooks():
    stack = with_settings()
    groups = yaml.safe_load(stack.one("RuleGroupNamespace").inputs["data"])["groups"]
    links = [it["annotations"]["runbook"] for g in groups for it in g["rules"] if "alert" in it]

    assert {link.rpartition("/")[0] for link in links} == {RUNBOOKS}
    assert env_of(stack, "control")["FIREYARD_RUNBOOKS_URL"] == RUNBOOKS
    alarm = stack.one("MetricAlarm", "heartbeat-missing").inputs["alarmDescription"]
    assert alarm.endswith(f"{RUNBOOKS}/heartbeat-missing.md")


def test_avoiding_a_zone_takes_it_from_the_host_groups_and_from_nothing_else():
    before, after = shape("dev"), with_settings()
    subnet = after.one("Subnet", "private-us-east-1b")
    was, now = (it.one("Group").inputs["vpcZoneIdentifiers"] for it in (before, after))

    assert (len(was), len(now)) == (3, 2)
    assert now == [was[0], was[2]]
    assert subnet == before.one("Subnet", subnet.name)
    assert after.one("NodeGroup") == before.one("NodeGroup")


def test_every_node_can_be_reached_through_ssm_and_by_no_key():
    stack = shape("prod")
    attached = {
        it.inputs["role"]
        for it in stack.all("RolePolicyAttachment")
        if it.inputs["policyArn"].endswith("/AmazonSSMManagedInstanceCore")
    }
    profile = stack.one("InstanceProfile", "fireyard-host")
    control = stack.one("NodeGroup").inputs["nodeRoleArn"].rpartition("/")[2]
    host = stack.one("LaunchTemplate", "fireyard-main-host").inputs

    assert host["iamInstanceProfile"]["arn"] == profile.outputs["arn"]
    assert {profile.inputs["role"], control} <= attached
    assert stack.one("ImageRecipe").inputs["systemsManagerAgent"] == {"uninstallAfterBuild": False}
    assert not any("keyName" in it.inputs for it in stack.all("LaunchTemplate"))
