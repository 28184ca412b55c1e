"""The API's address: a TLS-only load balancer, with its certificates and DNS records.

Pulumi owns the load balancer. A load balancer made by a controller in the cluster would be missing
from the state, and would stop the VPC from being deleted.
"""

import pulumi
import pulumi_aws as aws

from fireyard.model import e2b
from fireyard.model.ports import SANDBOX_HEADER
from infra.aws.account import Account
from infra.aws.cluster import Cluster
from infra.aws.firewall import Firewall
from infra.aws.network import Network
from infra.component import Component
from infra.config.aws_network import ApiConfig, PortsConfig
from infra.k8s.names import TLS_NODE_PORT
from infra.private_certificate import issue_private_certificate

_IDLE_SECONDS = 3600  # A buffered command sends nothing until it ends.
_VALUES_PER_CONDITION = 3
_TLS_POLICY = "ELBSecurityPolicy-TLS13-1-2-Res-2021-06"
# Workers' routes and /metrics stay inside the cluster.
_PUBLISHED_PATHS = ["/v1/*", "/healthz", "/readyz", "/openapi.json"]
_CONSOLE_PATHS = ["/console", "/console/*"]


class Endpoint(Component):
    """The load balancer that forwards public routes to the control plane's nodes."""

    def __init__(
        self,
        config: ApiConfig,
        ports: PortsConfig | None,
        account: Account,
        network: Network,
        cluster: Cluster,
    ) -> None:
        super().__init__(account.scope, "endpoint", after=[network])
        self.ca_certificate: pulumi.Output[str | None] | None = None

        firewall = Firewall.create(self, "api", network.vpc_id)
        default_cidrs = ["0.0.0.0/0"] if config.is_public else account.vpc_cidrs
        firewall.allow_from_cidrs(config.allowed_cidrs or default_cidrs, 443)
        cluster.control_firewall.allow_from(firewall, TLS_NODE_PORT, owner=self, suffix="-tls")
        # A load balancer cannot change its scheme, and a target group cannot serve two balancers.
        # With the scheme in both names, a change creates a new pair beside the old pair.
        scheme = "public" if config.is_public else "internal"
        balancer = aws.lb.LoadBalancer(
            f"fireyard-{scheme}",
            load_balancer_type="application",
            internal=not config.is_public,
            subnets=(
                network.public_subnets
                if config.is_public
                else network.private_subnets_in(account.zones)
            ),
            security_groups=[firewall.id],
            idle_timeout=_IDLE_SECONDS,
            drop_invalid_header_fields=True,
            opts=self.child(),
        )
        targets = aws.lb.TargetGroup(
            f"fireyard-{scheme}",
            vpc_id=network.vpc_id,
            port=TLS_NODE_PORT,
            protocol="HTTPS",
            target_type="instance",
            deregistration_delay=30,
            health_check={
                "protocol": "HTTPS",
                "path": "/healthz",
                "interval": 10,
                "healthy_threshold": 2,
            },
            opts=self.child(),
        )
        aws.autoscaling.Attachment(
            scheme,
            autoscaling_group_name=cluster.control_scaling_group,
            lb_target_group_arn=targets.arn,
            opts=self.child(),
        )
        listener = aws.lb.Listener(
            scheme,
            load_balancer_arn=balancer.arn,
            port=443,
            protocol="HTTPS",
            ssl_policy=_TLS_POLICY,
            certificate_arn=config.certificate_arn or self._add_api_certificate(config, account),
            default_actions=[
                {
                    "type": "fixed-response",
                    "fixed_response": {"content_type": "text/plain", "status_code": "404"},
                }
            ],
            opts=self.child(),
        )
        self.names: list[pulumi.Input[str]] = [balancer.dns_name]
        """Every DNS name that resolves to the load balancer."""
        if config.domain:
            self._add_name("api", config.domain, config.hosted_zone_id, balancer)
        if ports:
            wildcard = f"*.{ports.domain}"
            self._add_name("ports", wildcard, ports.hosted_zone_id, balancer)
            aws.lb.ListenerCertificate(
                f"{scheme}-ports",
                listener_arn=listener.arn,
                certificate_arn=ports.certificate_arn
                or self._add_certificate("ports", wildcard, str(ports.hosted_zone_id)),
                opts=self.child(),
            )
        self._scheme, self._ports, self._listener = scheme, ports, listener
        self.balancer, self.targets = balancer, targets
        self.dns_name = balancer.dns_name
        self.url = pulumi.Output.concat("https://", config.domain or balancer.dns_name)
        self.register_outputs({})

    def add_routes(self, after: list[pulumi.Resource]) -> list[pulumi.Resource]:
        """Forward the published routes, once `after` is ready to serve them. Return the rules."""
        scheme = self._scheme
        routes: dict[str, aws.lb.ListenerRuleConditionArgsDict] = {
            scheme: {"path_pattern": {"values": _PUBLISHED_PATHS}},
            # A request with this header is for an exposed port, whatever its path.
            f"{scheme}-ports-by-header": {
                "http_header": {"http_header_name": SANDBOX_HEADER, "values": ["*"]}
            },
        }
        if self._ports:
            wildcard = f"*.{self._ports.domain}"
            routes[f"{scheme}-ports-by-name"] = {"host_header": {"values": [wildcard]}}
        console: aws.lb.ListenerRuleConditionArgsDict = {"path_pattern": {"values": _CONSOLE_PATHS}}
        # No two rules may share a priority, even for a moment, so no setting may renumber a rule.
        by_priority = (
            *enumerate(routes.items(), start=100),
            (150, (f"{scheme}-console", console)),
            *enumerate(_e2b_routes(scheme).items(), start=200),
        )
        return [
            aws.lb.ListenerRule(
                name,
                listener_arn=self._listener.arn,
                priority=priority,
                conditions=[condition],
                actions=[{"type": "forward", "target_group_arn": self.targets.arn}],
                opts=self.child(after),
            )
            for priority, (name, condition) in by_priority
        ]

    def _add_name(
        self, purpose: str, domain: str, zone_id: str | None, balancer: aws.lb.LoadBalancer
    ) -> None:
        self.names.append(domain)
        if zone_id:
            alias: aws.route53.RecordAliasArgsDict = {
                "name": balancer.dns_name,
                "zone_id": balancer.zone_id,
                "evaluate_target_health": False,
            }
            aws.route53.Record(
                purpose, zone_id=zone_id, name=domain, type="A", aliases=[alias], opts=self.child()
            )

    def _add_api_certificate(self, config: ApiConfig, account: Account) -> pulumi.Output[str]:
        if config.domain and config.hosted_zone_id:
            return self._add_certificate("api", config.domain, config.hosted_zone_id)
        return self._add_private_certificate(account)

    def _add_certificate(self, purpose: str, domain: str, zone_id: str) -> pulumi.Output[str]:
        certificate = aws.acm.Certificate(
            purpose, domain_name=domain, validation_method="DNS", opts=self.child()
        )
        challenge = certificate.domain_validation_options[0]
        validation_record = aws.route53.Record(
            f"{purpose}-certificate-validation",
            zone_id=zone_id,
            name=challenge.resource_record_name,
            type=challenge.resource_record_type,
            records=[challenge.resource_record_value],
            ttl=300,
            allow_overwrite=True,
            opts=self.child(),
        )
        return aws.acm.CertificateValidation(
            purpose,
            certificate_arn=certificate.arn,
            validation_record_fqdns=[validation_record.fqdn],
            opts=self.child(),
        ).certificate_arn

    def _add_private_certificate(self, account: Account) -> pulumi.Output[str]:
        # A wildcard, so that the certificate still matches a replaced load balancer. Every run
        # issues a certificate. Ignoring changes keeps the certificate of the first run.
        issued = issue_private_certificate(
            f"*.{account.region}.elb.amazonaws.com", f"Fireyard {account.scope.name}"
        )
        certificate = aws.acm.Certificate(
            "private",
            private_key=pulumi.Output.secret(issued.private_key),
            certificate_body=issued.certificate,
            certificate_chain=issued.ca_certificate,
            opts=self.child(ignore_changes=["privateKey", "certificateBody", "certificateChain"]),
        )
        self.ca_certificate = certificate.certificate_chain
        return certificate.arn


def _e2b_routes(scheme: str) -> dict[str, aws.lb.ListenerRuleConditionArgsDict]:
    routes: dict[str, aws.lb.ListenerRuleConditionArgsDict] = {
        f"{scheme}-e2b-by-header": {
            "http_header": {"http_header_name": e2b.SANDBOX_HEADER, "values": ["*"]}
        }
    }
    for number, start in enumerate(range(0, len(e2b.PATHS), _VALUES_PER_CONDITION)):
        paths = list(e2b.PATHS[start : start + _VALUES_PER_CONDITION])
        routes[f"{scheme}-e2b-{number}"] = {"path_pattern": {"values": paths}}
    return routes
