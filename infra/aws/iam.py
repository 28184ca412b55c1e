"""IAM roles and policy documents."""

from collections.abc import Mapping, Sequence

import pulumi
import pulumi_aws as aws

from infra.aws.account import Account
from infra.component import Component

Statement = Mapping[str, object]

POD_IDENTITY = "pods.eks.amazonaws.com"
# The policies that every EKS node needs, and SSM for operators' shell sessions.
NODE_POLICIES = (
    "AmazonEKSWorkerNodePolicy",
    "AmazonEKS_CNI_Policy",
    "AmazonEC2ContainerRegistryPullOnly",
    "AmazonSSMManagedInstanceCore",
)


def allow(
    actions: Sequence[str],
    resource: pulumi.Input[str] | Sequence[pulumi.Input[str]],
    **more: object,
) -> Statement:
    """Return a statement that allows the actions. `more` adds fields, such as `Condition`."""
    return {"Effect": "Allow", "Action": list(actions), "Resource": resource, **more}


def document(*statements: Statement) -> pulumi.Output[str]:
    """Return the statements as a JSON policy document."""
    return pulumi.Output.json_dumps({"Version": "2012-10-17", "Statement": list(statements)})


class Role(Component):
    """A role that one AWS service may assume. Depend on this component to wait for its policies."""

    def __init__(
        self,
        name: str,
        account: Account,
        service: str,
        managed_policies: Sequence[str] = (),
        statements: Sequence[Statement] = (),
    ) -> None:
        super().__init__(account.scope, name)
        actions = ["sts:AssumeRole", *(["sts:TagSession"] if service == POD_IDENTITY else [])]
        role = aws.iam.Role(
            f"fireyard-{name}",
            path=None if account.iam.role_path == "/" else account.iam.role_path,
            permissions_boundary=account.iam.permissions_boundary,
            assume_role_policy=document(
                {"Effect": "Allow", "Action": actions, "Principal": {"Service": service}}
            ),
            opts=self.child(),
        )
        for policy in managed_policies:
            aws.iam.RolePolicyAttachment(
                f"{name}-{policy}",
                role=role.name,
                policy_arn=f"arn:{account.partition}:iam::aws:policy/{policy}",
                opts=self.child(),
            )
        if statements:
            # Release 0.1.0 gave this policy the bare name. Pulumi deletes that policy last, so old
            # pods keep their permissions until an upgrade has replaced them.
            aws.iam.RolePolicy(
                f"{name}-permissions",
                role=role.name,
                policy=document(*statements),
                opts=self.child(),
            )
        self.arn = role.arn
        self.name = role.name
        self.register_outputs({})
