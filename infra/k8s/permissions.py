"""The namespaces, permissions and network policies of a platform in an existing cluster."""

import base64
import json

import pulumi

from fireyard.model.connection import DEFAULT_PORT, DEFAULT_TLS_PORT
from infra.component import Component, Scope
from infra.config.kubernetes import KubernetesConfig, RegistryLoginConfig
from infra.k8s.names import POSTGRES_PORT, Names
from infra.k8s.namespaces import add_apps, add_namespaces
from infra.k8s.network_policies import (
    Surroundings,
    from_,
    in_namespace,
    pods_of,
    policies_by_app,
    to,
    to_server,
    to_url,
)
from infra.k8s.nodes import add_drain_guard, add_node_permissions
from infra.k8s.secrets import Secret
from infra.k8s.storage import TRIAL_OBJECTS_PORT

# A policy sees the API server's own port, and not the Service's. Distributions use these ports.
_KUBERNETES_PORTS = (443, 6443, 8443, 16443)


class Permissions(Component):
    """What must exist before the platform's first pod, and until its last pod is gone."""

    def __init__(
        self, scope: Scope, config: KubernetesConfig, provider: pulumi.ProviderResource | None
    ) -> None:
        super().__init__(scope, "permissions", kubernetes=provider)
        names = Names(config.namespace)
        add_namespaces(self, names)
        login = config.registry_login
        pull_secrets = self._add_pull_secrets(names, config, login) if login else None
        policies = policies_by_app(names, config, _surroundings(names, config))
        add_apps(self, names, policies, pull_secrets)
        add_node_permissions(self, names)
        add_drain_guard(self, names, str(config.image))
        self.register_outputs({})

    def _add_pull_secrets(
        self, names: Names, config: KubernetesConfig, login: RegistryLoginConfig
    ) -> dict[str, pulumi.Output[str]]:
        token = base64.b64encode(f"{login.user}:{login.password.get_secret_value()}".encode())
        registries = {
            image.partition("/")[0] for image in (config.image, config.trial.image) if image
        }
        auths = {registry: {"auth": token.decode()} for registry in sorted(registries)}
        values = {".dockerconfigjson": json.dumps({"auths": auths})}
        kind = "kubernetes.io/dockerconfigjson"
        return {
            namespace: Secret(self, f"registry-{namespace}", namespace, values, kind=kind).name
            for namespace in (names.namespace, names.host_namespace)
        }


def _surroundings(names: Names, config: KubernetesConfig) -> Surroundings:
    clients = [in_namespace(namespace) for namespace in config.api.allowed_namespaces]
    control, migrate, workers = (pods_of(names, app) for app in ("control", "migrate", "worker"))
    database, store = config.database, config.object_store
    around = Surroundings(
        resolvers=[],  # Clusters differ: a Service, a cache on each node, or another namespace.
        api_clients=[from_(port, *clients) for port in (DEFAULT_PORT, DEFAULT_TLS_PORT) if clients],
        scrapers=[in_namespace(namespace) for namespace in config.monitoring.scraper_namespaces],
        kubernetes_api=[to(port) for port in _KUBERNETES_PORTS],
        database=to_server(database.host, database.port)
        if database
        else to(POSTGRES_PORT, pods_of(names, "database")),
        object_store=(
            to_url(store.endpoint) if store else to(TRIAL_OBJECTS_PORT, pods_of(names, "objects"))
        ),
        internal_cidrs=config.cluster_cidrs,
    )
    around.other_apps.update({"node": ([], around.kubernetes_api), "drain-guard": ([], [])})
    if not database:
        around.other_apps["database"] = [from_(POSTGRES_PORT, control, migrate)], []
    if not store:
        around.other_apps["objects"] = [from_(TRIAL_OBJECTS_PORT, control, migrate, workers)], []
    return around
