# The platform's image, plus what the host AMI provides on AWS. `scripts/images` builds it.
ARG PLATFORM
FROM ${PLATFORM}

USER 0
RUN apt-get update \
    && apt-get install -y --no-install-recommends btrfs-progs kmod mount \
    && rm -rf /var/lib/apt/lists/*
COPY --chmod=0755 firecracker /opt/firecracker
COPY --chmod=0644 check_kvm.py /usr/local/lib/fireyard/check_kvm.py
USER 10001:10001
