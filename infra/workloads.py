"""What runs in the cluster, in order: migration, control, workers and gateways, smoke test, and
the builds of templates."""

import base64
import json
from collections.abc import Mapping, Sequence

import pulumi
import pulumi_kubernetes as kubernetes
from pulumi_kubernetes.core.v1 import PodTemplateSpecArgsDict

from fireyard.control.settings import ControlTuning
from fireyard.gateway.settings import GatewayTuning
from fireyard.model.connection import DEFAULT_PORT
from fireyard.worker.settings import WorkerTuning
from infra import pods
from infra.access import Access
from infra.cluster import Cluster
from infra.component import Component
from infra.config import SERVICE_CIDR, StackConfig
from infra.data import Data
from infra.endpoint import NODE_PORT, Endpoint
from infra.fleet_settings import fleet_settings
from infra.hosts import GROUP_LABEL, gateway_processes, plan_memory
from infra.network_policies import HOST_NAMESPACE, NAMESPACE
from infra.permissions import secrets_prefix
from infra.preflight import Account
from infra.templates import Build

_CONTROL_URL = f"http://control.{NAMESPACE}.svc.cluster.local:{DEFAULT_PORT}"
_MIGRATION_SECONDS = 900
_BUILD_SECONDS = 3600
# Metal can take twenty minutes to boot, and then it must join and pull the image.
_FIRST_HOST_SECONDS = 35 * 60


class Workloads(Component):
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
        builds: Sequence[Build],
        serving: list[pulumi.Resource],
    ) -> None:
        """`serving` is whatever else must be in place before the smoke test."""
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

        base = {"FIREYARD_BASE_TEMPLATE_DIR": f"{pods.IMAGES_DIR}/base"}
        migration = pods.job_pod(
            "migrate",
            image,
            ["python", "-m", "fireyard.control", "migrate"],
            {**region, **database, **object_store, **base},
            keys,
            {"FIREYARD_OPERATOR_KEY": "operator", "FIREYARD_SMOKE_KEY": "smoke"},
        )
        migrated = self._add_job("migrate", migration, _MIGRATION_SECONDS, retries=5, after=[])

        collector = config.monitoring.otlp_endpoint
        traces = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector} if collector else {}
        control_env = {
            **traces,
            **region,
            **database,
            **object_store,
            "FIREYARD_OBJECT_RETENTION_SECONDS": str(config.least_object_retention_seconds),
            **config.tuning_for(ControlTuning),
            **fleet_settings(config, account, scaling_groups),
            "FIREYARD_LISTEN_ADDRESS": "0.0.0.0",
            "FIREYARD_WORKER_SERVICE_ACCOUNT": f"{HOST_NAMESPACE}:worker",
            "FIREYARD_MASTER_KEY_ARN": data.key_arn,
            "FIREYARD_SECRETS_PREFIX": secrets_prefix(),
            **({"FIREYARD_PORTS_URL": f"https://{config.ports.domain}"} if config.ports else {}),
        }
        control = self._add_control(config, pods.control_pod(image, control_env), migrated)

        gateway_env = {
            "FIREYARD_CONTROL_URL": _CONTROL_URL,
            **_egress_settings(config, account, cluster, endpoint),
        }
        on_hosts, registries = [], ",".join(config.private_registries)
        for name, group in config.host_groups.items():
            machine = account.machines[group.instance_type]
            worker_env: pods.Environment = {
                **traces,
                **region,
                **object_store,
                "FIREYARD_WORKER_RELEASE": image,
                "FIREYARD_CONTROL_URL": _CONTROL_URL,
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
            on_hosts += [
                self._add_daemons(
                    "worker", name, pods.worker_pod(name, image, worker_env), control
                ),
                self._add_daemons("gateway", name, gateway, control),
            ]

        checks = ["--pool"] if config.keeps_default_vm_warm else []
        checks += [] if config.smoke_url == "none" else ["--url", config.smoke_url]
        smoke = pods.job_pod(
            "smoke",
            image,
            ["fireyard", "smoke", "--wait", str(_FIRST_HOST_SECONDS), "--release", image, *checks],
            # A Job runs again only when its pod changes.
            {
                "FIREYARD_URL": _CONTROL_URL,
                "CHECKED_TUNING": json.dumps(config.tuning, sort_keys=True),
            },
            keys,
            {"FIREYARD_API_KEY": "smoke"},
        )
        checked = self._add_job(
            "smoke", smoke, _FIRST_HOST_SECONDS + 300, retries=1, after=[*serving, *on_hosts]
        )
        if builds:
            self._add_builds(builds, image, keys, checked)
        self.register_outputs({})

    def _add_builds(
        self,
        builds: Sequence[Build],
        image: pulumi.Input[str],
        keys: pulumi.Input[str],
        checked: pulumi.Resource,
    ) -> None:
        contents = {
            name: base64.b64encode(content).decode()
            for build in builds
            for name, content in build.files.items()
        }
        # A change replaces it under a new name, and so replaces the Job.
        files = kubernetes.core.v1.Secret(
            "templates",
            metadata={"namespace": NAMESPACE},
            immutable=True,
            data=contents,
            opts=self.child(),
        ).metadata.apply(lambda metadata: str(metadata.name))
        pod = pods.templates_pod(builds, image, {"FIREYARD_URL": _CONTROL_URL}, keys, files)
        self._add_job("templates", pod, len(builds) * _BUILD_SECONDS, retries=1, after=[checked])

    def _add_job(
        self,
        name: str,
        pod: PodTemplateSpecArgsDict,
        seconds: int,
        retries: int,
        after: list[pulumi.Resource],
    ) -> pulumi.Resource:
        return kubernetes.batch.v1.Job(
            name,
            metadata={
                "namespace": NAMESPACE,
                "annotations": {
                    "pulumi.com/timeoutSeconds": str(seconds + 60),
                    "pulumi.com/replaceUnready": "true",  # The next `up` runs a failed one again.
                },
            },
            spec={"template": pod, "backoff_limit": retries, "active_deadline_seconds": seconds},
            opts=self.child(after),
        )

    def _add_control(
        self, config: StackConfig, pod: PodTemplateSpecArgsDict, migrated: pulumi.Resource
    ) -> list[pulumi.Resource]:
        metadata: kubernetes.meta.v1.ObjectMetaArgsDict = {
            "name": "control",
            "namespace": NAMESPACE,
        }
        labels = pods.labels_of("control")
        deployment = kubernetes.apps.v1.Deployment(
            "control",
            metadata=metadata,
            # The number of replicas is the autoscaler's.
            spec={
                "selector": {"match_labels": labels},
                "strategy": {"rolling_update": {"max_unavailable": 0, "max_surge": 1}},
                "template": pod,
            },
            opts=self.child([migrated]),
        )
        cpu: kubernetes.autoscaling.v2.ResourceMetricSourceArgsDict = {
            "name": "cpu",
            "target": {"type": "AverageValue", "average_value": "500m"},  # A replica is one thread.
        }
        kubernetes.autoscaling.v2.HorizontalPodAutoscaler(
            "control",
            metadata=metadata,
            spec={
                "scale_target_ref": {
                    "api_version": "apps/v1",
                    "kind": "Deployment",
                    "name": "control",
                },
                "min_replicas": config.control.min_replicas,
                "max_replicas": config.control.max_replicas,
                "metrics": [{"type": "Resource", "resource": cpu}],
            },
            opts=self.child([deployment]),
        )
        kubernetes.policy.v1.PodDisruptionBudget(
            "control",
            metadata=metadata,
            spec={
                "selector": {"match_labels": labels},
                "max_unavailable": 1,
                "unhealthy_pod_eviction_policy": "AlwaysAllow",
            },
            opts=self.child([deployment]),
        )
        service = kubernetes.core.v1.Service(
            "control",
            metadata=metadata,
            spec={
                "type": "NodePort",
                "selector": labels,
                # The VPC CNI's network policies need a service's port to be its container's.
                "ports": [
                    {"port": DEFAULT_PORT, "target_port": DEFAULT_PORT, "node_port": NODE_PORT}
                ],
            },
            opts=self.child([deployment]),
        )
        return [deployment, service]

    def _add_daemons(
        self, program: str, group: str, pod: PodTemplateSpecArgsDict, after: list[pulumi.Resource]
    ) -> pulumi.Resource:
        return kubernetes.apps.v1.DaemonSet(
            f"{program}-{group}",
            metadata={
                "name": f"{program}-{group}",
                "namespace": HOST_NAMESPACE,
                # Waiting for every pod would let one dead host fail the whole update. The smoke
                # test waits for the workers that are alive instead.
                "annotations": {"pulumi.com/skipAwait": "true"},
            },
            spec={
                "selector": {"match_labels": pods.labels_of(program) | {GROUP_LABEL: group}},
                # No surge: a host's folder has one worker, and a sandbox's listeners one gateway.
                "update_strategy": {"rolling_update": {"max_unavailable": "25%", "max_surge": 0}},
                "min_ready_seconds": 10,
                "template": pod,
            },
            opts=self.child(after),
        )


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
