"""Recorded shell sessions on the nodes, through AWS Systems Manager."""

import pulumi
import pulumi_aws as aws

from infra.aws.iam import allow
from infra.component import Component
from infra.config.schema import StackConfig


class Sessions(Component):
    """A session document that streams commands and their output to a log group."""

    def __init__(self, config: StackConfig) -> None:
        super().__init__("sessions")
        logs = aws.cloudwatch.LogGroup(
            "sessions",
            name=f"/fireyard/{pulumi.get_stack()}/sessions",
            retention_in_days=config.monitoring.log_days,
            opts=self.child(protect=config.production),
        )
        self.log_group = logs.name
        self.document_name = aws.ssm.Document(
            "shell",
            name=f"fireyard-{pulumi.get_stack()}-shell",
            document_type="Session",
            content=pulumi.Output.json_dumps(
                {
                    "schemaVersion": "1.0",
                    "description": "A recorded shell on a Fireyard node",
                    "sessionType": "Standard_Stream",
                    "inputs": {
                        "cloudWatchLogGroupName": logs.name,
                        "cloudWatchStreamingEnabled": True,
                        # True would demand a log group with a KMS key of its own.
                        "cloudWatchEncryptionEnabled": False,
                    },
                }
            ),
            opts=self.child(),
        ).name
        write = ["logs:CreateLogStream", "logs:DescribeLogStreams", "logs:PutLogEvents"]
        self.node_statements = [
            allow(["logs:DescribeLogGroups"], "*"),
            allow(write, [logs.arn, pulumi.Output.concat(logs.arn, ":log-stream:*")]),
        ]
        """The permissions that a node's SSM agent needs to write the session log."""
        self.register_outputs({})
