"""After `pulumi up` fails, the next run does the work, or fails too."""

import re
import shutil

import pytest

from harness.platform import REPOSITORY
from harness.project import Project
from harness.release import extract_release
from stand_in.account import ACCOUNT, DEPLOYER

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

BAKE = "aws:imagebuilder/image:Image"
NODE_GROUP = "aws:eks/nodeGroup:NodeGroup"


def use_the_released_program(project):
    for name in ("infra", "hostimage"):
        shutil.rmtree(project.folder / name)  # Current packages would shadow released modules.
    extract_release(project.folder, "infra", "hostimage", "Pulumi.yaml")
    # The released program imports the released platform.
    extract_release(project.folder / "release", "platform")
    project.edit_settings(lambda config: config["fireyard:hostGroups"]["main"].update(minSize=1))
    project.env["PYTHONPATH"] = f"{project.folder / 'release/platform'}:{project.env['PYTHONPATH']}"


def use_the_current_program(project):
    shutil.rmtree(project.folder / "release")
    for name in ("infra", "hostimage"):
        shutil.rmtree(project.folder / name)
        shutil.copytree(REPOSITORY / name, project.folder / name)
    shutil.copy(REPOSITORY / "Pulumi.yaml", project.folder)


def test_the_first_run_succeeds_through_an_assumed_role(tmp_path):
    project = Project(tmp_path, "dev", cli_principal=f"arn:aws:iam::{ACCOUNT}:role/ci")
    assumed = {"aws:assumeRoles": [{"roleArn": DEPLOYER}]}
    project.edit_settings(lambda config: config.update(assumed))

    assert ("Job", "smoke") in project.changes()


def test_an_update_that_aws_refused_is_sent_again(tmp_path):
    project = Project(tmp_path, "dev")
    project.run("up")
    larger = {"fireyard:database": {"instanceClass": "db.m7g.xlarge"}}
    project.edit_settings(lambda config: config.update(larger))
    project.fail("aws:rds/instance:Instance")

    for _ in range(2):
        assert "it failed" in project.run("up", check=False)
    assert "no changes were expected" in project.run("preview", "expect-no-changes", check=False)
    project.fail(None)

    assert project.changes() == {("Instance", "fireyard")}
    assert project.account.all("Instance")[0].inputs["instanceClass"] == "db.m7g.xlarge"


@pytest.mark.parametrize("kind", [BAKE, NODE_GROUP])
def test_a_resource_whose_creation_failed_is_replaced(tmp_path, kind):
    project = Project(tmp_path, "dev", failing=kind)
    for _ in range(2):
        assert "it failed" in project.run("up", check=False)
    project.fail(None)

    assert ("Job", "smoke") in project.changes()

    made = project.account.all(kind.rpartition(":")[2])
    assert made
    assert "CREATE_FAILED" not in [resource.outputs.get("status") for resource in made]
    assert project.changes() == set()


def test_a_failed_resource_that_cannot_be_replaced_automatically_is_an_error(tmp_path):
    project = Project(tmp_path, "dev", failing=NODE_GROUP)
    use_the_released_program(project)
    assert "it failed" in project.run("up", check=False)
    use_the_current_program(project)
    project.fail(None)

    assert "pulumi up --replace 'urn:pulumi:dev::" in project.run("up", check=False)


def test_a_stack_of_the_released_program_keeps_its_resources(tmp_path):
    project = Project(tmp_path, "prod")
    use_the_released_program(project)
    # Its first run tries the cluster before the deployer's access entry works.
    assert "cluster is unreachable" in project.run("up", check=False)
    before = project.run("up")["outputs"]
    kinds = ("Instance", "Bucket", "Key", "Cluster", "Vpc", "Subnet", "Namespace", "SecretVersion")
    stateful = {(kind, it.name): it for kind in kinds for it in project.account.all(kind)}
    use_the_current_program(project)

    previewed, after = project.run("preview"), project.run("up")

    is_baked = re.compile("fireyard-prod-(host|container)-").match
    steps = [it for it in previewed["steps"] + after["steps"] if not is_baked(it["name"])]
    assert {step["op"] for step in steps} <= {"create", "update", "delete"}
    deleted = {(step["kind"], step["name"]) for step in steps if step["op"] == "delete"}
    assert {kind for kind, _ in deleted} == {
        *("Role", "PodIdentityAssociation"),  # Workers have no role.
        *("RolePolicy", "NetworkPolicy", "SecurityGroupIngressRule", "SecurityGroupEgressRule"),
        "Secret",
    }
    assert {name for kind, name in deleted if kind in ("Role", "Secret")} == {
        "fireyard-worker",
        "keys",
    }
    # The stand-in calls every change an update. AWS would replace these if their identity changed.
    may_change = {"allowMajorVersionUpgrade", "maintenanceWindow", "backupWindow"}
    for kind, was in stateful.items():
        now = project.account.find(was.kind, was.id)
        assert now.created_at == was.created_at
        assert {
            key for key in now.inputs if now.inputs[key] != was.inputs.get(key)
        } <= may_change, kind
    changed = {key for key in before if before[key] != after["outputs"][key]}
    assert changed == {"hostAmi", "image"}
