"""One whole platform in an existing cluster: its components, how they connect, and its outputs."""

import pulumi

from fireyard.model.ids import new_api_key
from infra.component import Component, Scope
from infra.config.kubernetes import KubernetesConfig
from infra.config.reader import ConfigError, find_problems
from infra.k8s.host_pods import HostGroup
from infra.k8s.names import Names
from infra.k8s.nodes import NODE_FOLDERS, node_pod
from infra.k8s.permissions import Permissions
from infra.k8s.preflight import ClusterFacts
from infra.k8s.secrets import Secret
from infra.k8s.storage import Storage
from infra.k8s.template_builds import plan_builds
from infra.k8s.workload_resources import add_daemon_set
from infra.k8s.workloads import Workloads, WorkloadsArgs

_FIRST_HOST_SECONDS = 20 * 60


class Platform(Component):
    """Fireyard on the labelled nodes of any Kubernetes cluster.

    Two platforms in one stack need different scopes. Two in one cluster also need different
    namespaces and different nodes. With no `provider`, the stack's default provider is used.
    """

    def __init__(
        self,
        scope: Scope,
        config: KubernetesConfig,
        cluster: ClusterFacts,
        provider: pulumi.ProviderResource | None = None,
    ) -> None:
        if problems := find_problems(config):
            raise ConfigError(problems)
        builds = plan_builds(config.templates)
        super().__init__(scope, "platform", kubernetes=provider)
        names, image = Names(config.namespace), str(config.image)

        permissions = Permissions(scope, config, provider)
        self.wait_for([permissions])
        # Everything else waits for the set-up, so an unsuitable node is reported first. Pulumi
        # therefore deletes the set-up last, when its pods can see that the platform is gone.
        set_up = [
            add_daemon_set(
                self,
                names,
                "node",
                name,
                node_pod(names, name, group, image),
                after=[],
                is_awaited=cluster.are_hosts_ready,
            )
            for name, group in config.host_groups.items()
        ]
        storage = Storage(scope, config, cluster.secrets, [permissions], provider)
        new_keys = {"operator": new_api_key(), "smoke": new_api_key()}
        api_keys = Secret(self, "keys", names.namespace, new_keys, is_random=True)

        control = storage.for_control | {"FIREYARD_DRAIN_GUARD_NAMESPACE": names.namespace}
        if config.ports:
            control |= {"FIREYARD_PORTS_URL": f"https://{config.ports.domain}"}
        processes = int(config.tuning.get("gatewayProcesses", 1))
        args = WorkloadsArgs(
            names=names,
            config=config,
            image=image,
            api_keys=api_keys,
            migration=storage.for_migration,
            control=control,
            worker=storage.for_workers,
            replicas=config.control.replicas,
            host_groups=[
                HostGroup(name, group.memory_mib, processes, NODE_FOLDERS)
                for name, group in config.host_groups.items()
            ],
            closed_to_sandboxes=[*map(str, config.cluster_cidrs), *cluster.public_addresses],
            builds=builds,
            first_host_seconds=_FIRST_HOST_SECONDS,
        )
        workloads = Workloads(scope, args, [permissions, storage, *set_up], provider)

        self.outputs: dict[str, pulumi.Input[str]] = {
            "namespace": names.namespace,
            "apiUrl": names.control_url,
            "apiKey": api_keys.value_of("operator"),
            "caCertificate": workloads.tls.ca_certificate,
            "image": image,
        }
        self.register_outputs(self.outputs)
