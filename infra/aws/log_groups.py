"""CloudWatch log groups."""

import pulumi_aws as aws

from infra.aws.account import Account
from infra.component import Component


def log_group(
    owner: Component, account: Account, name: str, path: str, days: int, protect: bool = False
) -> aws.cloudwatch.LogGroup:
    """Declare a log group that expires its events, under the customer's key if there is one."""
    return aws.cloudwatch.LogGroup(
        name,
        name=path,
        retention_in_days=days,
        kms_key_id=account.keys.logs_arn,
        opts=owner.child(protect=protect or None),
    )
