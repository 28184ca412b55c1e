"""Delete a stack's old AMIs and container images: `python -m fireyard.control.cloud.expire_images`.

Deleting an Image Builder image leaves its AMI and its container image behind. An ECR lifecycle rule
cannot do this job, because the rule would also delete an image that another stack has pinned.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated

import boto3
from pydantic import Field, PositiveInt

from fireyard.control.cloud.aws_calls import Record, call_aws, read_pages
from fireyard.control.cloud.provider import CloudError
from fireyard.serving.process import prepare_process
from fireyard.serving.settings import Settings

log = logging.getLogger(__name__)

RELEASES_PATH = "/fireyard/releases"
"""Every stack records the AMI and the container image that it runs under this SSM path."""

_STACK_TAG = "fireyard-stack"
_LIVE_STATES = ["pending", "running", "shutting-down", "stopping", "stopped"]
_HARMLESS_ECR_FAILURES = ("ImageNotFound", "ImageReferencedByManifestList")


class ExpirySettings(Settings):
    """Which images belong to the stack, and how many to keep."""

    ami_name_prefix: Annotated[str, Field(pattern=r"^[^*?]+$")]
    """The start of the names of the stack's AMIs, such as `fireyard-dev-host-`."""
    image_repository: str
    """The name of the stack's ECR repository."""
    keep_images: PositiveInt = 5
    """The newest AMIs and the newest container images are always kept, this many of each."""
    keep_image_days: Annotated[int, Field(ge=2, le=36500)] = 30
    """An image is kept this long after it was made or used. AWS reports a use up to a day late."""


@dataclass(frozen=True)
class Image:
    """An AMI or a container image."""

    id: str
    """The AMI's id, or the container image's digest."""
    created_at: datetime
    last_used_at: datetime | None
    is_in_use: bool
    snapshots: tuple[str, ...] = ()


def choose_expired(images: Iterable[Image], keep: int, cutoff: datetime) -> list[Image]:
    """Return the unused images beyond the newest `keep`, if made and last used before `cutoff`."""
    newest_first = sorted(images, key=lambda image: image.created_at, reverse=True)
    return [
        image
        for image in newest_first[keep:]
        if not image.is_in_use
        and image.created_at < cutoff
        and (image.last_used_at is None or image.last_used_at < cutoff)
    ]


class ImageStore:
    """The stack's images in EC2 and ECR. Every method may raise `CloudError`."""

    def __init__(self, session: boto3.Session, settings: ExpirySettings) -> None:
        self._settings = settings
        self._ec2 = session.client("ec2")
        self._ecr = session.client("ecr")
        self._ssm = session.client("ssm")

    def read_releases(self) -> list[str]:
        """Return the values that the account's stacks have recorded under `RELEASES_PATH`."""
        parameters = read_pages(
            "GetParametersByPath",
            lambda: self._ssm.get_parameters_by_path,
            "Parameters",
            Path=RELEASES_PATH,
            Recursive=True,
            WithDecryption=True,
        )
        if values := [parameter["Value"].strip() for parameter in parameters]:
            return values
        raise CloudError(
            f"There is no SSM parameter under {RELEASES_PATH}/, so the images in use are unknown. "
            "Run `pulumi up --refresh` to record the stack's release."
        )

    def list_amis(self, releases: list[str]) -> list[Image]:
        """Return the stack's AMIs."""
        prefix = self._settings.ami_name_prefix
        amis = read_pages(
            "DescribeImages",
            lambda: self._ec2.describe_images,
            "Images",
            Owners=["self"],
            Filters=[
                {"Name": "name", "Values": [f"{prefix}*"]},
                {"Name": "state", "Values": ["available"]},
            ],
        )
        return [self._read_ami(ami, releases) for ami in amis if _is_tagged_for(ami, prefix)]

    def list_container_images(self, releases: list[str]) -> list[Image]:
        """Return the repository's images, without artifacts such as signatures."""
        details = read_pages(
            "DescribeImages (ECR)",
            lambda: self._ecr.describe_images,
            "imageDetails",
            token="nextToken",
            repositoryName=self._settings.image_repository,
        )
        return [
            _read_container_image(detail, releases)
            for detail in details
            if "subjectManifestDigest" not in detail
        ]

    def delete_ami(self, ami: Image) -> None:
        """Deregister an AMI, and delete its snapshots unless another AMI shares them."""
        # One call does both, so that an interruption cannot leave snapshots that no AMI names.
        reply = call_aws(
            "DeregisterImage",
            lambda: self._ec2.deregister_image,
            ImageId=ami.id,
            DeleteAssociatedSnapshots=True,
        )
        results = {
            it["SnapshotId"]: it["ReturnCode"] for it in reply.get("DeleteSnapshotResults", [])
        }
        for snapshot in ami.snapshots:
            if results.get(snapshot) not in ("success", "skipped"):
                call_aws(
                    f"DeleteSnapshot of {snapshot}",
                    lambda: self._ec2.delete_snapshot,
                    SnapshotId=snapshot,
                )
        log.info("deleted AMI %s, made on %s", ami.id, ami.created_at.date())

    def delete_container_image(self, image: Image) -> None:
        """Delete a container image with all its tags, unless an image index refers to the image."""
        reply = call_aws(
            "BatchDeleteImage",
            lambda: self._ecr.batch_delete_image,
            repositoryName=self._settings.image_repository,
            imageIds=[{"imageDigest": image.id}],
        )
        failure = next(iter(reply.get("failures", [])), None)
        if failure is None:
            log.info("deleted container image %s, made on %s", image.id, image.created_at.date())
        elif (code := failure["failureCode"]) not in _HARMLESS_ECR_FAILURES:
            raise CloudError(f"BatchDeleteImage was refused ({code}): {failure['failureReason']}")

    def _read_ami(self, ami: Record, releases: list[str]) -> Image:
        launched_at = ami.get("LastLaunchedTime")
        disks = [mapping.get("Ebs", {}) for mapping in ami.get("BlockDeviceMappings", [])]
        return Image(
            id=ami["ImageId"],
            created_at=datetime.fromisoformat(ami["CreationDate"]),
            last_used_at=datetime.fromisoformat(launched_at) if launched_at else None,
            is_in_use=any(ami["ImageId"] in release for release in releases)
            or ami.get("DeregistrationProtection", "").startswith("enabled")
            or self._has_instances(ami["ImageId"]),
            snapshots=tuple(disk["SnapshotId"] for disk in disks if "SnapshotId" in disk),
        )

    def _has_instances(self, ami_id: str) -> bool:
        reservations = read_pages(
            "DescribeInstances",
            lambda: self._ec2.describe_instances,
            "Reservations",
            Filters=[
                {"Name": "image-id", "Values": [ami_id]},
                {"Name": "instance-state-name", "Values": _LIVE_STATES},
            ],
            MaxResults=100,
        )
        return any(reservation["Instances"] for reservation in reservations)


def _is_tagged_for(ami: Record, prefix: str) -> bool:
    """Return whether the AMI's stack is the stack that the prefix names.

    The prefix alone is not proof: `fireyard-dev-host-` also matches the stack `dev-host-2`.
    """
    tags = {tag["Key"]: tag["Value"] for tag in ami.get("Tags", [])}
    return _STACK_TAG in tags and f"-{tags[_STACK_TAG]}-" in prefix


def _read_container_image(detail: Record, releases: list[str]) -> Image:
    digest = detail["imageDigest"]
    tags = tuple(f"{detail['repositoryName']}:{tag}" for tag in detail.get("imageTags", []))
    return Image(
        id=digest,
        created_at=detail["imagePushedAt"],
        last_used_at=detail.get("lastRecordedPullTime"),
        is_in_use=any(digest in release or release.endswith(tags) for release in releases),
    )


def expire_images(session: boto3.Session, settings: ExpirySettings, now: datetime) -> None:
    """Delete the expired images. Every look-up comes first, so a failed look-up deletes nothing."""
    store = ImageStore(session, settings)
    try:
        releases = store.read_releases()
        kinds: list[tuple[list[Image], Callable[[Image], None]]] = [
            (store.list_amis(releases), store.delete_ami),
            (store.list_container_images(releases), store.delete_container_image),
        ]
    except CloudError as error:
        raise CloudError(f"No image was deleted. {error}") from error

    cutoff = now - timedelta(days=settings.keep_image_days)
    failures = []
    for images, delete in kinds:
        for image in choose_expired(images, settings.keep_images, cutoff):
            try:
                delete(image)
            except CloudError as error:
                failures.append(f"Could not delete {image.id}. {error}")
    if failures:
        raise CloudError("\n".join(failures))
    log.info("checked %d AMIs and %d container images", *(len(images) for images, _ in kinds))


def main() -> None:
    """Expire images once, and exit with 1 if a call to AWS fails."""
    prepare_process()
    settings = ExpirySettings.load_for_program()
    try:
        expire_images(boto3.Session(), settings, datetime.now(UTC))
    except CloudError as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main()
