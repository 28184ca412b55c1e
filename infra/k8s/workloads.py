"""The platform's workloads, configured for the stack's AWS resources."""

import json
from collections.abc import Mapping, Sequence

import pulumi
import pulumi_kubernetes as kubernetes

from fireyard.control.settings import ControlTuning
from fireyard.gateway.settings import GatewayTuning
from fireyard.worker.settings import WorkerTuning
from infra.aws.access import Access
from infra.aws.cluster import Cluster
from infra.aws.data import Data
from infra.aws.endpoint import Endpoint
from infra.aws.fleet_settings import fleet_settings
from infra.aws.hosts import gateway_processes, plan_memory
from infra.aws.permissions import secrets_prefix
from infra.aws.preflight import Account
from infra.component import Component
from infra.config.schema import SERVICE_CIDR, StackConfig
from infra.k8s import pods
from infra.k8s.names import HOST_NAMESPACE, NAMESPACE
from infra.k8s.template_builds import BuildCommand
from infra.k8s.workload_resources import (
    CONTROL_URL,
    add_control,
    add_daemon_set,
    add_job,
    add_template_builds,
)

_MIGRATION_SECONDS = 900
# Metal can take twenty minutes to boot, and then it must join and pull the image.
_FIRST_HOST_SECONDS = 35 * 60


class Workloads(Component):
    """Everything that runs the platform in the cluster.

    The order is: the migration, the control plane, workers and gateways, the smoke test, and the
    template builds.
    """

    def __init__(
        self,
        config: StackConfig,
        account: Account,
        *,
        cluster: Cluster,
        access: Access,
        data: Data,
        image: pulumi.Input[str],
        endpoint: Endpoint,
        scaling_groups: Mapping[str, pulumi.Output[str]],
        builds: Sequence[BuildCommand],
        smoke_test_after: list[pulumi.Resource],
    ) -> None:
        """Declare the workloads. The smoke test also waits for `smoke_test_after`."""
        super().__init__("workloads", after=[cluster, access, data], kubernetes=cluster.kubernetes)
        # Pods cannot reach instance metadata, so they are told their region.
        region = {"AWS_DEFAULT_REGION": account.region}
        object_store = {"FIREYARD_OBJECT_STORE": pulumi.Output.concat("s3://", data.bucket.bucket)}
        database: pods.Environment = {
            "FIREYARD_DATABASE_URL": data.database_url,
            "FIREYARD_DATABASE_SECRET_ARN": data.database_secret_arn,
        }
        keys = kubernetes.core.v1.Secret(
            "keys",
            metadata={"namespace": NAMESPACE},
            string_data={"operator": data.operator_key, "smoke": data.smoke_key},
            opts=self.child(),
        ).metadata.apply(lambda metadata: str(metadata.name))

        base_template_dir = {"FIREYARD_BASE_TEMPLATE_DIR": f"{pods.IMAGES_DIR}/base"}
        migration = pods.job_pod(
            "migrate",
            image,
            ["python", "-m", "fireyard.control", "migrate"],
            {**region, **database, **object_store, **base_template_dir},
            keys,
            {"FIREYARD_OPERATOR_KEY": "operator", "FIREYARD_SMOKE_KEY": "smoke"},
        )
        migration_job = add_job(self, "migrate", migration, _MIGRATION_SECONDS, retries=5, after=[])

        collector = config.monitoring.otlp_endpoint
        traces = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector} if collector else {}
        control_env = {
            **traces,
            **region,
            **database,
            **object_store,
            "FIREYARD_OBJECT_RETENTION_SECONDS": str(config.min_object_retention_seconds),
            **config.tuning_for(ControlTuning),
            **fleet_settings(config, account, scaling_groups),
            "FIREYARD_LISTEN_ADDRESS": "0.0.0.0",
            "FIREYARD_WORKER_SERVICE_ACCOUNT": f"{HOST_NAMESPACE}:worker",
            "FIREYARD_MASTER_KEY_ARN": data.key_arn,
            "FIREYARD_SECRETS_PREFIX": secrets_prefix(),
            **({"FIREYARD_PORTS_URL": f"https://{config.ports.domain}"} if config.ports else {}),
        }
        control = add_control(self, config, pods.control_pod(image, control_env), migration_job)

        gateway_env = {
            "FIREYARD_CONTROL_URL": CONTROL_URL,
            **_egress_settings(config, account, cluster, endpoint),
        }
        daemon_sets, registries = [], ",".join(config.private_registries)
        for name, group in config.host_groups.items():
            machine = account.instance_specs[group.instance_type]
            worker_env: pods.Environment = {
                **traces,
                "FIREYARD_WORKER_RELEASE": image,
                "FIREYARD_CONTROL_URL": CONTROL_URL,
                "FIREYARD_HOST_MEMORY_MIB": str(plan_memory(machine).guests_mib),
                "FIREYARD_MEMORY_OVERCOMMIT": str(config.memory_overcommit),
                **({"FIREYARD_PRIVATE_REGISTRIES": registries} if registries else {}),
                **config.tuning_for(WorkerTuning),
            }
            processes = int(config.tuning.get("gatewayProcesses", gateway_processes(machine)))
            gateway = pods.gateway_pod(
                name,
                image,
                gateway_env | {"FIREYARD_GATEWAY_PROCESSES": str(processes)},
                processes,
                plan_memory(machine).gateway_buffers_mib,
                config.egress.ca_certificates,
            )
            daemon_sets += [
                add_daemon_set(
                    self, "worker", name, pods.worker_pod(name, image, worker_env), control
                ),
                add_daemon_set(self, "gateway", name, gateway, control),
            ]

        checks = ["--pool"] if config.keeps_default_vm_warm else []
        checks += [] if config.smoke_url == "none" else ["--url", config.smoke_url]
        smoke = pods.job_pod(
            "smoke",
            image,
            ["fireyard", "smoke", "--wait", str(_FIRST_HOST_SECONDS), "--release", image, *checks],
            # A Job runs again only when its pod changes.
            {
                "FIREYARD_URL": CONTROL_URL,
                "CHECKED_TUNING": json.dumps(config.tuning, sort_keys=True),
            },
            keys,
            {"FIREYARD_API_KEY": "smoke"},
        )
        smoke_test = add_job(
            self,
            "smoke",
            smoke,
            _FIRST_HOST_SECONDS + 300,
            retries=1,
            after=[*smoke_test_after, *daemon_sets],
        )
        if builds:
            add_template_builds(self, builds, image, keys, smoke_test)
        self.register_outputs({})


def _egress_settings(
    config: StackConfig, account: Account, cluster: Cluster, endpoint: Endpoint
) -> dict[str, pulumi.Input[str]]:
    closed = pulumi.Output.all(
        *(*account.vpc_cidrs, str(SERVICE_CIDR), *config.egress.closed),
        *endpoint.names,
        cluster.eks.endpoint.apply(lambda url: url.removeprefix("https://")),
    )
    lists: dict[str, Sequence[object]] = {
        "FIREYARD_EGRESS_OPEN": config.egress.open_cidrs,
        "FIREYARD_EGRESS_PUBLIC_NAMESERVERS": config.egress.public_nameservers,
    }
    return {
        "FIREYARD_EGRESS_CLOSED": closed.apply(",".join),
        **{name: ",".join(map(str, items)) for name, items in lists.items() if items},
        **config.tuning_for(GatewayTuning),
    }
