"""The connections that each app may make and accept. A pod with no policy can reach nothing."""

from ipaddress import IPv4Network, collapse_addresses

from pulumi_kubernetes.networking import v1

from fireyard.model.address_space import NOT_PUBLIC
from fireyard.model.connection import DEFAULT_PORT
from infra.config.schema import SERVICE_CIDR, StackConfig
from infra.k8s.names import NAMESPACE_OF, POSTGRES_PORT
from infra.k8s.pods import APP_LABEL, METRICS_PORT, WORKER_PORT

DENY_ALL: v1.NetworkPolicySpecArgsDict = {"pod_selector": {}, "policy_types": ["Ingress", "Egress"]}

_POD_IDENTITY_AGENT = "169.254.170.23/32"


def policies_by_app(
    config: StackConfig, vpc_cidrs: tuple[str, ...]
) -> dict[str, v1.NetworkPolicySpecArgsDict]:
    """Return the network policy of each app that the stack runs."""
    vpc: list[v1.NetworkPolicyPeerArgsDict] = [{"ip_block": {"cidr": cidr}} for cidr in vpc_cidrs]
    dns: v1.NetworkPolicyEgressRuleArgsDict = {
        "to": [_pods("kube-system", {"k8s-app": "kube-dns"})],
        "ports": [{"port": 53, "protocol": "UDP"}, {"port": 53, "protocol": "TCP"}],
    }
    # The AWS and Kubernetes APIs have no fixed addresses.
    anywhere: list[v1.NetworkPolicyPeerArgsDict] = [{"ip_block": {"cidr": "0.0.0.0/0"}}]
    https = _to(anywhere, 443)
    aws = [https, _to([{"ip_block": {"cidr": _POD_IDENTITY_AGENT}}], 80)]
    database = _to(vpc, POSTGRES_PORT)
    control, workers = _app("control"), _app("worker")
    api = _to([control], DEFAULT_PORT)
    ports = {int(name.partition(":")[2]) for name in config.private_registries if ":" in name}
    registries = [_to(anywhere, port) for port in sorted(ports)]
    monitoring = config.monitoring
    traces = [_to(anywhere, monitoring.otlp_port)] if monitoring.otlp_port else []
    # The scraper has no fixed address. The nodes' security group blocks the rest of the VPC, and
    # no pod's egress policy allows this port inside the VPC.
    scraper = _from(vpc, METRICS_PORT)

    def policy(
        app: str,
        ingress: list[v1.NetworkPolicyIngressRuleArgsDict],
        *egress: v1.NetworkPolicyEgressRuleArgsDict,
    ) -> tuple[str, v1.NetworkPolicySpecArgsDict]:
        return app, {
            "pod_selector": {"match_labels": {APP_LABEL: app}},
            "policy_types": ["Ingress", "Egress"],
            "ingress": ingress or None,
            "egress": [dns, *egress],
        }

    return dict(
        [
            # The load balancer's requests arrive from a node's address.
            policy(
                "control",
                [_from(vpc, DEFAULT_PORT), scraper],
                *(*aws, database, _to([workers], WORKER_PORT), *traces),
            ),
            policy(
                "worker",
                [_from([control], WORKER_PORT), scraper],
                *(https, api, *registries, *traces),
            ),
            policy("gateway", [scraper], api, _gateway_egress(vpc_cidrs, config.egress.open_cidrs)),
            policy("migrate", [], *aws, database),
            policy("smoke", [], api),
            policy("templates", [], api),
            *([policy("log-shipper", [], *aws)] if monitoring.ship_logs else []),
            *([policy("grafana", [], *aws)] if monitoring.grafana else []),
        ]
    )


def _gateway_egress(
    vpc_cidrs: tuple[str, ...], open_cidrs: list[IPv4Network]
) -> v1.NetworkPolicyEgressRuleArgsDict:
    """Return the rule that limits the gateway to public addresses and `open_cidrs`.

    The gateway enforces the same limit on sandboxes. This rule confines a compromised gateway.
    """
    internal = [*map(IPv4Network, vpc_cidrs), SERVICE_CIDR]
    closed = {IPv4Network("0.0.0.0/0"): [*NOT_PUBLIC, *internal]} | dict.fromkeys(
        open_cidrs, internal
    )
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
        "ports": [{"protocol": "TCP", "port": 1, "end_port": 65_535}],
    }


def _pods(namespace: str, labels: dict[str, str]) -> v1.NetworkPolicyPeerArgsDict:
    return {
        "namespace_selector": {"match_labels": {"kubernetes.io/metadata.name": namespace}},
        "pod_selector": {"match_labels": labels},
    }


def _app(name: str) -> v1.NetworkPolicyPeerArgsDict:
    return _pods(NAMESPACE_OF[name], {APP_LABEL: name})


def _to(peers: list[v1.NetworkPolicyPeerArgsDict], port: int) -> v1.NetworkPolicyEgressRuleArgsDict:
    return {"to": peers, "ports": [{"port": port, "protocol": "TCP"}]}


def _from(
    peers: list[v1.NetworkPolicyPeerArgsDict], port: int
) -> v1.NetworkPolicyIngressRuleArgsDict:
    return {"from_": peers, "ports": [{"port": port, "protocol": "TCP"}]}
