#!/usr/bin/env bash
# Installs Fireyard into the container image. Runs as root, from the top of a copy of the sources.
# apt is already pinned to a dated snapshot; uv.lock has the hash of every Python package.
set -euo pipefail
umask 022
export DEBIAN_FRONTEND=noninteractive
# pip and uv would ignore a CA that the parent image trusts, such as that of a company's proxy.
export PIP_CERT=/etc/ssl/certs/ca-certificates.crt SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt

to_run=(bubblewrap e2fsprogs nftables python3 skopeo umoci util-linux)
to_build=(debian-archive-keyring lz4 mmdebstrap python3-venv)
apt-get install -y --no-install-recommends "${to_run[@]}" "${to_build[@]}"

python3 -m venv /tmp/uv
/tmp/uv/bin/pip install --no-cache-dir --require-hashes -r hostimage/container/uv.txt
export UV_PROJECT_ENVIRONMENT=/opt/fireyard/venv UV_PYTHON=/usr/bin/python3 UV_NO_CACHE=1
sync=(/tmp/uv/bin/uv sync --frozen --no-dev --extra server --no-editable --compile-bytecode)
# The build back end comes from the lock too, and is removed again by the second sync.
"${sync[@]}" --group build --no-install-project
"${sync[@]}" --group build --no-build-isolation
"${sync[@]}"

FIREYARD_DEBIAN_MIRROR=$(cat /etc/apt/sources.list) \
    /opt/fireyard/venv/bin/python -m fireyard.images /opt/fireyard/images

useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin fireyard
apt-get purge -y --auto-remove lz4 mmdebstrap python3-venv
rm -rf /tmp/uv /var/lib/apt/lists/*
