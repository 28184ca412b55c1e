"""The stack's durable state: its encryption key, database, bucket, logs and first passwords."""

import json
import secrets
from dataclasses import dataclass

import pulumi
import pulumi_aws as aws

from fireyard.model.ids import new_api_key
from infra.aws.account import Account
from infra.aws.buckets import keep_versions, private_bucket
from infra.aws.database import add_database, use_database
from infra.aws.log_groups import log_group
from infra.aws.network import Network
from infra.component import Component
from infra.config.aws import AwsConfig


@dataclass(frozen=True)
class StoredSecret:
    """A secret in Secrets Manager, and its value."""

    arn: pulumi.Output[str]
    value: pulumi.Output[str]


class Data(Component):
    """The resources that hold data. A production stack protects them from deletion."""

    bucket_name: pulumi.Input[str]
    bucket_key_arn: pulumi.Input[str] | None

    def __init__(self, config: AwsConfig, account: Account, network: Network) -> None:
        super().__init__(account.scope, "data")
        self._is_production = is_production = config.production
        self.key_arn = pulumi.Output.from_input(config.keys.data_arn or self._add_key(account))

        if existing := config.bucket.existing:
            self.bucket_name, self.bucket_key_arn = existing.name, existing.key_arn
        else:
            bucket = private_bucket(self, "objects", self.key_arn, is_production)
            keep_versions(self, "objects", bucket, config.bucket.version_days)
            self.bucket_name, self.bucket_key_arn = bucket.bucket, self.key_arn
        self.bucket_arn = pulumi.Output.concat(f"arn:{account.partition}:s3:::", self.bucket_name)

        self.database = (
            use_database(self, config.database.existing)
            if config.database.existing
            else add_database(self, config, network, self.key_arn)
        )
        login = {"username": self.database.control_role, "password": secrets.token_hex(32)}
        self.control_login = self.add_secret("control-database", json.dumps(login))

        path, days = f"/fireyard/{account.scope.name}", config.monitoring.log_days
        self.logs = log_group(self, account, "programs", path, days, is_production)
        self.operator_key = self.add_secret("operator-key", new_api_key(), is_production).value
        self.smoke_key = self.add_secret("smoke-key", new_api_key(), is_production).value
        self.register_outputs({})

    def _add_key(self, account: Account) -> pulumi.Output[str]:
        return aws.kms.Key(
            "fireyard",
            description=f"Fireyard {account.scope.name}: database, objects and secrets",
            enable_key_rotation=True,
            deletion_window_in_days=30 if self._is_production else 7,
            opts=self.child(protect=self._is_production),
        ).arn

    def add_secret(self, name: str, value: str, protect: bool = False) -> StoredSecret:
        """Store a random value in Secrets Manager, and return what is stored there."""
        secret = aws.secretsmanager.Secret(
            f"fireyard-{name}",
            kms_key_id=self.key_arn,
            recovery_window_in_days=30 if self._is_production else 0,
            opts=self.child(protect=protect),
        )
        # Every run generates a new value. Ignoring changes keeps the value of the first run.
        version = aws.secretsmanager.SecretVersion(
            name,
            secret_id=secret.id,
            secret_string=pulumi.Output.secret(value),
            opts=self.child(ignore_changes=["secretString"], protect=protect),
        )
        return StoredSecret(secret.arn, pulumi.Output.secret(version.secret_string.apply(str)))
