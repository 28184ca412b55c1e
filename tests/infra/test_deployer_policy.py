"""The deployer's policies cover what the stacks declare. Only AWS can show that they suffice."""

import ast
import json
from collections import defaultdict
from fnmatch import fnmatchcase

import parliament
import pytest

from harness.platform import REPOSITORY
from harness.stacks import BOUNDARY, EVERY_SHAPE, KEY, STACKS, shape
from infra.deployer.__main__ import main
from infra.deployer.policies import TABLE
from stand_in.account import ACCOUNT, DEPLOYER

IAM = f"arn:aws:iam::{ACCOUNT}"
GOVERNED = f"--boundary {BOUNDARY} --role-path /platform/"
EVERY_OPTION = (
    f"{GOVERNED} --key {KEY}0 --key {KEY}1 --key {KEY}2 --hosted-zone Z123 --hosted-zone Z456 "
    f"--vpc vpc-1 --bucket company --database-security-group sg-1 --state-bucket state "
    f"--state-key {KEY}4"
)
# For each kind: an action that deletes or changes it, and its ARN in the form that AWS documents.
# The stand-in's own ARNs are invented. Placeholders are the resource's outputs.
REQUESTS = {
    "AccessEntry": "eks:DeleteAccessEntry access-entry/{clusterName}/role/1/a/1",
    "AccessPolicyAssociation": "eks:AssociateAccessPolicy access-entry/{clusterName}/role/1/a/1",
    "Addon": "eks:DeleteAddon addon/{clusterName}/{addonName}/1",
    "AlertManagerDefinition": "aps:PutAlertManagerDefinition workspace/{workspaceId}",
    "AmiLaunchPermission": "ec2:ModifyImageAttribute arn:aws:ec2:us-east-1::image/{imageId}",
    "Attachment": "autoscaling:AttachLoadBalancerTargetGroups "
    "autoScalingGroup:1:autoScalingGroupName/{autoscalingGroupName}",
    "Bucket": "s3:DeleteBucket {bucket}",
    "BucketLifecycleConfiguration": "s3:PutLifecycleConfiguration {bucket}",
    "BucketObjectv2": "s3:PutObject {bucket}/{key}",
    "BucketPolicy": "s3:PutBucketPolicy {bucket}",
    "BucketPublicAccessBlock": "s3:PutBucketPublicAccessBlock {bucket}",
    "BucketServerSideEncryptionConfiguration": "s3:PutEncryptionConfiguration {bucket}",
    "BucketVersioning": "s3:PutBucketVersioning {bucket}",
    "Certificate": "acm:DeleteCertificate certificate/1",
    "CertificateValidation": "acm:DescribeCertificate certificate/1",
    "Cluster": "eks:DeleteCluster cluster/{name}",
    "Component": "imagebuilder:DeleteComponent component/{name}/{version}/1",
    "ContainerRecipe": "imagebuilder:DeleteContainerRecipe {arn}",
    "DistributionConfiguration": "imagebuilder:DeleteDistributionConfiguration {arn}",
    "Document": "ssm:DeleteDocument document/{name}",
    "Eip": "ec2:ReleaseAddress elastic-ip/1",
    "Group": "autoscaling:DeleteAutoScalingGroup autoScalingGroup:1:autoScalingGroupName/{name}",
    "Image": "imagebuilder:DeleteImage {arn}",
    "ImageRecipe": "imagebuilder:DeleteImageRecipe {arn}",
    "InfrastructureConfiguration": "imagebuilder:DeleteInfrastructureConfiguration {arn}",
    "Instance": "rds:DeleteDBInstance db:{identifierPrefix}1",
    "InstanceProfile": "iam:DeleteInstanceProfile instance-profile/{name}",
    "InternetGateway": "ec2:DeleteInternetGateway internet-gateway/1",
    "Key": "kms:ScheduleKeyDeletion key/1",
    "LaunchTemplate": "ec2:DeleteLaunchTemplate launch-template/1",
    "LifecycleHook": "autoscaling:PutLifecycleHook "
    "autoScalingGroup:1:autoScalingGroupName/{autoscalingGroupName}",
    "Listener": "elasticloadbalancing:DeleteListener listener/app/{balancer}/1/2",
    "ListenerCertificate": "elasticloadbalancing:AddListenerCertificates "
    "listener/app/{balancer}/1/2",
    "ListenerRule": "elasticloadbalancing:DeleteRule listener-rule/app/{balancer}/1/2/3",
    "LoadBalancer": "elasticloadbalancing:DeleteLoadBalancer loadbalancer/{arnSuffix}",
    "LogGroup": "logs:DeleteLogGroup log-group:{name}:log-stream:",
    "MetricAlarm": "cloudwatch:DeleteAlarms alarm:{name}",
    "NatGateway": "ec2:DeleteNatGateway natgateway/1",
    "NodeGroup": "eks:DeleteNodegroup nodegroup/{clusterName}/{name}/1",
    "Parameter": "ssm:DeleteParameter parameter{name}",
    "PodIdentityAssociation": "eks:DeletePodIdentityAssociation "
    "podidentityassociation/{clusterName}/1",
    "Record": "route53:ChangeResourceRecordSets hostedzone/{zoneId}",
    "Repository": "ecr:CreateRepository repository/{name}",
    "RepositoryPolicy": "ecr:SetRepositoryPolicy repository/{repository}",
    "Role": "iam:CreateRole role{path}{name}",
    "RolePolicy": "iam:PutRolePolicy role{path}{role}",
    "RolePolicyAttachment": "iam:AttachRolePolicy role{path}{role}",
    "Route": "ec2:DeleteRoute route-table/1",
    "RouteTable": "ec2:DeleteRouteTable route-table/1",
    "RouteTableAssociation": "ec2:AssociateRouteTable subnet/{subnetId}",
    "RuleGroupNamespace": "aps:PutRuleGroupsNamespace rulegroupsnamespace/{workspaceId}/{name}",
    "Scraper": "aps:DeleteScraper scraper/1",
    "Secret": "secretsmanager:DeleteSecret {arn}",
    "SecretVersion": "secretsmanager:PutSecretValue secret:{secretId}-AbCdEf",
    "SecurityGroup": "ec2:DeleteSecurityGroup security-group/1",
    "SecurityGroupEgressRule": "ec2:RevokeSecurityGroupEgress security-group/{securityGroupId}",
    "SecurityGroupIngressRule": "ec2:RevokeSecurityGroupIngress security-group/{securityGroupId}",
    "Subnet": "ec2:DeleteSubnet subnet/1",
    "SubnetGroup": "rds:DeleteDBSubnetGroup subgrp:{name}",
    "TargetGroup": "elasticloadbalancing:DeleteTargetGroup {arnSuffix}",
    "Topic": "sns:DeleteTopic {arn}",
    "TopicPolicy": "sns:SetTopicAttributes {arn}",
    "TopicSubscription": "sns:Subscribe {topic}",
    "Vpc": "ec2:DeleteVpc vpc/1",
    "VpcEndpoint": "ec2:DeleteVpcEndpoints vpc-endpoint/1",
    "Workspace": "aps:DeleteWorkspace {arn}",
    "WorkspaceConfiguration": "aps:UpdateWorkspaceConfiguration workspace/{workspaceId}",
}
TAG = "aws:ResourceTag/fireyard-stack"


@pytest.fixture
def generate(capsys):
    def run(options="", stack="dev"):
        main(f"--account {ACCOUNT} --region us-east-1 --stack {stack} {options}".split())
        return json.loads(capsys.readouterr().out)

    return run


def statements_of(policies, prefix=""):
    return [s for name, it in policies.items() if name.startswith(prefix) for s in it["Statement"]]


def holds(operator, actual, expected):
    if operator == "Null":
        return (actual is None) == (expected == "true")
    options = [expected] if isinstance(expected, str) else expected
    is_equal = actual is not None and any(fnmatchcase(actual, it) for it in options)
    return is_equal != (operator == "StringNotEquals")


def is_allowed(policies, request, context):
    """Evaluate a request as IAM does: some statement must allow it, and none may deny it."""
    action, arn = request.split()
    service = action.partition(":")[0]
    if not arn.startswith("arn:"):
        places = {"iam": f":{ACCOUNT}", "s3": ":", "route53": ":"}
        arn = f"arn:aws:{service}:{places.get(service, f'us-east-1:{ACCOUNT}')}:{arn}"
    effects = {
        statement["Effect"]
        for statement in statements_of(policies)
        if {action, "*"} & set(statement["Action"])
        and any(fnmatchcase(arn, it) for it in statement.get("Resource", ["*"]))
        and not any(fnmatchcase(arn, it) for it in statement.get("NotResource", []))
        and all(
            holds(operator, context.get(key), expected)
            for operator, tests in statement.get("Condition", {}).items()
            for key, expected in tests.items()
        )
    }
    return effects == {"Allow"}


def aws_resources(name):
    return [it for it in shape(name).resources if it.type.startswith("aws:")]


def denied_in(name, policies, stack):
    """Return the requests for a shape's resources that the policies do not allow."""
    role = shape(name).all("Role")[0].inputs
    shared = {
        "path": role.get("path", "/"),
        "balancer": shape(name).all("LoadBalancer")[0].outputs["name"],
    }
    context = {
        TAG: stack,
        "aws:ResourceTag/eks:cluster-name": f"fireyard-{stack}",
        "iam:PermissionsBoundary": role.get("permissionsBoundary"),
    }
    requests = {
        (REQUESTS[it.kind].format_map(shared | it.outputs), it.inputs.get("policyArn"))
        for it in aws_resources(name)
    }
    return [
        request
        for request, policy in requests
        if not is_allowed(policies, request, context | {"iam:PolicyARN": policy})
    ]


def test_the_table_has_exactly_the_resource_types_that_the_stacks_declare():
    declared = {it.type for name in EVERY_SHAPE for it in aws_resources(name)}

    assert declared == set(TABLE["resources"]), "update infra/deployer/permissions.yaml"


def test_the_table_has_exactly_the_look_ups_that_the_program_makes():
    names = {
        ast.unparse(node)
        for path in (REPOSITORY / "infra").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr.startswith("get_")
    }
    made = {it[4:].removesuffix("_output") for it in names if it.startswith("aws.")}

    assert made == set(TABLE["look-ups"]), "update infra/deployer/permissions.yaml"


@pytest.mark.parametrize("name", EVERY_SHAPE)
def test_the_deployer_may_manage_every_declared_resource(generate, name):
    stack = name if name in STACKS else "staging"
    options = {"governed": GOVERNED, "public": "--hosted-zone Z123 --hosted-zone Z456"}

    assert denied_in(name, generate(options.get(name, ""), stack), stack) == []


def test_that_check_fails_when_an_entry_is_removed(generate, monkeypatch):
    monkeypatch.delitem(TABLE["resources"], "aws:ssm/document:Document")

    assert denied_in("dev", generate(), "dev") == ["ssm:DeleteDocument document/fireyard-dev-shell"]


@pytest.mark.parametrize(
    ("request_", "context"),
    [
        (f"iam:PutRolePolicy {DEPLOYER}", {}),
        ("iam:PassRole role/admin", {"iam:PassedToService": "ec2.amazonaws.com"}),
        ("iam:PassRole role/fireyard-host-1", {"iam:PassedToService": "lambda.amazonaws.com"}),
        (
            "iam:AttachRolePolicy role/fireyard-host-1",
            {"iam:PolicyARN": "arn:aws:iam::aws:policy/AdministratorAccess"},
        ),
        ("iam:DeleteRole role/fireyard-host-1", {TAG: "prod"}),
        ("s3:DeleteBucket payroll", {}),
        ("s3:GetObject fireyard-objects-1/snapshot", {}),
        ("secretsmanager:GetSecretValue secret:payroll-AbCdEf", {}),
        ("secretsmanager:GetSecretValue secret:rds!db-1-AbCdEf", {}),
        ("secretsmanager:GetSecretValue secret:fireyard-operator-key-1-AbCdEf", {TAG: "prod"}),
        ("ec2:DeleteVpc vpc/1", {}),
        ("ec2:CreateTags vpc/1", {"aws:RequestTag/fireyard-stack": "dev"}),
        (f"ec2:DeleteVpc arn:aws:ec2:eu-west-1:{ACCOUNT}:vpc/1", {TAG: "dev"}),
        ("eks:DeleteCluster cluster/fireyard-prod", {}),
        ("kms:ScheduleKeyDeletion key/1", {}),
        ("route53:ChangeResourceRecordSets hostedzone/Z123", {}),
    ],
)
def test_foreign_resources_are_denied(generate, request_, context):
    assert not is_allowed(generate(), request_, context)


def test_a_stack_may_launch_the_ami_of_another_stack(generate):
    template = f"arn:aws:ec2:us-east-1:{ACCOUNT}:launch-template/1"
    launch = "ec2:RunInstances arn:aws:ec2:us-east-1::image/ami-1"

    assert is_allowed(generate(), launch, {TAG: "staging", "ec2:LaunchTemplate": template})


@pytest.mark.parametrize("action", ["CreateRole", "PutRolePolicy", "PutRolePermissionsBoundary"])
def test_a_boundary_is_required_once_it_is_given(generate, action):
    policies, request = generate(GOVERNED), f"iam:{action} role/platform/fireyard-host-1"

    assert is_allowed(policies, request, {"iam:PermissionsBoundary": BOUNDARY})
    assert not is_allowed(policies, request, {"iam:PermissionsBoundary": f"{IAM}:policy/other"})
    assert not is_allowed(policies, request, {})


def test_no_allowed_action_is_a_wildcard_and_the_read_policies_only_read(generate):
    def actions(prefix):
        found = statements_of(generate(EVERY_OPTION), prefix)
        return {it for s in found if s["Effect"] == "Allow" for it in s["Action"]}

    verbs = ("Describe", "Get", "List", "Decrypt")
    assert [it for it in actions("") if "*" in it] == []
    assert [it for it in actions("read") if not it.partition(":")[2].startswith(verbs)] == []


def test_the_policies_fit_on_one_role(generate):
    policies = generate(EVERY_OPTION, stack="a-stack-with-a-long-name")

    assert len(policies) <= 10
    assert max(len("".join(json.dumps(it).split())) for it in policies.values()) <= 6144


def lint(statements):
    policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
    return parliament.analyze_policy_string(policy).findings


def test_the_linter_knows_every_action_and_condition(generate):
    expected = {
        "RESOURCE_MISMATCH",  # The next test checks this across statements.
        "RESOURCE_POLICY_PRIVILEGE_ESCALATION",  # The deployer sets its own buckets' policies.
    }
    statements = statements_of(generate(EVERY_OPTION))

    findings = [found for it in statements for found in lint([it]) if found.issue not in expected]

    # These two actions are newer than the linter's data.
    assert sorted(found.detail for found in findings) == [
        "Unknown action aps:DescribeWorkspaceConfiguration",
        "Unknown action aps:UpdateWorkspaceConfiguration",
    ]


def test_every_action_is_allowed_on_every_type_of_resource_that_it_requires(generate):
    arns = defaultdict(list)
    for statement in statements_of(generate(EVERY_OPTION)):
        for action in statement["Action"] if statement["Effect"] == "Allow" else []:
            arns[action] += statement["Resource"]

    missing = [
        mismatch
        for action, allowed in arns.items()
        for found in lint([{"Effect": "Allow", "Action": action, "Resource": allowed}])
        if found.issue == "RESOURCE_MISMATCH"
        for mismatch in found.detail
        # The linter demands a network load balancer's ARN as well as an application's.
        if "/net/" not in mismatch["required_format"]
    ]

    assert missing == []


@pytest.mark.parametrize("options", ["--bucket *", "--role-path platform", "--stack prod"])
def test_a_wildcard_a_malformed_value_or_a_second_stack_is_an_error(generate, capsys, options):
    with pytest.raises(SystemExit):
        generate(options)

    assert options.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_policies_are_written_only_to_an_empty_folder(generate, tmp_path):
    printed = generate()
    arguments = f"--account {ACCOUNT} --region us-east-1 --stack dev --out {tmp_path}".split()

    main(arguments)

    assert {it.stem: json.loads(it.read_text()) for it in tmp_path.iterdir()} == printed
    with pytest.raises(SystemExit):
        main(arguments)
