"""The stand-in accepts anything, so validity comes from the provider that pulumi-aws wraps."""

import gzip
import json
from dataclasses import replace
from importlib.resources import files

import parliament
import pytest

from harness.stacks import EVERY_SHAPE, declare, shape
from harness.terraform import Terraform
from stand_in import account


@pytest.fixture(scope="module")
def terraform(tmp_path_factory):
    return Terraform(tmp_path_factory.mktemp("terraform"))


@pytest.mark.parametrize(
    "shapes", [["prod"], pytest.param(EVERY_SHAPE, marks=pytest.mark.slow)], ids=["prod", "all"]
)
def test_terraforms_provider_accepts_every_resource(terraform, shapes):
    paging = declare("dev", {"monitoring": {"pageTo": ["https://a.example/1", "a@example.com"]}})
    resources = [
        # Terraform has its own name for this service.
        replace(r, type=r.type.replace("aws:amp/", "aws:prometheus/"))
        for stack in (*map(shape, shapes), paging)
        for r in stack.resources
        if r.type.startswith("aws:")
    ]

    assert len(resources) > 50 * len(shapes)
    assert terraform.validate(resources) == []


def test_that_check_catches_wrong_values_and_missing_or_unknown_arguments(terraform):
    template, listener, group = (
        shape("dev").all(kind)[0] for kind in ("LaunchTemplate", "Listener", "Group")
    )
    broken = [
        replace(template, inputs=template.inputs | {"metadataOptions": {"httpTokens": "always"}}),
        replace(listener, inputs=listener.inputs | {"sslPolicee": "x"}),
        replace(
            group, inputs={key: value for key, value in group.inputs.items() if key != "maxSize"}
        ),
    ]

    findings = "\n".join(terraform.validate(broken))

    assert all(word in findings for word in ("always", "ssl_policee", "max_size"))


def lint(resource):
    policy = json.loads(resource.inputs.get("policy") or resource.inputs["assumeRolePolicy"])
    if resource.kind in ("Role", "RepositoryPolicy"):
        # These name no resource, because they apply to the one that holds them.
        policy["Statement"] = [
            s
            | {
                "Resource": resource.outputs["arn"]
                if resource.kind == "Role"
                else f"arn:aws:ecr:us-east-1:{account.ACCOUNT}:repository/r"
            }
            for s in policy["Statement"]
        ]
    return [
        f"{resource.name}: {found}"
        for found in parliament.analyze_policy_string(json.dumps(policy)).findings
    ]


def test_every_iam_policy_passes_the_linter():
    kinds = ("Role", "RolePolicy", "BucketPolicy", "RepositoryPolicy", "TopicPolicy")
    policies = [
        policy
        for name in ("prod", "public", "governed")
        for kind in kinds
        for policy in shape(name).all(kind)
    ]
    misspelt = shape("prod").one("RolePolicy", "control-permissions")
    misspelt = replace(
        misspelt, inputs={"policy": misspelt.inputs["policy"].replace("GetObject", "GetObjet")}
    )

    assert {policy.kind for policy in policies} == set(kinds)
    assert [finding for policy in policies for finding in lint(policy)] == []
    assert lint(misspelt)


def test_the_stand_in_describes_instance_types_as_aws_does():
    real = json.loads(
        gzip.decompress((files("moto.ec2") / "resources/instance_types.json.gz").read_bytes())
    )

    for name in account.INSTANCE_TYPES:
        features = real[name]["ProcessorInfo"].get("SupportedFeatures", [])
        assert account.describe_instance_type(name) == {
            "defaultVcpus": real[name]["VCpuInfo"]["DefaultVCpus"],
            "memorySize": real[name]["MemoryInfo"]["SizeInMiB"],
            "bareMetal": real[name]["BareMetal"],
            "instanceStorageSupported": real[name]["InstanceStorageSupported"],
            "supportedArchitectures": real[name]["ProcessorInfo"]["SupportedArchitectures"],
            "supportedCpuFeatures": [f for f in features if f == "nested-virtualization"],
        }
