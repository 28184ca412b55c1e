"""What the launch templates of control nodes and of hosts have in common."""

import pulumi_aws as aws

from infra.aws.account import Account

# A hop limit of 1 stops pods from getting the node's IAM credentials.
NODE_METADATA: aws.ec2.LaunchTemplateMetadataOptionsArgsDict = {
    "http_endpoint": "enabled",
    "http_tokens": "required",
    "http_put_response_hop_limit": 1,
}


def encrypted_disk(
    account: Account,
    device: str,
    size_gib: int,
    iops: int | None = None,
    mib_per_second: int | None = None,
) -> aws.ec2.LaunchTemplateBlockDeviceMappingArgsDict:
    """Return a gp3 disk, encrypted with `keys.ebsArn` or else the account's default EBS key."""
    return {
        "device_name": device,
        "ebs": {
            "volume_type": "gp3",
            "volume_size": size_gib,
            "iops": iops,
            "throughput": mib_per_second,
            "encrypted": "true",
            "kms_key_id": account.keys.ebs_arn,
            "delete_on_termination": "true",
        },
    }


def tag_specifications(
    account: Account, name: str
) -> list[aws.ec2.LaunchTemplateTagSpecificationArgsDict]:
    """Return the tags of everything that a launch creates."""
    return [
        {"resource_type": kind, "tags": account.tags | {"Name": name}}
        for kind in ("instance", "volume", "network-interface")
    ]
