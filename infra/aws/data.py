"""The stack's durable state: its encryption key, database, bucket, logs and first API keys."""

import pulumi
import pulumi_aws as aws

from fireyard.model.ids import new_api_key
from infra.aws.buckets import private_bucket
from infra.aws.firewall import Firewall
from infra.aws.network import Network
from infra.component import Component
from infra.config.schema import DatabaseConfig, StackConfig
from infra.pins import PINS

_DATABASE = _USER = "fireyard"


class Data(Component):
    """The resources that hold data. A production stack protects them from deletion."""

    def __init__(self, config: StackConfig, network: Network) -> None:
        super().__init__("data")
        self._is_production = is_production = config.production
        self.key_arn = aws.kms.Key(
            "fireyard",
            description=f"Fireyard {pulumi.get_stack()}: database, objects and secrets",
            enable_key_rotation=True,
            deletion_window_in_days=30 if is_production else 7,
            opts=self.child(protect=is_production),
        ).arn

        self.bucket = private_bucket(self, "objects", self.key_arn, is_production)
        aws.s3.BucketLifecycleConfiguration(
            "objects",
            bucket=self.bucket.id,
            rules=[
                {
                    "id": "abandoned-uploads",
                    "status": "Enabled",
                    "filter": {"prefix": ""},
                    "abort_incomplete_multipart_upload": {"days_after_initiation": 1},
                }
            ],
            opts=self.child(),
        )

        self.firewall = Firewall(self, "database", network.vpc_id)
        database = self._add_database(config.database, config.backup_days, network)
        self.database_id = database.identifier
        self.database_subnet_group = database.db_subnet_group_name
        self.database_url = pulumi.Output.format(
            "postgresql://{}@{}/{}?sslmode=require", _USER, database.endpoint, _DATABASE
        )
        self.database_secret_arn = database.master_user_secrets[0].secret_arn

        self.logs = aws.cloudwatch.LogGroup(
            "programs",
            name=f"/fireyard/{pulumi.get_stack()}",
            retention_in_days=config.monitoring.log_days,
            opts=self.child(protect=is_production),
        )

        self.operator_key = self.add_secret("operator-key", new_api_key(), is_production)
        self.smoke_key = self.add_secret("smoke-key", new_api_key(), is_production)
        self.register_outputs({})

    def _add_database(
        self, config: DatabaseConfig, backup_days: int, network: Network
    ) -> aws.rds.Instance:
        subnets = aws.rds.SubnetGroup(
            "fireyard", subnet_ids=list(network.private_subnets.values()), opts=self.child()
        )
        is_production = self._is_production
        return aws.rds.Instance(
            "fireyard",
            identifier_prefix="fireyard-",
            engine="postgres",
            engine_version=PINS.postgres.version,
            instance_class=config.instance_class,
            db_name=_DATABASE,
            username=_USER,
            # RDS stores and rotates the password, so it is in no Pulumi state and no pod spec.
            manage_master_user_password=True,
            master_user_secret_kms_key_id=self.key_arn,
            storage_type="gp3",
            allocated_storage=config.storage_gib,
            max_allocated_storage=4 * config.storage_gib,
            storage_encrypted=True,
            kms_key_id=self.key_arn,
            db_subnet_group_name=subnets.name,
            vpc_security_group_ids=[self.firewall.id],
            publicly_accessible=False,
            multi_az=is_production,
            apply_immediately=True,  # Otherwise RDS restarts without notice, up to a week later.
            backup_retention_period=backup_days,
            copy_tags_to_snapshot=True,
            deletion_protection=is_production,
            skip_final_snapshot=not is_production,
            final_snapshot_identifier=subnets.name.apply(lambda name: f"{name}-final"),
            opts=self.child(protect=is_production),
        )

    def add_secret(self, name: str, value: str, protect: bool = False) -> pulumi.Output[str]:
        """Store a random value in Secrets Manager, and return the value that is stored there."""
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
        return version.secret_string.apply(str)
