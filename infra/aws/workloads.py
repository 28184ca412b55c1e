"""The settings that connect the platform's workloads to the stack's AWS resources."""

import json
from collections.abc import Mapping, Sequence

import pulumi
import pulumi_aws as aws

from fireyard.control.cloud.provider import GroupSettings
from infra.aws.access import Access
from infra.aws.account import Account
from infra.aws.cluster import Cluster
from infra.aws.data import Data
from infra.aws.endpoint import Endpoint
from infra.aws.hosts import Hosts, gateway_processes, plan_memory
from infra.aws.permissions import secrets_prefix
from infra.config.aws import AwsConfig
from infra.config.aws_network import SERVICE_CIDR
from infra.k8s.containers import PodSettings, host_path
from infra.k8s.host_pods import FIRECRACKER_DIR, HostFolders, HostGroup
from infra.k8s.names import TLS_NODE_PORT, Names
from infra.k8s.secrets import Secret, add_trust
from infra.k8s.template_builds import BuildCommand
from infra.k8s.workload_resources import ReplicaRange
from infra.k8s.workloads import WorkloadsArgs

# Metal can take twenty minutes to boot, and then it must join and pull the image.
_FIRST_HOST_SECONDS = 35 * 60
# These paths must match those in hostimage/ami.
_AMI_FOLDERS = HostFolders(
    data=host_path("volume", "/var/lib/fireyard"),
    socket=host_path("link", "/run/fireyard", "DirectoryOrCreate"),
    firecracker=host_path("firecracker", FIRECRACKER_DIR),
)


def workloads_on_aws(
    config: AwsConfig,
    account: Account,
    *,
    cluster: Cluster,
    access: Access,
    data: Data,
    hosts: Hosts,
    endpoint: Endpoint,
    image: pulumi.Input[str],
    builds: Sequence[BuildCommand],
) -> WorkloadsArgs:
    """Declare the Secrets that the workloads read, and return the workloads' arguments."""
    names, database = Names(), data.database
    keys = {"operator": data.operator_key, "smoke": data.smoke_key}
    password = data.control_login.value.apply(lambda login: str(json.loads(login)["password"]))
    control_login = Secret(access, "control-database", names.namespace, {"password": password})
    common = add_trust(
        access, "database-ca", names.namespace, account.database_cas, "PGSSLROOTCERT"
    )
    common |= {
        # Pods cannot reach instance metadata, so they are told their region.
        "AWS_DEFAULT_REGION": account.region,
        "FIREYARD_OBJECT_STORE": pulumi.Output.concat("s3://", data.bucket_name),
    }
    migration = common | {
        "FIREYARD_DATABASE_URL": database.url(database.owner),
        "FIREYARD_DATABASE_SECRET_ARN": database.owner_secret_arn,
        "FIREYARD_CONTROL_DATABASE_ROLE": database.control_role,
        "FIREYARD_CONTROL_DATABASE_PASSWORD": control_login["password"],
    }
    control = (
        common
        | _fleet_settings(config, account, hosts.scaling_groups)
        | {
            "FIREYARD_DATABASE_URL": database.url(database.control_role),
            "FIREYARD_DATABASE_SECRET_ARN": data.control_login.arn,
            "FIREYARD_OBJECT_RETENTION_SECONDS": str(config.min_object_retention_seconds),
            "FIREYARD_MASTER_KEY_ARN": data.key_arn,
            "FIREYARD_SECRETS_PREFIX": secrets_prefix(account),
            **({"FIREYARD_PORTS_URL": f"https://{config.ports.domain}"} if config.ports else {}),
        }
    )
    groups = []
    for name, group in config.host_groups.items():
        machine = account.instance_specs[group.instance_type]
        processes = int(config.tuning.get("gatewayProcesses", gateway_processes(machine)))
        groups.append(HostGroup(name, plan_memory(machine).guests_mib, processes, _AMI_FOLDERS))
    return WorkloadsArgs(
        names=names,
        config=config,
        image=image,
        api_keys=Secret(access, "keys", names.namespace, keys),
        migration=migration,
        control=control,
        replicas=ReplicaRange(config.control.min_replicas, config.control.max_replicas),
        node_port=TLS_NODE_PORT,
        host_groups=groups,
        closed_to_sandboxes=[
            *account.vpc_cidrs,
            str(SERVICE_CIDR),
            *endpoint.names,
            cluster.eks.endpoint.apply(lambda url: url.removeprefix("https://")),
            *(_gateway_endpoint_cidrs(account) if config.closes_gateway_endpoints else []),
        ],
        builds=builds,
        first_host_seconds=_FIRST_HOST_SECONDS,
        hosts=[hosts],
    )


def _gateway_endpoint_cidrs(account: Account) -> list[str]:
    """Return the public ranges that a VPC routes to its gateway endpoints.

    A request through an endpoint satisfies policies that trust `aws:SourceVpce`. Interface
    endpoints need no entry, because their addresses are inside the VPC.
    """
    names = (f"com.amazonaws.{account.region}.{service}" for service in ("s3", "dynamodb"))
    return sorted(cidr for name in names for cidr in aws.ec2.get_prefix_list(name=name).cidr_blocks)


def _fleet_settings(
    config: AwsConfig, account: Account, scaling_groups: Mapping[str, pulumi.Output[str]]
) -> PodSettings:
    policy = config.autoscaling.model_dump(mode="json", exclude_unset=True)
    groups = pulumi.Output.all(**scaling_groups).apply(
        lambda names: _host_groups(config, account, names)
    )
    return PodSettings({"FIREYARD_HOST_GROUPS": groups}) | {
        f"FIREYARD_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
        for name, value in policy.items()
    }


def _host_groups(config: AwsConfig, account: Account, scaling_groups: Mapping[str, str]) -> str:
    groups = []
    # Pulumi does not keep the order of a map, so names break ties.
    for name, group in sorted(config.host_groups.items(), key=lambda it: (-it[1].priority, it[0])):
        planned_mib = plan_memory(account.instance_specs[group.instance_type]).guests_mib
        real_mib = config.tuning.get("hostMemoryMib", planned_mib)
        settings = GroupSettings(
            name=name,
            scaling_group=scaling_groups[name],
            min_size=group.min_size,
            max_size=group.max_size,
            host_mib=int(real_mib * config.memory_overcommit),
        )
        groups.append(settings.model_dump())
    return json.dumps(groups)
