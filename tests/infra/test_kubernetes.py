"""The stack's objects, given to a real kube-apiserver, and its settings to the real programs."""

import base64
import os
import subprocess
import sys

import pytest

from fireyard import AuthenticationError, Client, UnavailableError
from fireyard.control.cloud.expire_images import ExpirySettings
from fireyard.control.settings import ControlSettings, MigrationSettings
from fireyard.control.workers.identity import ServiceAccountToken
from fireyard.gateway.settings import GatewaySettings
from fireyard.model.hosts import WORKER_TOKEN_AUDIENCE
from fireyard.node.settings import NodeSettings
from fireyard.serving.kubernetes import open_kubernetes
from fireyard.serving.settings import ProcessSettings
from fireyard.worker.settings import WorkerSettings
from harness import servers
from harness.platform import REPOSITORY
from harness.stacks import EVERY_SHAPE, KUBERNETES_SHAPES, shape
from stand_in.engine import TOKEN

FIELDS = {
    "spec.nodeName": "ip-10-64-1-2.eu-central-1.compute.internal",
    "status.podIP": "10.64.1.3",
}


def objects_of(stack):
    found = [
        resource.outputs for resource in stack.resources if resource.type.startswith("kubernetes:")
    ]
    return sorted(found, key=lambda manifest: manifest["kind"] != "Namespace")


def pod_from(workload, template, name="trial", **spec):
    if workload.kind == "StatefulSet":  # Its controller adds the claimed volume.
        claimed = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
        spec["volumes"] = [*template["spec"]["volumes"], claimed]
    metadata = {"name": name, "namespace": workload.inputs["metadata"]["namespace"]}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": template["spec"] | spec,
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with servers.kubernetes(tmp_path_factory.mktemp("kubernetes")) as cluster:
        for manifest in objects_of(shape("prod")):
            if manifest["kind"] in (
                "Namespace",
                "ServiceAccount",
                "ClusterRole",
                "ClusterRoleBinding",
            ):
                cluster.create(manifest).raise_for_status()
        for account in shape("kubernetes").all("ServiceAccount"):
            assert cluster.create(account.outputs).status_code in (201, 409)
        yield cluster


@pytest.mark.parametrize("name", [*EVERY_SHAPE, *KUBERNETES_SHAPES])
def test_every_object_and_pod_is_accepted_under_its_namespaces_pod_security(cluster, name):
    pods = [pod_from(*pod) for pod in shape(name).pods()]
    assert len(pods) >= 5

    for manifest in objects_of(shape(name)) + pods:
        renamed = manifest["metadata"] | {"name": f"{manifest['metadata']['name']}-trial"}
        reply = cluster.create(manifest | {"metadata": renamed}, dryRun="All")

        assert reply.status_code == 201, reply.text
        assert "warning" not in reply.headers, reply.headers["warning"]


@pytest.mark.slow
def test_kubectl_applies_the_rendered_manifests_and_their_secrets(tmp_path):
    render = [sys.executable, "-m", "infra.k8s.render", "kubernetes"]
    subprocess.run([*render, tmp_path / "deploy"], cwd=REPOSITORY, check=True)
    secrets = subprocess.check_output([*render, "--secrets"], cwd=REPOSITORY)

    with servers.kubernetes(tmp_path) as cluster:
        kubectl = [servers.kubectl(), f"--server={cluster.url}", f"--token={TOKEN}"]
        kubectl += [f"--certificate-authority={cluster.ca_file}", "--warnings-as-errors"]
        kubectl += ["--kubeconfig=/dev/null", f"--cache-dir={tmp_path}"]
        subprocess.run([*kubectl, "apply", "-f", tmp_path / "deploy"], check=True)
        subprocess.run([*kubectl, "create", "-f", "-"], input=secrets, check=True)

        assert len(cluster.api.get("/apis/apps/v1/daemonsets").json()["items"]) == 3


def test_a_worker_would_be_refused_beside_control(cluster):
    worker = shape("prod").one("DaemonSet", "worker-main").inputs["spec"]["template"]
    misplaced = pod_from(
        shape("prod").one("Deployment", "control"), worker, serviceAccountName="control"
    )

    assert "violates PodSecurity" in cluster.create(misplaced, dryRun="All").text


@pytest.mark.parametrize("name", [*EVERY_SHAPE, *KUBERNETES_SHAPES])
def test_the_settings_in_each_pod_load_in_the_program_that_it_starts(name, monkeypatch, tmp_path):
    secrets = {
        it.outputs["metadata"]["name"]: {
            k: base64.b64decode(v) for k, v in it.inputs["data"].items()
        }
        for it in shape(name).resources
        if it.type == "kubernetes:core/v1:Secret"
    }

    def from_secret(source):
        return secrets[source["name"]][source["key"]].decode()

    programs = {
        "python -m fireyard.control": ControlSettings,
        "python -m fireyard.control migrate": MigrationSettings,
        "python -m fireyard.worker": WorkerSettings,
        "python -m fireyard.gateway": GatewaySettings,
        "python -m fireyard.node": NodeSettings,
        "python -m fireyard.control.cloud.expire_images": ExpirySettings,
    }
    for _, pod in shape(name).pods():
        (container,) = pod["spec"]["containers"]
        if container["name"] in ("grafana", "log-shipper", "database", "objects"):
            continue
        env = {
            entry["name"]: entry.get("value")
            or FIELDS.get(entry["valueFrom"].get("fieldRef", {}).get("fieldPath"))
            or from_secret(entry["valueFrom"]["secretKeyRef"])
            for entry in container["env"]
        }
        volumes = {it["name"]: it for it in pod["spec"].get("volumes", [])}
        for mount in container.get("volumeMounts", []):
            if source := volumes[mount["name"]].get("secret"):
                (folder := tmp_path / container["name"] / mount["name"]).mkdir(
                    parents=True, exist_ok=True
                )
                for key, content in secrets[source["secretName"]].items():
                    (folder / key).write_bytes(content)
                env = {k: v.replace(mount["mountPath"], str(folder)) for k, v in env.items()}
        if "FIREYARD_EGRESS_CA_FILE" in env:  # The kubelet would write it, from the annotation.
            env["FIREYARD_EGRESS_CA_FILE"] = str(tmp_path / "ca.pem")
            (tmp_path / "ca.pem").write_text(*pod["metadata"]["annotations"].values())
        else:
            assert not [path for path in env.values() if path.startswith("/etc/fireyard")]
        monkeypatch.setattr(os, "environ", env)
        if container["command"][0] == "fireyard":
            assert Client()._inner.transport.url == env["FIREYARD_URL"]
            continue

        loaded = programs[" ".join(container["command"])].load()

        given = {
            key.removeprefix("FIREYARD_").lower() for key in env if key.startswith("FIREYARD_")
        }
        read = loaded.model_fields_set | ProcessSettings.load().model_fields_set
        assert read == given, "a setting that the program ignores"
        assert getattr(loaded, "vmm", "firecracker") == "firecracker"
        assert not getattr(loaded, "allow_emulation", False)


async def test_control_knows_a_worker_by_its_service_account_and_its_node(cluster, tmp_path):
    def token(namespace, account, **spec):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return cluster.api.post(path, json={"spec": spec}).json()["status"]["token"]

    def pod_token(workload, template, audience):
        pod = pod_from(workload, template, f"{workload.name}-{audience}", nodeName="node-a")
        metadata = cluster.create(pod).json()["metadata"]
        bound = {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"]}
        account = template["spec"]["serviceAccountName"]
        return token(metadata["namespace"], account, audiences=[audience], boundObjectRef=bound)

    pods = {pod[0].name: pod for pod in shape("prod").pods()}
    control, worker = pods["control"], pods["worker-main"]
    env = {
        entry["name"]: entry.get("value") for entry in control[1]["spec"]["containers"][0]["env"]
    }
    (tmp_path / "ca.crt").write_bytes(cluster.ca_file.read_bytes())
    (tmp_path / "token").write_text(token("fireyard", "control"))
    settings = ControlSettings(
        database_url="",
        master_key_arn="unused",
        object_store="unused",
        worker_service_account=env["FIREYARD_WORKER_SERVICE_ACCOUNT"],
        kubernetes_url=cluster.url,
        kubernetes_credentials_dir=tmp_path,
    )
    genuine = pod_token(*worker, WORKER_TOKEN_AUDIENCE)

    async with open_kubernetes(settings) as kubernetes:
        identity = ServiceAccountToken(kubernetes, settings.worker_service_account)
        await identity.require(genuine, "node-a")
        for impostor, host in (
            (genuine, "node-b"),
            (pod_token(*worker, "another-service"), "node-a"),
            (pod_token(*pods["gateway-main"], WORKER_TOKEN_AUDIENCE), "node-a"),
            (pod_token(*control, WORKER_TOKEN_AUDIENCE), "node-a"),
            ("made-up", "node-a"),
            ("", "node-c"),
        ):
            with pytest.raises(AuthenticationError):
                await identity.require(impostor, host)

        # It is the stack's RBAC that lets control ask, and it lets no other program.
        (tmp_path / "token").write_text(token("fireyard", "smoke"))
        with pytest.raises(UnavailableError, match="403"):
            await identity.require("not yet reviewed", "node-a")
