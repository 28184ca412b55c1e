"""Recorded shell sessions on the nodes, through AWS Systems Manager."""

import pulumi
import pulumi_aws as aws

from infra.aws.account import Account
from infra.aws.iam import allow
from infra.aws.log_groups import log_group
from infra.component import Component
from infra.config.aws import AwsConfig


class Sessions(Component):
    """A session document that streams commands and their output to a log group."""

    def __init__(self, config: AwsConfig, account: Account) -> None:
        super().__init__(account.scope, "sessions")
        path, days = f"/fireyard/{account.scope.name}/sessions", config.monitoring.log_days
        logs = log_group(self, account, "sessions", path, days, config.production)
        self.log_group = logs.name
        self.document_name = aws.ssm.Document(
            "shell",
            name=f"{account.name}-shell",
            document_type="Session",
            content=pulumi.Output.json_dumps(
                {
                    "schemaVersion": "1.0",
                    "description": "A recorded shell on a Fireyard node",
                    "sessionType": "Standard_Stream",
                    "inputs": {
                        "cloudWatchLogGroupName": logs.name,
                        "cloudWatchStreamingEnabled": True,
                        # True demands a log group with a KMS key of its own.
                        "cloudWatchEncryptionEnabled": account.keys.logs_arn is not None,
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
