"""Refusing the changes to a deployed stack that would lose data, or that AWS cannot make."""

import re
from collections.abc import Iterable, Iterator

import pulumi_aws as aws

from infra.aws.account import Account
from infra.config.aws import AwsConfig

_DATA_KEY_TAG = "fireyard-data-key"
_EXISTING_TAGS = {"database": "fireyard-existing-database", "bucket": "fireyard-existing-bucket"}


def data_tags(config: AwsConfig) -> dict[str, str]:
    """Return the tags with which the cluster records whose key, database and bucket it uses."""
    database, bucket = config.database.existing, config.bucket.existing
    tags = {
        _DATA_KEY_TAG: config.keys.data_arn,
        _EXISTING_TAGS["database"]: database and database.host,
        _EXISTING_TAGS["bucket"]: bucket and bucket.name,
    }
    return {key: value for key, value in tags.items() if isinstance(value, str)}


def version_numbers(version: str) -> tuple[int, ...]:
    """Return a version, such as 1.36 or 1.36.5-20261107, in a form that sorts."""
    return tuple(map(int, re.findall(r"\d+", version)))


def check_changes(config: AwsConfig, account: Account, is_new: bool) -> Iterator[str]:
    """Report each setting that cannot change from what is deployed."""
    yield from _check_removed_groups(config, account)
    if is_new:
        return
    cluster = aws.eks.get_cluster(name=account.name)
    deployed, wanted = cluster.tags or {}, data_tags(config)
    if deployed.get(_DATA_KEY_TAG) != wanted.get(_DATA_KEY_TAG):
        yield (
            "fireyard:keys.dataArn: another key would replace the database, and could not read the "
            f"stored data. The stack uses {deployed.get(_DATA_KEY_TAG, 'a key of its own')}."
        )
    for section, tag in _EXISTING_TAGS.items():
        if (tag in deployed) != (tag in wanted):
            yield (
                f"fireyard:{section}.existing: this cannot be added to or removed from a deployed "
                f"stack, which would lose the data in its {section}. Create a new stack."
            )
    step = version_numbers(config.cluster.version)[1] - version_numbers(cluster.version)[1]
    if step not in (0, 1):
        yield (
            f"fireyard:cluster.version: the cluster runs {cluster.version}, and EKS moves only to "
            f'the next version. To leave the cluster as it is, set "{cluster.version}".'
        )


def _check_removed_groups(config: AwsConfig, account: Account) -> Iterator[str]:
    """Report hosts of removed groups. Deleting a group would terminate them with no drain."""

    def hosts_of(groups: Iterable[str]) -> set[str]:
        return set(
            aws.ec2.get_instances(
                instance_tags={"fireyard-stack": account.scope.name},
                filters=[{"name": "tag:Name", "values": list(map(account.host_name_tag, groups))}],
            ).ids
        )

    # The remaining groups are listed twice, to exclude a host that starts or stops meanwhile.
    kept = hosts_of(config.host_groups)
    if orphans := sorted(hosts_of(["*"]) - kept - hosts_of(config.host_groups)):
        yield (
            f"fireyard:hostGroups: a removed group still has the hosts {', '.join(orphans)}, whose "
            "sandboxes would be lost. Put the group back with minSize and maxSize 0, run "
            "`pulumi up`, and remove the group when `fireyard fleet status` shows it empty."
        )
