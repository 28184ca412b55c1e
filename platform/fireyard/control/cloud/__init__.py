"""Where hosts come from: Auto Scaling groups, or the launcher of a one-machine platform."""

from fireyard.control.cloud.folder import FolderCloud
from fireyard.control.cloud.provider import Cloud, GroupSettings


def open_cloud(groups: list[GroupSettings], local_group: GroupSettings | None) -> Cloud | None:
    """Return the configured cloud. With none, hosts register themselves and are never scaled."""
    if groups:
        from fireyard.control.cloud.aws import AutoScaling  # boto3 is slow to load.

        return AutoScaling(groups)
    return FolderCloud(local_group) if local_group else None
