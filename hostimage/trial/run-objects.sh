#!/usr/bin/env bash
# Runs MinIO on /data, with the bucket `fireyard`.
set -euo pipefail
export HOME=/tmp MINIO_BROWSER=off MINIO_UPDATE=off

mkdir -p /data/objects/fireyard
exec minio server --address :9000 /data/objects
