"""The platform's PostgreSQL database: an RDS instance, or an existing database."""

from dataclasses import dataclass

import pulumi
import pulumi_aws as aws

from infra.aws.firewall import Firewall
from infra.aws.network import Network
from infra.component import Component
from infra.config.aws import AwsConfig, ExistingDatabase
from infra.k8s.names import POSTGRES_PORT
from infra.pins import PINS

_DATABASE = _OWNER = "fireyard"


@dataclass(frozen=True, kw_only=True)
class Database:
    """Where the database is, and how its owner signs in."""

    address: pulumi.Input[str]
    """`host:port`."""
    port: int
    name: str
    owner: str
    owner_secret_arn: pulumi.Input[str]
    owner_secret_key_arn: pulumi.Input[str] | None
    firewall: Firewall | None
    instance: aws.rds.Instance | None = None

    @property
    def control_role(self) -> str:
        """Return the control plane's role, which the migration creates."""
        return f"{self.name}_control"

    def url(self, user: str, ssl_mode: str = "verify-full") -> pulumi.Output[str]:
        """Return a connection URL, with no password."""
        return pulumi.Output.concat(
            f"postgresql://{user}@", self.address, f"/{self.name}?sslmode={ssl_mode}"
        )


def use_database(owner: Component, config: ExistingDatabase) -> Database:
    """Describe an existing database. Nothing about the database is changed."""
    group = config.security_group_id
    return Database(
        address=f"{config.host}:{config.port}",
        port=config.port,
        name=config.name,
        owner=config.user,
        owner_secret_arn=config.secret_arn,
        owner_secret_key_arn=config.secret_key_arn,
        firewall=Firewall(owner, "database", group) if group else None,
    )


def add_database(
    owner: Component, config: AwsConfig, network: Network, key_arn: pulumi.Input[str]
) -> Database:
    """Declare the RDS instance."""
    firewall = Firewall.create(owner, "database", network.vpc_id)
    subnets = aws.rds.SubnetGroup(
        "fireyard", subnet_ids=list(network.private_subnets.values()), opts=owner.child()
    )
    is_production, size = config.production, config.database
    instance = aws.rds.Instance(
        "fireyard",
        identifier_prefix="fireyard-",
        engine="postgres",
        engine_version=PINS.postgres.version,
        allow_major_version_upgrade=True,  # This applies only when the pin is raised.
        maintenance_window=size.maintenance_window,
        instance_class=size.instance_class,
        db_name=_DATABASE,
        username=_OWNER,
        # RDS stores and rotates the password, so it is in no Pulumi state and no pod spec.
        manage_master_user_password=True,
        master_user_secret_kms_key_id=key_arn,
        storage_type="gp3",
        allocated_storage=size.storage_gib,
        max_allocated_storage=4 * size.storage_gib,
        storage_encrypted=True,
        kms_key_id=key_arn,
        db_subnet_group_name=subnets.name,
        vpc_security_group_ids=[firewall.id],
        publicly_accessible=False,
        multi_az=is_production,
        apply_immediately=True,  # Otherwise RDS restarts without notice, up to a week later.
        backup_retention_period=config.backup_days,
        backup_window=_backup_window(size.maintenance_window),
        copy_tags_to_snapshot=True,
        deletion_protection=is_production,
        skip_final_snapshot=not is_production,
        final_snapshot_identifier=subnets.name.apply(lambda name: f"{name}-final"),
        opts=owner.child(protect=is_production),
    )
    return Database(
        address=instance.endpoint,
        port=POSTGRES_PORT,
        name=_DATABASE,
        owner=_OWNER,
        owner_secret_arn=instance.master_user_secrets[0].secret_arn,
        owner_secret_key_arn=key_arn,
        firewall=firewall,
        instance=instance,
    )


def _backup_window(maintenance_window: str) -> str:
    """Return half an hour just before maintenance. RDS rejects windows that overlap."""
    hour = (int(maintenance_window.split(":")[1]) - 1) % 24
    return f"{hour:02}:00-{hour:02}:30"
