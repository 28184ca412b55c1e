"""The namespaces, node labels and ports that the cluster and the cloud resources share."""

NAMESPACE = "fireyard"
HOST_NAMESPACE = "fireyard-hosts"
NAMESPACE_OF = {
    "control": NAMESPACE,
    "migrate": NAMESPACE,
    "smoke": NAMESPACE,
    "templates": NAMESPACE,
    "worker": HOST_NAMESPACE,
    "gateway": HOST_NAMESPACE,
    "log-shipper": HOST_NAMESPACE,
    "grafana": NAMESPACE,
}
"""The namespace of each app. An app is one kind of pod, with a service account of its name."""

GROUP_LABEL = "fireyard/host-group"
HOST_TAINT = "fireyard/host"

NODE_PORT = 30720
"""The port on which nodes accept the load balancer's requests for the control plane."""
POSTGRES_PORT = 5432
