"""The connections that each app may make and accept. A pod with no policy can reach nothing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Network, collapse_addresses
from urllib.parse import urlsplit

from pulumi_kubernetes.networking import v1

from fireyard.model.address_space import NOT_PUBLIC
from fireyard.model.connection import DEFAULT_TLS_PORT
from infra.config.platform import PlatformConfig
from infra.config.section import port_of
from infra.k8s.names import APP_LABEL, METRICS_PORT, WORKER_PORT, Names

Peer = v1.NetworkPolicyPeerArgsDict
Ingress = v1.NetworkPolicyIngressRuleArgsDict
Egress = v1.NetworkPolicyEgressRuleArgsDict

_EVERY_PORT: v1.NetworkPolicyPortArgsDict = {"protocol": "TCP", "port": 1, "end_port": 65_535}
DENY_ALL: v1.NetworkPolicySpecArgsDict = {"pod_selector": {}, "policy_types": ["Ingress", "Egress"]}


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """What the platform's pods talk to besides each other. This differs between clusters."""

    resolvers: Sequence[Peer]
    api_clients: Sequence[Ingress]
    scrapers: Sequence[Peer]
    kubernetes_api: Sequence[Egress]
    database: Egress
    object_store: Egress
    cloud_apis: Sequence[Egress] = ()
    internal_cidrs: Sequence[IPv4Network]
    """The cluster's own ranges, which `egress.openCidrs` never opens."""
    other_apps: dict[str, tuple[Sequence[Ingress], Sequence[Egress]]] = field(default_factory=dict)


def policies_by_app(
    names: Names, config: PlatformConfig, around: Surroundings
) -> dict[str, v1.NetworkPolicySpecArgsDict]:
    """Return the network policy of each app that the stack runs."""
    dns: Egress = {
        "to": around.resolvers or None,
        "ports": [{"port": 53, "protocol": "UDP"}, {"port": 53, "protocol": "TCP"}],
    }
    control, workers = pods_of(names, "control"), pods_of(names, "worker")
    clients = [pods_of(names, app) for app in ("worker", "gateway", "smoke", "templates")]
    api = to(DEFAULT_TLS_PORT, control)
    ports = {int(name.partition(":")[2]) for name in config.private_registries if ":" in name}
    registries = [to(port) for port in sorted({443, *ports})]
    collector = config.monitoring.otlp_endpoint
    traces = [to_url(collector)] if collector else []
    scraping = [from_(METRICS_PORT, *around.scrapers)] if around.scrapers else []
    data = [around.database, around.object_store, *around.cloud_apis]
    rules: dict[str, tuple[Sequence[Ingress], Sequence[Egress]]] = {
        "control": (
            [from_(DEFAULT_TLS_PORT, *clients), *around.api_clients, *scraping],
            [*data, *around.kubernetes_api, to(WORKER_PORT, workers), *traces],
        ),
        "worker": (
            [from_(WORKER_PORT, control), *scraping],
            [api, around.object_store, *registries, *traces],
        ),
        "gateway": (
            scraping,
            [api, _gateway_egress(around.internal_cidrs, config.egress.open_cidrs)],
        ),
        "migrate": ([], data),
        "smoke": ([], [api]),
        "templates": ([], [api]),
        **around.other_apps,
    }
    return {
        app: {
            "pod_selector": {"match_labels": {APP_LABEL: app}},
            "policy_types": ["Ingress", "Egress"],
            "ingress": ingress or None,
            "egress": [dns, *egress],
        }
        for app, (ingress, egress) in rules.items()
    }


def to(port: int, *peers: Peer) -> Egress:
    """Return a rule that allows connections to a port of these peers, or else of any address."""
    return {"to": peers or None, "ports": [{"port": port, "protocol": "TCP"}]}


def to_server(host: str, port: int) -> Egress:
    """Return a rule that allows connections to a server of the user's."""
    if service := re.fullmatch(r"[^.]+\.([^.]+)\.svc(\..*)?", host):
        # A policy sees the pod's port, which often differs from the Service's.
        return {"to": [in_namespace(service[1])], "ports": [_EVERY_PORT]}
    return to(port)


def to_url(url: str) -> Egress:
    """Return a rule that allows connections to the server of a URL."""
    return to_server(str(urlsplit(url).hostname), port_of(url))


def from_(port: int, *peers: Peer) -> Ingress:
    """Return a rule that accepts connections to a port from these peers."""
    return {"from_": peers, "ports": [{"port": port, "protocol": "TCP"}]}


def in_namespace(namespace: str) -> Peer:
    """Return the peer that is every pod of a namespace."""
    return {"namespace_selector": {"match_labels": {"kubernetes.io/metadata.name": namespace}}}


def pods_of(names: Names, app: str) -> Peer:
    """Return the peer that is an app's pods."""
    peer = in_namespace(names.namespace_of(app))
    return peer | {"pod_selector": {"match_labels": {APP_LABEL: app}}}


def _gateway_egress(internal: Sequence[IPv4Network], open_cidrs: list[IPv4Network]) -> Egress:
    """Return the rule that limits the gateway to public addresses and `open_cidrs`.

    The gateway enforces the same limit on sandboxes. This rule confines a compromised gateway.
    """
    closed = {IPv4Network("0.0.0.0/0"): [*NOT_PUBLIC, *internal]} | {
        opened: list(internal) for opened in open_cidrs if not any(map(opened.subnet_of, internal))
    }
    blocks: list[v1.IPBlockArgsDict] = [
        {
            "cidr": str(cidr),
            "except_": [str(part) for part in collapse_addresses(parts) if part.subnet_of(cidr)]
            or None,
        }
        for cidr, parts in closed.items()
    ]
    return {
        "to": [{"ip_block": block} for block in blocks],
        "ports": [_EVERY_PORT],
    }
