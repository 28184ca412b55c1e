"""The namespaces, node labels and ports that the cluster and the cloud resources share."""

from dataclasses import dataclass

from fireyard.model.connection import DEFAULT_TLS_PORT

APP_LABEL = "app.kubernetes.io/name"
SECRET_LABEL = "fireyard/secret"
HOST_TAINT = "fireyard/host"

WORKER_PORT = 7721
METRICS_PORT = 7722
METRICS_PORT_NAME = "metrics"
TLS_NODE_PORT = 30723
"""The port on which nodes accept the load balancer's requests for the control plane."""
POSTGRES_PORT = 5432

_HOST_APPS = ("worker", "gateway", "node", "log-shipper")


@dataclass(frozen=True)
class Names:
    """The names of one platform in a cluster. An app is one kind of pod, such as `control`."""

    namespace: str = "fireyard"

    @property
    def host_namespace(self) -> str:
        """Return the namespace of the privileged apps, which run on every host."""
        return f"{self.namespace}-hosts"

    @property
    def group_label(self) -> str:
        """Return the node label whose value is the node's host group."""
        return f"{self.namespace}/host-group"

    @property
    def control_host(self) -> str:
        """Return the control plane's name inside the cluster."""
        return self.service_host("control")

    @property
    def control_url(self) -> str:
        """Return the URL at which the other apps reach the control plane."""
        return f"https://{self.control_host}:{DEFAULT_TLS_PORT}"

    def service_host(self, app: str) -> str:
        """Return the name of an app's Service. The name holds in any cluster domain."""
        return f"{app}.{self.namespace}.svc"

    def namespace_of(self, app: str) -> str:
        """Return the namespace of an app."""
        return self.host_namespace if app in _HOST_APPS else self.namespace


def labels_of(app: str) -> dict[str, str]:
    """Return the labels that select an app's pods."""
    return {APP_LABEL: app, "app.kubernetes.io/part-of": "fireyard"}
