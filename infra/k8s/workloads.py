"""The platform's workloads, which are the same in every cluster."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import pulumi
import pulumi_kubernetes as kubernetes

from fireyard.control.settings import ControlTuning
from fireyard.gateway.settings import GatewayTuning
from fireyard.worker.settings import WorkerTuning
from infra.component import Component, Scope
from infra.config.platform import PlatformConfig
from infra.k8s import pods
from infra.k8s.containers import PodSettings
from infra.k8s.host_pods import HostGroup, gateway_pod, worker_pod
from infra.k8s.names import Names
from infra.k8s.secrets import Secret, add_control_tls
from infra.k8s.template_builds import BuildCommand
from infra.k8s.workload_resources import ReplicaRange, add_control, add_daemon_set, add_job

_MIGRATION_SECONDS = 900
_BUILD_SECONDS = 3600


@dataclass(frozen=True, kw_only=True)
class WorkloadsArgs:
    """What the workloads need from the stack around them."""

    names: Names
    config: PlatformConfig
    image: pulumi.Input[str]
    api_keys: Secret
    """A Secret with the first API keys, `operator` and `smoke`."""
    migration: PodSettings
    """How the migration reaches the database and the object store."""
    control: PodSettings
    """How control reaches the database, the object store, its master key and its cloud."""
    worker: PodSettings = field(default_factory=PodSettings)
    replicas: int | ReplicaRange
    node_port: int | None = None
    host_groups: Sequence[HostGroup]
    closed_to_sandboxes: Sequence[pulumi.Input[str]]
    builds: Sequence[BuildCommand]
    first_host_seconds: int
    """How long the smoke test waits for a host."""
    hosts: list[pulumi.Resource] = field(default_factory=list)
    """What else the smoke test waits for."""


class Workloads(Component):
    """Everything that runs the platform in a cluster.

    The order is: the migration, the control plane, workers and gateways, the smoke test, and the
    template builds.
    """

    def __init__(
        self,
        scope: Scope,
        args: WorkloadsArgs,
        after: list[pulumi.Resource],
        provider: pulumi.ProviderResource | None,
    ) -> None:
        super().__init__(scope, "workloads", after, provider)
        self._args = args
        self.tls = add_control_tls(self, args.names)
        collector = args.config.monitoring.otlp_endpoint
        self._traces = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector} if collector else {}
        egress = args.config.egress
        self._addresses = {
            **_listed("FIREYARD_EGRESS_CLOSED", [*args.closed_to_sandboxes, *egress.closed]),
            **_listed("FIREYARD_EGRESS_OPEN", egress.open_cidrs),
        }
        self._client = self.tls.for_jobs | {
            "FIREYARD_URL": args.names.control_url,
            "FIREYARD_API_KEY": args.api_keys["smoke"],
        }
        self.migration = self._add_migration()
        self.control = self._add_control()
        on_hosts = [it for group in args.host_groups for it in self._add_host_apps(group)]
        smoke_test = self._add_smoke_test(after=[*args.hosts, *on_hosts])
        if args.builds:
            self._add_template_builds(smoke_test)
        self.register_outputs({})

    def _add_migration(self) -> pulumi.Resource:
        args = self._args
        settings = args.migration | {
            "FIREYARD_BASE_TEMPLATE_DIR": f"{pods.IMAGES_DIR}/base",
            "FIREYARD_OPERATOR_KEY": args.api_keys["operator"],
            "FIREYARD_SMOKE_KEY": args.api_keys["smoke"],
        }
        command = ["python", "-m", "fireyard.control", "migrate"]
        pod = pods.job_pod("migrate", args.image, command, settings)
        return add_job(self, args.names, "migrate", pod, _MIGRATION_SECONDS, retries=5, after=[])

    def _add_control(self) -> list[pulumi.Resource]:
        args, config = self._args, self._args.config
        runbooks_url = config.monitoring.runbooks_url
        settings = (
            args.control
            | self.tls.for_control
            | {
                **self._traces,
                **self._addresses,
                **config.tuning_for(ControlTuning),
                **({"FIREYARD_POOLS": config.pools_json} if config.pools_json else {}),
                **({"FIREYARD_RUNBOOKS_URL": runbooks_url} if runbooks_url else {}),
                "FIREYARD_LISTEN_ADDRESS": "0.0.0.0",
                "FIREYARD_WORKER_SERVICE_ACCOUNT": f"{args.names.host_namespace}:worker",
            }
        )
        pod = pods.control_pod(args.image, settings)
        return add_control(self, args.names, pod, args.replicas, args.node_port, self.migration)

    def _add_host_apps(self, group: HostGroup) -> list[pulumi.Resource]:
        args, config, egress = self._args, self._args.config, self._args.config.egress
        to_control = self.tls.for_hosts | {"FIREYARD_CONTROL_URL": args.names.control_url}
        worker = (
            to_control
            | args.worker
            | {
                **self._traces,
                **_listed("FIREYARD_PRIVATE_REGISTRIES", config.private_registries),
                **config.tuning_for(WorkerTuning),
                "FIREYARD_MEMORY_OVERCOMMIT": str(config.memory_overcommit),
            }
        )
        gateway = to_control | {
            **self._addresses,
            **_listed("FIREYARD_EGRESS_PUBLIC_NAMESERVERS", egress.public_nameservers),
            **config.tuning_for(GatewayTuning),
        }
        by_app = {
            "worker": worker_pod(args.names, group, args.image, worker),
            "gateway": gateway_pod(args.names, group, args.image, gateway, egress.ca_certificates),
        }
        return [
            add_daemon_set(self, args.names, app, group.name, pod, self.control)
            for app, pod in by_app.items()
        ]

    def _add_smoke_test(self, after: list[pulumi.Resource]) -> pulumi.Resource:
        args, config = self._args, self._args.config
        command = [
            "fireyard",
            "smoke",
            "--wait",
            str(args.first_host_seconds),
            "--release",
            args.image,
        ]
        command += ["--pool"] if config.keeps_default_vm_warm else []
        command += [] if config.smoke_url == "none" else ["--url", config.smoke_url]
        # A Job runs again only when its pod changes.
        settings = self._client | {"CHECKED_TUNING": json.dumps(config.tuning, sort_keys=True)}
        pod = pods.job_pod("smoke", args.image, command, settings)
        seconds = args.first_host_seconds + 300
        return add_job(self, args.names, "smoke", pod, seconds, retries=1, after=after)

    def _add_template_builds(self, smoke_test: pulumi.Resource) -> None:
        args = self._args
        contents = {
            name: base64.b64encode(content).decode()
            for build in args.builds
            for name, content in build.files.items()
        }
        # A change creates a Secret with a new name, which replaces the Job.
        files = kubernetes.core.v1.Secret(
            "templates",
            metadata={"namespace": args.names.namespace},
            immutable=True,
            data=contents,
            opts=self.child(),
        ).metadata.apply(lambda metadata: str(metadata.name))
        pod = pods.templates_pod(args.builds, args.image, self._client, files)
        seconds = len(args.builds) * _BUILD_SECONDS
        add_job(self, args.names, "templates", pod, seconds, retries=1, after=[smoke_test])


def _listed(variable: str, items: Sequence[object]) -> dict[str, pulumi.Output[str]]:
    if not items:
        return {}
    return {variable: pulumi.Output.all(*items).apply(lambda found: ",".join(map(str, found)))}
