"""A daily job that deletes the stack's old AMIs and container images."""

import pulumi
import pulumi_kubernetes as kubernetes

from infra.aws.account import Account
from infra.aws.cluster import Cluster
from infra.aws.iam import Statement, allow
from infra.component import Component
from infra.config.aws import ReleaseConfig
from infra.images.image_builder import RELEASES_PATH, Images
from infra.k8s.containers import PodSettings
from infra.k8s.names import Names
from infra.k8s.pods import job_pod

_APP = "image-expiry"


def expiry_statements(account: Account, images: Images) -> dict[str, list[Statement]]:
    """Return the job's IAM statements. The job can delete only what this stack has built."""
    in_region = {"StringEquals": {"aws:RequestedRegion": account.region}}
    is_own = {"StringEquals": {"aws:ResourceTag/fireyard-stack": account.scope.name}}
    ec2 = f"arn:{account.partition}:ec2:{account.region}:"
    releases = f"arn:{account.partition}:ssm:{account.region}:{account.id}:parameter{RELEASES_PATH}"
    return {
        _APP: [
            allow(["ec2:DescribeImages", "ec2:DescribeInstances"], "*", Condition=in_region),
            allow(["ec2:DeregisterImage"], f"{ec2}:image/*", Condition=is_own),
            allow(["ec2:DeleteSnapshot"], f"{ec2}:snapshot/*", Condition=is_own),
            allow(["ecr:BatchDeleteImage", "ecr:DescribeImages"], images.repository.arn),
            allow(["ssm:GetParametersByPath"], [releases, f"{releases}/*"]),
        ]
    }


class ImageExpiry(Component):
    """The CronJob that runs `fireyard.control.cloud.expire_images`."""

    def __init__(
        self,
        config: ReleaseConfig,
        account: Account,
        cluster: Cluster,
        images: Images,
        after: list[pulumi.Resource],
    ) -> None:
        super().__init__(account.scope, _APP, after, cluster.kubernetes)
        settings = PodSettings(
            {
                "AWS_DEFAULT_REGION": account.region,
                "FIREYARD_AMI_NAME_PREFIX": f"{account.name}-host-",
                "FIREYARD_IMAGE_REPOSITORY": images.repository.name,
                "FIREYARD_KEEP_IMAGES": str(config.keep_images),
                "FIREYARD_KEEP_IMAGE_DAYS": str(config.keep_image_days),
            }
        )
        command = ["python", "-m", "fireyard.control.cloud.expire_images"]
        pod = job_pod(_APP, images.container, command, settings)
        kubernetes.batch.v1.CronJob(
            _APP,
            metadata={"name": _APP, "namespace": Names().namespace},
            spec={
                "schedule": "17 3 * * *",
                "concurrency_policy": "Forbid",
                "job_template": {
                    "spec": {"template": pod, "backoff_limit": 2, "active_deadline_seconds": 3600}
                },
            },
            opts=self.child(),
        )
        self.register_outputs({})
