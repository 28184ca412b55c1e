"""Look-ups and checks of the AWS account, which run before any resource is declared."""

from collections.abc import Iterator

import pulumi_aws as aws

from infra.aws import database_cas
from infra.aws.account import Account
from infra.aws.preflight.changes import check_changes
from infra.aws.preflight.instances import (
    check_instance_types,
    check_quotas,
    describe_instance_types,
)
from infra.aws.preflight.network import check_network, find_cidrs, find_zones
from infra.aws.sign_in import check_sign_in
from infra.component import Scope
from infra.config.aws import AwsConfig
from infra.config.reader import ConfigError, find_problems


def inspect_account(scope: Scope, config: AwsConfig) -> Account:
    """Look up the account, or raise ConfigError if the account cannot run this deployment."""
    if problems := find_problems(config):
        raise ConfigError(problems)
    identity, region = aws.get_caller_identity(), aws.get_region().region
    deployer = aws.iam.get_session_context(arn=identity.arn).issuer_arn
    zones = find_zones(config.network)
    account = Account(
        scope=scope,
        id=identity.account_id,
        partition=identity.arn.split(":")[1],
        region=region,
        admin_arns=tuple(config.cluster.admin_arns or [deployer]),
        zones=zones,
        vpc_cidrs=find_cidrs(config.network),
        instance_specs=describe_instance_types(config, zones),
        iam=config.iam,
        keys=config.keys,
        tags={**(aws.get_default_tags().tags or {}), "fireyard-stack": scope.name},
        database_cas=config.database.ca_certificates or database_cas.download_rds_cas(region),
    )
    is_new = account.name not in aws.eks.get_clusters().names
    problems = [
        *_check_access(account, deployer),
        *_check_ebs_key(config),
        *_check_bucket(config, account),
        *check_instance_types(config, account),
        *check_network(config, account, is_new),
        *check_changes(config, account, is_new),
    ]
    if problems := problems or list(check_quotas(config, account)):
        raise ConfigError(problems)
    return account


def _check_access(account: Account, deployer: str) -> Iterator[str]:
    if deployer not in account.admin_arns:
        yield f"fireyard:cluster.adminArns: add {deployer}, which is deploying this stack."
    yield from check_sign_in(account.name, account.region, account.admin_arns)


def _check_ebs_key(config: AwsConfig) -> Iterator[str]:
    if config.keys.ebs_arn:
        return
    default = aws.ebs.get_default_kms_key().key_arn
    # AWS creates its own key at the first use, so that key may not exist yet.
    if (
        not default.endswith("alias/aws/ebs")
        and aws.kms.get_key(key_id=default).key_manager != "AWS"
    ):
        yield (
            f"fireyard:keys.ebsArn: the account encrypts disks with its own key, {default}. No "
            "node can launch unless the key's policy admits AWSServiceRoleForAutoScaling. Check "
            "that, and then name the key in this setting."
        )


def _check_bucket(config: AwsConfig, account: Account) -> Iterator[str]:
    if existing := config.bucket.existing:
        region = aws.s3.get_bucket(bucket=existing.name).bucket_region
        if region != account.region:
            yield (
                f"fireyard:bucket.existing.name: {existing.name} is in {region}. "
                f"Use a bucket in {account.region}."
            )
