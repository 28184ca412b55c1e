"""The delivery of alerts through SNS, and an alarm that fires when delivery stops."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pulumi
import pulumi_aws as aws
import yaml

from infra.aws.account import Account
from infra.aws.endpoint import Endpoint
from infra.aws.iam import allow, document
from infra.component import Component
from infra.config.aws import AwsMonitoringConfig
from infra.monitoring.metrics import Metrics

_RULES = Path(__file__).with_name("alerts.yaml")
_SILENT_MINUTES = 5
# By severity. A repeat waits for the group's interval, so heartbeats are 1 or 2 minutes apart.
_TIMING = {
    "page": {"group_wait": "30s", "group_interval": "5m", "repeat_interval": "4h"},
    "ticket": {"group_wait": "30s", "group_interval": "30m", "repeat_interval": "24h"},
    "heartbeat": {"group_wait": "1s", "group_interval": "1m", "repeat_interval": "1m"},
}
_MESSAGE = """\
{{ range .Alerts -}}
{{ .Status | toUpper }}: {{ .Annotations.summary }}
Runbook: {{ .Annotations.runbook }}
Since: {{ .StartsAt.UTC.Format "2006-01-02 15:04:05" }} UTC
Labels:{{ range .Labels.SortedPairs }} {{ .Name }}={{ .Value }}{{ end }}

{{ end -}}
"""


@dataclass(frozen=True)
class _Signal:
    """A CloudWatch metric that is above zero while the platform is alive."""

    namespace: str
    metric: str
    dimensions: Mapping[str, pulumi.Input[str]]


class Alerting(Component):
    """The alert rules, an SNS topic for each severity, and the missing-heartbeat alarm.

    With no managed Prometheus there are no rules, and the heartbeat is the load balancer's check.
    """

    def __init__(
        self,
        config: AwsMonitoringConfig,
        account: Account,
        metrics: Metrics | None,
        endpoint: Endpoint,
        watched: list[pulumi.Resource],
    ) -> None:
        """Declare alerting. Nobody is paged before `watched` exists, or while it is destroyed."""
        super().__init__(account.scope, "alerting")
        self._account, self._metrics = account, metrics
        self._runbooks_url = config.runbooks_url or "runbooks"
        self._alarm_name = f"{account.name}-heartbeat-missing"
        self.topics = {
            # Not encrypted: neither service that publishes may use SNS's default key.
            severity: aws.sns.Topic(f"fireyard-{severity}", opts=self.child())
            for severity in (_TIMING if metrics else ["page"])
        }
        ready = [self._allow_publishing(severity) for severity in self.topics]
        self._subscribe("page", config.page_to, after=watched)
        if metrics:
            self._subscribe("ticket", config.ticket_to, after=watched)
            rules = self._add_rules(metrics.workspace, after=ready)
            watched = [rules, metrics, *watched]
            problem = "control is down, or alerts cannot be sent"
            signal = _Signal(
                "AWS/SNS", "NumberOfMessagesPublished", {"TopicName": self.topics["heartbeat"].name}
            )
        else:
            problem = "the load balancer cannot reach control"
            targets = {
                "LoadBalancer": endpoint.balancer.arn_suffix,
                "TargetGroup": endpoint.targets.arn_suffix,
            }
            signal = _Signal("AWS/ApplicationELB", "HealthyHostCount", targets)
        self.alarm = aws.cloudwatch.MetricAlarm(
            "heartbeat-missing",
            name=self._alarm_name,
            alarm_description=(
                f"No heartbeat for {_SILENT_MINUTES} minutes: {problem}. "
                f"Runbook: {self._runbooks_url}/heartbeat-missing.md"
            ),
            namespace=signal.namespace,
            metric_name=signal.metric,
            dimensions=signal.dimensions,
            statistic="Sum",
            period=60,
            evaluation_periods=_SILENT_MINUTES,
            comparison_operator="LessThanThreshold",
            threshold=1,
            treat_missing_data="breaching",  # SNS reports nothing for a silent topic, and not zero.
            alarm_actions=[self.topics["page"].arn],
            ok_actions=[self.topics["page"].arn],
            opts=self.child(watched),
        )
        self.register_outputs({})

    def _add_rules(
        self, workspace: aws.amp.Workspace, after: list[pulumi.Resource]
    ) -> pulumi.Resource:
        routes = aws.amp.AlertManagerDefinition(
            "fireyard",
            workspace_id=workspace.id,
            definition=pulumi.Output.all(
                **{severity: topic.arn for severity, topic in self.topics.items()}
            ).apply(lambda arns: _definition(arns, self._account)),
            opts=self.child(after),
        )
        return aws.amp.RuleGroupNamespace(
            "fireyard",
            name="fireyard",
            workspace_id=workspace.id,
            data=_RULES.read_text().replace(" runbooks/", f" {self._runbooks_url}/"),
            opts=self.child([routes]),
        )

    def _allow_publishing(self, severity: str) -> pulumi.Resource:
        account, topic = self._account, self.topics[severity]
        alarms = f"arn:{account.partition}:cloudwatch:{account.region}:{account.id}:alarm"
        publishers: dict[str, tuple[list[str], pulumi.Input[str]]] = {}
        if self._metrics:
            workspace = self._metrics.workspace.arn
            publishers["aps"] = (["sns:GetTopicAttributes", "sns:Publish"], workspace)
        if severity == "page":
            publishers["cloudwatch"] = (["sns:Publish"], f"{alarms}:{self._alarm_name}")
        statements = [
            allow(
                actions,
                topic.arn,
                Sid=service,
                Principal={"Service": f"{service}.amazonaws.com"},
                Condition={
                    "ArnEquals": {"aws:SourceArn": source},
                    "StringEquals": {"aws:SourceAccount": account.id},
                },
            )
            for service, (actions, source) in publishers.items()
        ]
        return aws.sns.TopicPolicy(
            severity, arn=topic.arn, policy=document(*statements), opts=self.child()
        )

    def _subscribe(
        self, severity: str, destinations: Sequence[str], after: list[pulumi.Resource]
    ) -> None:
        for destination in dict.fromkeys(destinations):
            is_url = destination.startswith("https://")
            # A pager's URL is its password, so keep it out of names and of plain-text state.
            digest = hashlib.sha256(destination.encode()).hexdigest()[:12]
            aws.sns.TopicSubscription(
                f"{severity}-{digest}",
                topic=self.topics[severity].arn,
                protocol="https" if is_url else "email",
                endpoint=pulumi.Output.secret(destination),
                endpoint_auto_confirms=is_url,
                opts=self.child(after),
            )


def _definition(topic_arns: Mapping[str, str], account: Account) -> str:
    # SNS rejects a subject of 100 characters or more.
    subject = (
        f"[fireyard-{account.scope.name[:20]}] "
        '{{ .Status | toUpper }}: {{ printf "%.55s" .CommonLabels.alertname }}'
    )
    receivers = [
        {
            "name": severity,
            "sns_configs": [
                {
                    "topic_arn": topic_arns[severity],
                    "sigv4": {"region": account.region},
                    "subject": subject,
                    "message": _MESSAGE,
                    "send_resolved": severity != "heartbeat",  # A resolution is not a heartbeat.
                }
            ],
        }
        for severity in _TIMING
    ]
    route = {
        "receiver": "page",  # So an alert with a misspelt severity is not lost.
        "group_by": ["alertname"],
        **_TIMING["page"],
        "routes": [
            {"receiver": severity, "matchers": [f'severity="{severity}"'], **_TIMING[severity]}
            for severity in ("ticket", "heartbeat")
        ],
    }
    configuration = yaml.safe_dump({"route": route, "receivers": receivers})
    return yaml.safe_dump({"alertmanager_config": configuration}, default_style="|")
