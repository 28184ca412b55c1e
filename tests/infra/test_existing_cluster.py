"""The Kubernetes stack: what it checks first, what it declares, and its plain manifests."""

import base64
import json
import subprocess
import sys

import pytest
import yaml

from harness.platform import REPOSITORY
from harness.stacks import OWN_SERVERS, declare, env_of, shape
from infra.k8s import render
from infra.k8s.network_policies import to_url
from stand_in.cluster import node


def test_a_trial_runs_its_own_servers_and_nothing_is_of_aws():
    trial, own = shape("kubernetes"), shape("own-servers")

    assert sorted(it.name for it in trial.all("StatefulSet")) == ["database", "objects"]
    assert own.all("StatefulSet") == []
    assert {it.type.partition(":")[0] for it in trial.resources + own.resources} == {"kubernetes"}
    assert not trial.all("HorizontalPodAutoscaler"), "a cluster may have no metrics-server"
    assert env_of(own, "control")["FIREYARD_DATABASE_URL"].endswith("sslmode=verify-full")
    assert "s3cret" not in json.dumps([it.inputs for it in own.resources if it.kind != "Secret"])


def test_every_unsuitable_node_is_named_and_nothing_is_made():
    nodes = [
        node("arm", cpu="arm64", memory="1Ti"),
        node("small", memory="4000000Ki"),
        node("gpu", taints=[{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]),
        node("n" * 64, memory="33000000000400m"),
        node("not-a-host", labels={}, cpu="arm64"),
        node(
            "cordoned", taints=[{"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}]
        ),
    ]

    declared = declare(
        "kubernetes", cluster={"nodes": nodes, "version": "v1.29.3+k3s1", "has_storage": False}
    )

    assert declared.resources == []
    expected = [
        "runs Kubernetes v1.29.3+k3s1. Upgrade it to 1.30",
        "Node arm is not x86-64 Linux",
        "hostGroups.main.memoryMib: a host then needs 6656 MiB, and node small offers pods 3906",
        "Node gpu has the taint nvidia.com/gpu",
        "is over 63 characters",
        "fireyard:trial.storageClass",
    ]
    problems = declared.error.splitlines()[1:]
    assert [text in line for text, line in zip(expected, problems, strict=True)] == [True] * 6


TRIAL_SECRETS = {
    "master-key": {"master-key": "ab" * 32},
    "trial-database": {"password": "first"},
    "trial-objects": {"access-key-id": "fireyard", "secret-access-key": "first"},
}


def test_a_trials_keys_outlive_pulumis_state():
    stack = declare("kubernetes", cluster={"secrets": TRIAL_SECRETS})

    for name, values in TRIAL_SECRETS.items():
        declared = stack.one("Secret", name).inputs["data"]
        assert {key: base64.b64decode(it).decode() for key, it in declared.items()} == values


def test_a_change_that_would_strand_data_or_open_the_cluster_is_refused():
    settings = {key: OWN_SERVERS[key] for key in ("objectStore", "masterKey")}
    nodes = [node(), node("old", {"fireyard/host-group": "removed"})]
    cluster = {"secrets": TRIAL_SECRETS, "nodes": nodes, "service": "34.118.224.1"}

    error = declare("kubernetes", settings, cluster=cluster).error

    keys = [line.split(":")[1] for line in error.splitlines()[1:]]
    assert keys == ["hostGroups", "clusterCidrs", "objectStore", "masterKey"]
    assert "abab" not in error
    assert declare("kubernetes", OWN_SERVERS, cluster={"secrets": TRIAL_SECRETS}).error is None


def test_a_server_in_the_cluster_is_reached_on_its_pods_port():
    rule = to_url("https://minio.storage.svc.cluster.local")

    assert list(rule["to"][0]["namespace_selector"]["match_labels"].values()) == ["storage"]
    assert rule["ports"][0]["port"] <= 9000 <= rule["ports"][0]["end_port"]
    assert to_url("https://svc.example.com")["ports"] == [{"port": 443, "protocol": "TCP"}]


def test_sandboxes_cannot_reach_a_nodes_public_address_and_a_dead_host_fails_no_update():
    nodes = [node(address="93.184.215.14", ready=False), node("other", labels={})]

    stack = declare("kubernetes", cluster={"nodes": nodes})

    closed = env_of(stack, "gateway-main")["FIREYARD_EGRESS_CLOSED"]
    assert closed == "93.184.215.14,kubernetes.example"
    assert "annotations" in stack.one("DaemonSet", "node-main").inputs["metadata"]
    assert "annotations" not in shape("kubernetes").one("DaemonSet", "node-main").inputs["metadata"]


@pytest.mark.parametrize("name", ["kubernetes", "own-servers", "prod"])
def test_whatever_one_app_may_dial_the_other_accepts(name):
    policies = {
        it.name.removeprefix("allow-"): it.inputs["spec"]
        for it in shape(name).all("NetworkPolicy")
        if it.name.startswith("allow-")
    }

    def links(direction, key):
        return {
            (app, peer["podSelector"]["matchLabels"].get("app.kubernetes.io/name"), port["port"])
            for app, spec in policies.items()
            for rule in spec.get(direction, [])
            for peer in rule.get(key, [])
            for port in rule["ports"]
            if "podSelector" in peer and port["port"] != 53
        }

    dialled = links("egress", "to")
    assert ("worker", "control", 7723) in dialled
    assert dialled == {(source, app, port) for app, source, port in links("ingress", "from")}
    assert {pod["spec"]["serviceAccountName"] for _, pod in shape(name).pods()} <= policies.keys()


def run_render(*arguments):
    command = [sys.executable, "-m", "infra.k8s.render", *arguments]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)


def test_the_manifests_are_steady_hold_no_secret_and_refer_to_the_printed_secrets(tmp_path):
    for folder in ("first", "second"):
        assert run_render("kubernetes", tmp_path / folder).returncode == 0
    secrets = list(yaml.safe_load_all(run_render("kubernetes", "--secrets").stdout))

    text = (tmp_path / "first/fireyard.yaml").read_text()
    manifests = list(yaml.safe_load_all(text))
    assert text == (tmp_path / "second/fireyard.yaml").read_text()
    assert "pulumi" not in text
    declared = [it.kind for it in shape("kubernetes").resources]
    assert sorted(it["kind"] for it in manifests + secrets) == sorted(declared)
    assert {it["kind"] for it in secrets} == {"Secret"} - {it["kind"] for it in manifests}
    keys = {(it["metadata"]["namespace"], it["metadata"]["name"]): it["data"] for it in secrets}
    used = set()
    for manifest in manifests:
        pod = manifest.get("spec", {}).get("template", {}).get("spec", {})
        for volume in filter(lambda it: "secret" in it, pod.get("volumes", [])):
            used.add((manifest["metadata"]["namespace"], volume["secret"]["secretName"]))
        for variable in (it for container in pod.get("containers", []) for it in container["env"]):
            if source := variable.get("valueFrom", {}).get("secretKeyRef"):
                used.add(secret := (manifest["metadata"]["namespace"], source["name"]))
                assert source["key"] in keys[secret]
    assert used == keys.keys()
    authority = keys["fireyard", "control-tls"]["ca.crt"]
    assert keys["fireyard-hosts", "control-ca-fireyard-hosts"] == {"ca.crt": authority}


def test_an_encrypted_setting_is_printed_as_a_value_to_replace(tmp_path, monkeypatch, capsys):
    encrypted = {"secure": "v1:ciphertext"}
    database = {"host": "db.example.com", "password": encrypted}
    config = {"target": "kubernetes", "masterKey": encrypted, "database": database}
    stack = {"config": {f"fireyard:{key}": it for key, it in config.items()}}
    (tmp_path / "stacks").mkdir()
    (tmp_path / "stacks/Pulumi.own.yaml").write_text(yaml.safe_dump(stack), encoding="utf-16")
    monkeypatch.setattr(render, "ROOT", tmp_path)

    render.main("own", None, secrets=True)

    printed = {
        it["metadata"]["name"]: it["data"] for it in yaml.safe_load_all(capsys.readouterr().out)
    }
    values = printed["master-key"]["master-key"], printed["database"]["password"]
    assert [base64.b64decode(value) for value in values] == [b"REPLACE_ME"] * 2


def test_a_stack_for_aws_or_a_missing_stack_is_not_rendered(tmp_path):
    assert "is for AWS" in run_render("dev", tmp_path).stderr
    assert "stacks/Pulumi.nope.yaml" in run_render("nope", tmp_path).stderr
    assert list(tmp_path.iterdir()) == []
