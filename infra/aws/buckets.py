"""S3 buckets with secure defaults."""

import pulumi
import pulumi_aws as aws

from infra.aws.iam import document
from infra.component import Component


def private_bucket(
    owner: Component, name: str, key_arn: pulumi.Input[str] | None, is_protected: bool
) -> aws.s3.Bucket:
    """Declare a bucket that is encrypted, never public, and reachable only over TLS."""
    bucket = aws.s3.Bucket(
        f"fireyard-{name}", force_destroy=not is_protected, opts=owner.child(protect=is_protected)
    )
    not_public = aws.s3.BucketPublicAccessBlock(
        name,
        bucket=bucket.id,
        block_public_acls=True,
        block_public_policy=True,
        ignore_public_acls=True,
        restrict_public_buckets=True,
        opts=owner.child(),
    )
    aws.s3.BucketServerSideEncryptionConfiguration(
        name,
        bucket=bucket.id,
        rules=[
            {
                "apply_server_side_encryption_by_default": {
                    "sse_algorithm": "aws:kms" if key_arn else "AES256",
                    "kms_master_key_id": key_arn,
                },
                "bucket_key_enabled": key_arn is not None,
            }
        ],
        opts=owner.child(),
    )
    only_tls = {
        "Effect": "Deny",
        "Principal": "*",
        "Action": "s3:*",
        "Resource": [bucket.arn, pulumi.Output.concat(bucket.arn, "/*")],
        "Condition": {"Bool": {"aws:SecureTransport": "false"}},
    }
    aws.s3.BucketPolicy(
        name, bucket=bucket.id, policy=document(only_tls), opts=owner.child([not_public])
    )
    return bucket


def keep_versions(owner: Component, name: str, bucket: aws.s3.Bucket, days: int) -> None:
    """Keep each overwritten or deleted object for some days, and drop abandoned uploads."""
    versioning = aws.s3.BucketVersioning(
        name, bucket=bucket.id, versioning_configuration={"status": "Enabled"}, opts=owner.child()
    )
    aws.s3.BucketLifecycleConfiguration(
        name,
        bucket=bucket.id,
        rules=[
            {
                "id": "abandoned-uploads",
                "status": "Enabled",
                "filter": {"prefix": ""},
                "abort_incomplete_multipart_upload": {"days_after_initiation": 1},
            },
            {
                "id": "old-versions",
                "status": "Enabled",
                "filter": {"prefix": ""},
                "noncurrent_version_expiration": {"noncurrent_days": days},
                "expiration": {"expired_object_delete_marker": True},
            },
        ],
        opts=owner.child([versioning]),
    )
