"""The job that deletes old AMIs and container images, against moto."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from functools import cache

import boto3
import httpx
import pytest
from botocore.exceptions import ClientError
from botocore.loaders import create_loader

from fireyard.control.cloud.expire_images import ExpirySettings, expire_images
from fireyard.control.cloud.provider import CloudError
from harness.autoscaling import mock_aws

SETTINGS = ExpirySettings(
    ami_name_prefix="fireyard-dev-host-", image_repository="dev", keep_images=2, keep_image_days=30
)


def days_ago(days):
    return datetime.now(UTC) - timedelta(days=days)


class Account:
    """Moto cannot age an image or record a use, so `session` adds both to moto's replies."""

    def __init__(self):
        self.session, self._extra_fields = boto3.Session(), {}
        self.ec2, self.ecr, self.ssm = map(self.session.client, ("ec2", "ecr", "ssm"))
        self.session.events.register("after-call.*.DescribeImages", self._add_fields)
        self.ecr.create_repository(repositoryName="dev")
        self._builder = self.launch("ami-12345678")
        self.record("other/image", "repository@sha256:unrelated")

    def launch(self, ami):
        launched = self.ec2.run_instances(ImageId=ami, MinCount=1, MaxCount=1)
        return launched["Instances"][0]["InstanceId"]

    def record(self, name, value):
        self.ssm.put_parameter(Name=f"/fireyard/releases/{name}", Value=value, Type="String")

    def bake(self, age, stack="dev", **fields):
        name = f"fireyard-{stack}-host-{len(self._extra_fields)}"
        ami = self.ec2.create_image(InstanceId=self._builder, Name=name)["ImageId"]
        self.ec2.create_tags(Resources=[ami], Tags=[{"Key": "fireyard-stack", "Value": stack}])
        self._extra_fields[ami] = {"CreationDate": f"{days_ago(age):%FT%T}.000Z"} | fields
        return ami

    def push(self, age, **fields):
        tag = f"build-{len(self._extra_fields)}"
        manifest = {
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "layers": [{"digest": f"sha256:{tag}", "size": 1}],
        }
        pushed = self.ecr.put_image(
            repositoryName="dev", imageManifest=json.dumps(manifest), imageTag=tag
        )
        digest = pushed["image"]["imageId"]["imageDigest"]
        self._extra_fields[digest] = {"imagePushedAt": days_ago(age)} | fields
        return digest

    def deny(self, call):
        def refuse(**_):
            raise ClientError({"Error": {"Code": "AccessDenied", "Message": "No."}}, call)

        self.session.events.register(f"before-call.{call}", refuse)

    def expire(self):
        expire_images(self.session, SETTINGS, datetime.now(UTC))

    def deleted(self):
        amis = self.ec2.describe_images(Owners=["self"])["Images"]
        images = self.ecr.describe_images(repositoryName="dev")["imageDetails"]
        left = {it.get("ImageId") or it["imageDigest"] for it in amis + images}
        return self._extra_fields.keys() - left

    def snapshots(self):
        return {it["SnapshotId"] for it in self.ec2.describe_snapshots()["Snapshots"]}

    def _add_fields(self, parsed, **_):
        for image in parsed.get("Images", []) + parsed.get("imageDetails", []):
            image |= self._extra_fields[image.get("ImageId") or image["imageDigest"]]


@pytest.fixture(scope="module")
def moto_url(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, mock_aws(tmp_path_factory.mktemp("aws")) as aws:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setattr("botocore.session.create_loader", cache(create_loader))
        for name, value in aws.environment.items():
            patch.setenv(name, value.replace(aws.url, aws.moto_url))
        yield aws.moto_url


@pytest.fixture
def account(moto_url):
    httpx.post(f"{moto_url}/moto-api/reset", trust_env=False).raise_for_status()
    return Account()


def test_the_newest_images_of_each_kind_are_kept_however_old(account):
    amis = [account.bake(age) for age in (200, 400, 100, 300)]
    images = [account.push(age) for age in (700, 500, 600)]
    doomed = account.ec2.describe_images(ImageIds=[amis[1], amis[3]])["Images"]
    before = account.snapshots()

    account.expire()

    assert account.deleted() == {amis[1], amis[3], images[0]}
    assert before - account.snapshots() == {
        ami["BlockDeviceMappings"][0]["Ebs"]["SnapshotId"] for ami in doomed
    }


def test_an_ami_is_kept_if_young_in_use_or_another_stacks(account):
    for age in (1, 2, 29):
        account.bake(age)
    account.record("prod/host-ami", account.bake(90))
    account.launch(account.bake(90))
    account.ec2.stop_instances(InstanceIds=[account.launch(account.bake(90))])
    account.bake(90, LastLaunchedTime=f"{days_ago(29):%FT%TZ}")
    account.bake(90, DeregistrationProtection="enabled-without-cooldown")
    for stack in ("prod", "dev-host-2"):
        account.bake(90, stack)
    unused = account.bake(90, LastLaunchedTime=f"{days_ago(31):%FT%TZ}")
    account.ec2.terminate_instances(InstanceIds=[account.launch(unused)])

    account.expire()

    assert account.deleted() == {unused}


def test_a_container_image_is_kept_if_young_pinned_or_pulled(account):
    for age in (1, 2, 29):
        account.push(age)
    for number in range(12):  # The pin must be on a later page.
        account.record(f"stack-{number}/image", "repository@sha256:unrelated")
    account.record("prod/image", f"registry.test/dev@{account.push(90)}")
    account.push(90, imageTags=["stable"])
    account.record("staging/image", "registry.test/dev:stable")
    account.push(90, lastRecordedPullTime=days_ago(29))
    unused = account.push(90, lastRecordedPullTime=days_ago(31))

    account.expire()

    assert account.deleted() == {unused}


@pytest.mark.parametrize(
    "call",
    [
        "ssm.GetParametersByPath",
        "ec2.DescribeImages",
        "ec2.DescribeInstances",
        "ecr.DescribeImages",
    ],
)
def test_nothing_is_deleted_if_a_look_up_fails(account, call):
    for age in (100, 200, 300):
        account.bake(age)
        account.push(age)
    account.deny(call)

    with pytest.raises(CloudError, match=f"No image was deleted. {call.partition('.')[2]}"):
        account.expire()

    assert account.deleted() == set()


def test_a_failed_deletion_is_reported_and_does_not_stop_the_others(account):
    *_, (ami, image) = [(account.bake(age), account.push(age)) for age in (100, 200, 300)]
    account.deny("ec2.DeleteSnapshot")

    with pytest.raises(CloudError, match=f"Could not delete {ami}. DeleteSnapshot of snap-"):
        account.expire()

    assert image in account.deleted()


def test_the_command_fails_if_no_stack_has_recorded_a_release(account):
    def run():
        env = {"FIREYARD_AMI_NAME_PREFIX": "fireyard-dev-host-", "FIREYARD_IMAGE_REPOSITORY": "dev"}
        command = [sys.executable, "-m", "fireyard.control.cloud.expire_images"]
        return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)

    account.bake(0)
    passed = run()
    account.ssm.delete_parameter(Name="/fireyard/releases/other/image")
    failed = run()

    assert (passed.returncode, failed.returncode) == (0, 1)
    assert "checked 1 AMIs and 0 container images" in passed.stdout + passed.stderr
    assert "No image was deleted. There is no SSM parameter" in failed.stderr
