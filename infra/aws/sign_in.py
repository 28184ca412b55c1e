"""How the Kubernetes provider signs in to EKS: through the AWS CLI, not the AWS provider.

The CLI does not read the stack's `aws:` settings, so the two can act as different principals.
"""

import json
import re
import shutil
import subprocess
from collections.abc import Collection, Iterator

import pulumi

_CLI_SECONDS = 60


def token_arguments(cluster: str, region: str) -> list[str]:
    """Return the arguments with which the AWS CLI prints a token for the cluster."""
    role = _assumed_role()
    return [
        *("eks", "get-token", "--cluster-name", cluster),
        *_common_arguments(region),
        *(("--role-arn", role) if role else ()),
    ]


def check_sign_in(cluster: str, region: str, admin_arns: Collection[str]) -> Iterator[str]:
    """Yield the reason, if the AWS CLI would not sign in as one of the cluster's administrators."""
    if not shutil.which("aws"):
        yield "The AWS CLI is not on PATH. Install it: Pulumi signs in to the cluster through it."
        return
    try:
        if _assumed_role():
            _run_cli(
                token_arguments(cluster, region)
            )  # This assumes the role, and needs no cluster.
            return
        reply = _run_cli(["sts", "get-caller-identity", *_common_arguments(region)])
    except subprocess.TimeoutExpired:
        yield f"The AWS CLI cannot sign in to the cluster: no answer in {_CLI_SECONDS} seconds."
        return
    except subprocess.CalledProcessError as error:
        yield f"The AWS CLI cannot sign in to the cluster: {error.stderr.strip()}"
        return
    principal = _principal_of(json.loads(reply)["Arn"])
    if principal not in map(_principal_of, admin_arns):
        yield (
            f"The AWS CLI would sign in to the cluster as {principal}, which is not in "
            "fireyard:cluster.adminArns. Put the stack's credentials or roles in a profile in "
            "~/.aws/config, and set aws:profile instead. Pulumi and the CLI both use that profile."
        )


def _assumed_role() -> str | None:
    """Return the role in `aws:assumeRoles`, if `aws eks get-token` is able to assume it."""
    settings = pulumi.Config("aws")
    roles = settings.get_object("assumeRoles") or []
    if len(roles) != 1 or roles[0].get("externalId") or settings.get("assumeRoleWithWebIdentity"):
        return None
    role: str | None = roles[0].get("roleArn")
    return role


def _common_arguments(region: str) -> list[str]:
    profile = pulumi.Config("aws").get("profile")
    return ["--region", region, "--output", "json", *(("--profile", profile) if profile else ())]


def _run_cli(arguments: list[str]) -> str:
    return subprocess.run(
        ["aws", *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=True,
        timeout=_CLI_SECONDS,
    ).stdout


def _principal_of(arn: str) -> str:
    """Return a role's ARN without its path, which a session's ARN omits. A user's is unchanged."""
    arn = re.sub(r":sts::(\d+):assumed-role/([^/]+)/.*", r":iam::\1:role/\2", arn)
    return re.sub(r":role/.*/", ":role/", arn)
