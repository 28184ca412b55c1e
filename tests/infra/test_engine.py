"""The real Pulumi engine, on a file back end. The AWS provider is the stand-in."""

import json
import os
import shutil
import subprocess
import sys
import warnings

import pytest

from harness import servers
from harness.platform import REPOSITORY
from harness.project import Project
from harness.stacks import COMPANY_CA, STACKS, VARIANTS
from rehearsal.cluster import kubeconfig
from stand_in.cluster import node
from stand_in.engine import TOKEN
from stand_in.pulumi_tools import kubernetes_provider, pulumi_folder
from stand_in.settings import IMAGE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]


@pytest.mark.parametrize("stack", STACKS)
def test_a_stack_comes_up_settles_and_goes_away(tmp_path, stack):
    project = Project(tmp_path, stack)
    previewed = project.run("preview")["steps"]

    deployed = project.run("up")

    assert {step["name"] for step in previewed} == {step["name"] for step in deployed["steps"]}
    outputs = deployed["outputs"]
    assert outputs["apiUrl"].startswith("https://")
    assert outputs["apiKey"].startswith("e2b_")
    assert outputs["caCertificate"].startswith("-----BEGIN CERTIFICATE")
    state = project.pulumi("stack", "export").stdout
    assert outputs["apiKey"] not in state
    assert "PRIVATE KEY" not in state
    assert project.run("preview", "expect-no-changes")["steps"] == []

    resources = json.loads(state)["deployment"]["resources"]
    protected = {found["type"].rpartition(":")[2] for found in resources if found.get("protect")}
    if stack == "prod":
        assert protected >= {"Group", "Instance", "Bucket", "Key", "Secret"}
        assert "protect" in project.run("destroy", check=False)
        assert project.pulumi("state", "unprotect", "--all", "--yes").returncode == 0
    else:
        assert protected == set()
    project.run("destroy")
    assert project.account.all("Repository"), "another stack may pin one of its images"
    assert not project.account.all("Instance")
    assert not json.loads(project.pulumi("stack", "export").stdout)["deployment"].get("resources")


def test_things_are_made_in_an_order_that_can_work(tmp_path):
    project = Project(tmp_path, "dev")
    paging = {"fireyard:monitoring": {"pageTo": ["https://pager.example/s3cret"]}}
    project.edit_settings(lambda config: config.update(paging))

    steps = project.run("up")["steps"]

    assert "s3cret" not in project.pulumi("stack", "export").stdout

    def named(kind, prefix=""):
        found = [step for step in steps if step["kind"] == kind and step["name"].startswith(prefix)]
        assert found, (kind, prefix)
        return found

    on_hosts = named("DaemonSet", "worker") + named("DaemonSet", "gateway")
    for first, then in (
        (named("Route"), named("Image")),
        (named("Addon", "vpc-cni"), named("NodeGroup")),
        (named("NodeGroup"), named("Addon", "coredns")),
        (named("AccessPolicyAssociation"), named("Namespace")),
        (named("AccessEntry", "hosts") + named("RolePolicyAttachment", "host-"), named("Group")),
        (
            named("PodIdentityAssociation") + named("SecurityGroupIngressRule", "database"),
            named("Job"),
        ),
        (named("Job", "migrate"), named("Deployment", "control")),
        (named("Deployment", "control"), on_hosts),
        (named("Group") + on_hosts, named("Job", "smoke")),
        (named("Deployment", "control"), named("ListenerRule")),
        (
            named("Job", "migrate"),
            named("DaemonSet", "log-shipper") + named("Deployment", "grafana"),
        ),
        (named("TopicPolicy"), named("AlertManagerDefinition")),
        (named("PodIdentityAssociation"), named("DaemonSet") + named("Deployment")),
        # Otherwise a first deployment would page.
        (named("Job", "smoke"), named("TopicSubscription")),
        (
            named("Job", "smoke") + named("Scraper") + named("RuleGroupNamespace"),
            named("MetricAlarm"),
        ),
    ):
        assert {step["urn"] for step in first} <= set.intersection(
            *(set(step["waits_for"]) for step in then)
        ), (first[0]["kind"], then[0]["kind"])


def test_a_change_touches_only_what_it_should(tmp_path):
    project = Project(tmp_path, "prod")
    first = project.run("up")["outputs"]

    def outside_the_bakery(changes, kind):
        baked = {change for change in changes if f"prod-{kind}-" in change[1]}
        assert {"Image", "Component"} <= {change[0] for change in baked}
        return changes - baked

    project.edit_settings(lambda config: config["fireyard:hostGroups"]["main"].update(maxSize=9))
    assert project.changes() == {("Group", "fireyard-main"), ("Deployment", "control")}

    project.append("infra/monitoring/alerts.yaml", "# changed\n")
    assert project.changes() == {("RuleGroupNamespace", "fireyard")}

    project.append("platform/fireyard/model/limits.py", "# changed\n")
    workloads = {
        ("Job", "migrate"),
        ("Deployment", "control"),
        ("DaemonSet", "worker-main"),
        ("DaemonSet", "gateway-main"),
        ("Job", "smoke"),
        ("CronJob", "image-expiry"),
        ("Parameter", "release-image"),
    }
    assert outside_the_bakery(project.changes(), "container") == workloads

    project.append("hostimage/ami/steps/30-files.sh", "# changed\n")
    hosts = {("LaunchTemplate", "fireyard-main-host"), ("Group", "fireyard-main")}
    hosts.add(("Parameter", "release-host-ami"))
    assert outside_the_bakery(project.changes(), "host") == hosts

    release = {"hostAmi": first["hostAmi"], "image": first["image"]}
    project.edit_settings(lambda config: config.update({"fireyard:release": release}))
    rollback = project.run("up")
    assert rollback["outputs"] == first
    assert {
        (s["kind"], s["name"]) for s in rollback["steps"] if s["op"] != "delete"
    } == workloads | hosts
    assert not {"Repository", "Instance", "Cluster"} & {step["kind"] for step in rollback["steps"]}


def test_the_real_kubernetes_provider_deploys_every_object(tmp_path, tmp_path_factory):
    with servers.kubernetes(tmp_path_factory.mktemp("kubernetes")) as cluster:
        project = Project(
            tmp_path,
            "prod",
            kubernetes_provider=kubernetes_provider(),
            endpoint=cluster.url,
            ca=cluster.ca_data,
        )

        project.run("up", "nothing-runs")

        def names(path):
            return sorted(
                item["metadata"]["name"] for item in cluster.api.get(path).json()["items"]
            )

        assert names("/apis/apps/v1/deployments") == ["control", "grafana"]
        assert names("/apis/apps/v1/daemonsets") == ["gateway-main", "log-shipper", "worker-main"]
        policies = names("/apis/networking.k8s.io/v1/networkpolicies")
        assert (len(policies), policies.count("deny-all")) == (11, 2)
        jobs = names("/apis/batch/v1/jobs")
        assert project.run("preview", "expect-no-changes", "nothing-runs")["steps"] == []

        project.append("platform/fireyard/model/limits.py", "# changed\n")
        project.run("up", "nothing-runs")
        assert len(set(names("/apis/batch/v1/jobs")) - set(jobs)) == len(jobs) == 2


def test_the_kubernetes_stack_settles_in_a_real_cluster_and_guards_its_data(
    tmp_path, tmp_path_factory
):
    with servers.kubernetes(tmp_path_factory.mktemp("kubernetes")) as cluster:
        cluster.create({"apiVersion": "v1", "kind": "Node", **node()}).raise_for_status()
        kind = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "provisioner": "a"}
        cluster.create(kind | {"metadata": {"name": "local"}}).raise_for_status()
        project = Project(tmp_path, "kubernetes", kubernetes_provider=kubernetes_provider())
        (tmp_path / "bin/kubectl").unlink()
        (tmp_path / "bin/kubectl").symlink_to(servers.kubectl())
        access = {
            "kubernetes:kubeconfig": kubeconfig(cluster, TOKEN),
            "kubernetes:context": "cluster",
        }
        project.edit_settings(lambda config: config.update(access))
        project.edit_settings(lambda config: config["fireyard:trial"].update(storageClass="local"))

        assert project.run("up", "nothing-runs")["steps"]
        assert project.run("up", "nothing-runs")["steps"] == []

        project.edit_settings(lambda config: config.update({"fireyard:masterKey": "12" * 32}))
        assert "encrypted with another key" in project.run("up", "nothing-runs", check=False)


@pytest.mark.parametrize("example", ["two_on_aws", "two_in_a_cluster"])
def test_another_program_can_make_two_of_each_component(tmp_path, example):
    nodes = [node(team, {f"{team}/host-group": "main"}) for team in ("evals", "agents")]
    project = Project(tmp_path, "dev", cluster={"nodes": nodes})
    project.edit_settings(
        lambda config: config.update({"images:platform": IMAGE, "images:trial": IMAGE})
    )
    program = str(REPOSITORY / f"examples/pulumi/{example}.py")

    assert len(project.run("up", program)["outputs"]) == 2

    kind = "Cluster" if example == "two_on_aws" else "ClusterRoleBinding"
    assert len(project.account.all(kind)) >= 2
    # The stand-in adds this ending to the id of a resource whose name is taken.
    for kind in ("Cluster", "LogGroup", "Document", "Parameter", "Namespace", "ClusterRole"):
        assert not [it.id for it in project.account.all(kind) if it.id.endswith("-2")]
    assert project.run("up", program)["steps"] == []


def test_a_rollback_leaves_controls_nodes_and_a_change_that_loses_data_is_refused(tmp_path):
    project = Project(tmp_path, "dev")
    project.edit_settings(
        lambda config: config.update({"fireyard:cluster": {"nodeRelease": "1.36.9-20270101"}})
    )
    project.run("up")

    project.edit_settings(lambda config: config.pop("fireyard:cluster"))
    assert ("NodeGroup", "control") not in project.changes()

    changes = {key: VARIANTS["governed"][key] for key in ("database", "bucket", "keys")}
    changes["cluster"] = {"version": "1.35", "nodeRelease": "1.35.1-20260101"}
    project.edit_settings(
        lambda config: config.update({f"fireyard:{k}": v for k, v in changes.items()})
    )
    refusal = project.run("up", check=False)
    for key in ("database.existing", "bucket.existing", "keys.dataArn", "cluster.version"):
        assert f"fireyard:{key}: " in refusal
    assert project.account.all("Instance")


def typed_project(folder, stack):
    if not shutil.which("pulumi-language-python", path=f"{pulumi_folder()}:{os.environ['PATH']}"):
        message = "`pulumi up` WAS NOT TYPED: this Pulumi has no pulumi-language-python."
        warnings.warn(message, stacklevel=1)
        pytest.skip(message)
    project = Project(folder, stack)
    del project.env["PYTHONPATH"]
    (folder / ".venv").symlink_to(sys.prefix)
    assert project.pulumi("stack", "init").returncode == 0
    return project


def test_typing_pulumi_up_for_the_kubernetes_stack(tmp_path):
    project = typed_project(tmp_path, "kubernetes")
    (tmp_path / "bin/aws").unlink()
    up = ("up", "--yes", "--policy-pack", "infra/policy")

    assert project.pulumi("config", "set", "--path", "control.replicas", "two").returncode == 0
    refused = project.pulumi(*up)
    assert project.pulumi("config", "set", "--path", "control.replicas", "3").returncode == 0
    done = project.pulumi(*up)

    assert "For example, control.replicas: 2" in refused.stdout
    assert "Traceback" not in refused.stdout
    assert done.returncode == 0, done.stdout + done.stderr
    assert "aws" not in project.pulumi("stack", "--show-urns").stdout
    assert project.pulumi("stack", "output", "apiKey").stdout.strip() == "[secret]"


def test_typing_pulumi_up_with_the_policy_pack(tmp_path):
    project = typed_project(tmp_path, "dev")
    templates = {"fireyard:templates": {"app": {"dockerfile": "hostimage/container/Dockerfile"}}}
    project.edit_settings(lambda config: config.update(templates))
    project.edit_settings(
        lambda config: config["fireyard:database"].update(caCertificates=COMPANY_CA)
    )
    up = ("up", "--yes", "--policy-pack", "infra/policy")

    done = project.pulumi(*up)

    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert "apiUrl" in done.stdout
    project.edit_settings(
        lambda config: config["fireyard:database"].update(instanceClass="db.m7g.xlarge")
    )
    project.fail("aws:rds/instance:Instance")
    assert project.pulumi(*up).returncode != 0
    project.fail(None)
    assert project.pulumi(*up).returncode == 0
    assert project.account.all("Instance")[0].inputs["instanceClass"] == "db.m7g.xlarge"
    source = tmp_path / "infra/aws/launch_templates.py"
    source.write_text(source.read_text().replace('hop_limit": 1', 'hop_limit": 2'))
    refused = project.pulumi(*up)
    assert (refused.returncode != 0, "metadata-is-out-of-reach-of-pods" in refused.stdout) == (
        True,
        True,
    )


def test_the_preview_script_lists_the_resources_and_says_that_it_is_a_stand_in():
    output = subprocess.check_output([REPOSITORY / "scripts/preview", "dev"], text=True)

    assert "STAND-IN" in output
    assert all(
        kind in output for kind in ("aws:eks:Cluster", "aws:imagebuilder:Image", "DaemonSet")
    )
