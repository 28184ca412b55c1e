"""Each app's IAM permissions. A test checks every AWS call of the platform against them."""

from collections.abc import Iterable

import pulumi

from infra.aws.account import Account
from infra.aws.data import Data
from infra.aws.iam import Statement, allow
from infra.config.aws import AwsMonitoringConfig
from infra.monitoring.metrics import Metrics


def secrets_prefix(account: Account) -> str:
    """Return the Secrets Manager prefix under which each organisation has a folder of secrets."""
    return f"fireyard/{account.scope.name}"


def _fleet_statements(
    account: Account, scaling_groups: Iterable[pulumi.Output[str]]
) -> list[Statement]:
    read_actions = [
        "autoscaling:DescribeAutoScalingGroups",
        "autoscaling:DescribeScalingActivities",
        "ec2:DescribeInstanceStatus",
        "ec2:DescribeInstances",
        "ec2:DescribeSpotInstanceRequests",
    ]
    write_actions = [
        "autoscaling:CompleteLifecycleAction",
        "autoscaling:RecordLifecycleActionHeartbeat",
        "autoscaling:SetDesiredCapacity",
        "autoscaling:TerminateInstanceInAutoScalingGroup",
    ]
    groups = f"arn:{account.partition}:autoscaling:{account.region}:{account.id}:autoScalingGroup"
    arns = [
        pulumi.Output.concat(groups, ":*:autoScalingGroupName/", name) for name in scaling_groups
    ]
    return [
        # IAM cannot restrict these actions to particular resources.
        allow(
            read_actions, "*", Condition={"StringEquals": {"aws:RequestedRegion": account.region}}
        ),
        allow(write_actions, arns),
    ]


def monitoring_statements(
    config: AwsMonitoringConfig, data: Data, metrics: Metrics | None
) -> dict[str, list[Statement]]:
    """Return the IAM statements of the log shipper and Grafana, for whichever is enabled."""
    statements = {}
    if config.ship_logs:
        streams = pulumi.Output.concat(data.logs.arn, ":log-stream:*")
        statements["log-shipper"] = [allow(["logs:CreateLogStream", "logs:PutLogEvents"], streams)]
    if metrics and config.grafana:
        query = ["aps:GetLabels", "aps:GetMetricMetadata", "aps:GetSeries", "aps:QueryMetrics"]
        statements["grafana"] = [allow(query, metrics.workspace.arn)]
    return statements


def statements_by_app(
    data: Data, account: Account, scaling_groups: Iterable[pulumi.Output[str]]
) -> dict[str, list[Statement]]:
    """Return the IAM statements of the control plane and the migration job.

    Workers have no role. They reach the bucket through links that the control plane signs.
    """

    def use_key(key_arn: pulumi.Input[str] | None, service: str, *actions: str) -> list[Statement]:
        via_service = {"kms:ViaService": f"{service}.{account.region}.amazonaws.com"}
        condition = {"StringEquals": via_service}
        return [] if key_arn is None else [allow(actions, key_arn, Condition=condition)]

    def read_secret(arn: pulumi.Input[str], key_arn: pulumi.Input[str] | None) -> list[Statement]:
        read = allow(["secretsmanager:GetSecretValue"], arn)
        return [read, *use_key(key_arn, "secretsmanager", "kms:Decrypt")]

    # The last four hold what release 0.1.0 stored.
    packs, uploads, templates, snapshots, boot_snapshots, volumes = (
        pulumi.Output.concat(data.bucket_arn, f"/{kind}/*")
        for kind in ("packs", "uploads", "templates", "snapshots", "bases", "volumes")
    )
    whole_objects = [templates, snapshots, boot_snapshots, volumes]
    read_and_write = ["s3:AbortMultipartUpload", "s3:GetObject", "s3:PutObject"]
    use_bucket = [
        # This also makes S3 report a missing object as missing, and not as access denied.
        allow(["s3:ListBucket"], data.bucket_arn),
        *use_key(data.bucket_key_arn, "s3", "kms:Decrypt", "kms:GenerateDataKey"),
    ]
    # The same key encrypts the database and the bucket, which use other encryption contexts.
    has_fireyard_context = {"StringLike": {"kms:EncryptionContext:fireyard": "*"}}
    secrets = f"arn:{account.partition}:secretsmanager:{account.region}:{account.id}:secret"
    return {
        "control": [
            *read_secret(data.control_login.arn, data.key_arn),
            allow(
                ["kms:Decrypt", "kms:GenerateDataKey"], data.key_arn, Condition=has_fireyard_context
            ),
            allow(["secretsmanager:GetSecretValue"], f"{secrets}:{secrets_prefix(account)}/*"),
            allow([*read_and_write, "s3:DeleteObject"], [packs, uploads]),
            allow(["s3:DeleteObject", "s3:GetObject"], whole_objects),
            *use_bucket,
            *_fleet_statements(account, scaling_groups),
        ],
        "migrate": [
            *read_secret(data.database.owner_secret_arn, data.database.owner_secret_key_arn),
            allow(read_and_write, [packs, templates]),
            *use_bucket,
        ],
    }
