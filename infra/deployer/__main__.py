"""Print or write the IAM policies for the roles that preview and deploy one stack."""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path

from infra.deployer.policies import build_policies, size_of

_KEY = r"arn:[\w-]+:kms:[\w-]+:\d{12}:key/[\w-]+", "a KMS key's ARN"
_BUCKET = r"[a-z0-9][a-z0-9.-]{2,62}", "a bucket's name"
_REQUIRED = ("account", "region", "stack")
_REPEATABLE = ("key", "hosted_zone")
# The patterns admit no wildcard, which would silently widen a policy.
_OPTIONS = {
    "account": (r"\d{12}", "a 12-digit account id", "the AWS account"),
    "region": (r"[a-z]{2}(-[a-z]+)+-\d", "a region", "aws:region"),
    "stack": (r"[A-Za-z0-9][\w.-]*", "a stack's name", "the Pulumi stack"),
    "boundary": (
        r"arn:[\w-]+:iam::(\d{12}|aws):policy/[\w+=,.@/-]+",
        "a policy's ARN",
        "iam.permissionsBoundary",
    ),
    "role_path": (r"/([\w+=,.@-]+/)*", "a path between slashes", "iam.rolePath"),
    "key": (*_KEY, "each key in `keys`"),
    "hosted_zone": (r"Z[A-Z0-9]+", "a hosted zone's id", "each hostedZoneId"),
    "vpc": (r"vpc-[0-9a-f]+", "a VPC's id", "network.existing.vpcId"),
    "bucket": (*_BUCKET, "bucket.existing.name"),
    "database_security_group": (
        r"sg-[0-9a-f]+",
        "a security group's id",
        "database.existing.securityGroupId",
    ),
    "state_bucket": (*_BUCKET, "the bucket that holds Pulumi's state, under STACK/"),
    "state_key": (*_KEY, "the key of Pulumi's secrets provider"),
}


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise argparse.ArgumentTypeError(f"{value!r} is not {expected}")
        return value

    return check


def _partition_of(region: str) -> str:
    if region.startswith("us-gov-"):
        return "aws-us-gov"
    return "aws-cn" if region.startswith("cn-") else "aws"


def main(arguments: list[str] | None = None) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser("scripts/deployer-policy", description=__doc__)
    for name, (pattern, expected, meaning) in _OPTIONS.items():
        parser.add_argument(
            "--" + name.replace("_", "-"),
            type=_matching(pattern, expected),
            action="append",
            default=[],
            required=name in _REQUIRED,
            help=meaning,
        )
    parser.add_argument("--out", type=Path, help="write one file for each policy to this folder")
    values = vars(parser.parse_args(arguments))
    folder = values.pop("out")
    for name, given in values.items():
        if given[1:] and name not in _REPEATABLE:
            parser.error(f"give --{name.replace('_', '-')} only once")
    values["role_path"] = values["role_path"] or ["/"]
    policies = build_policies(values | {"partition": [_partition_of(values["region"][0])]})

    if folder is None:
        print(json.dumps(policies, indent=2))
        return
    # A leftover policy from an earlier run would be attached along with the new policies.
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} is not an empty folder. Give --out a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, policy in policies.items():
        path = folder / f"{name}.json"
        path.write_text(json.dumps(policy, indent=2) + "\n")
        print(f"{path}  {size_of(policy)} characters")


if __name__ == "__main__":
    main()
