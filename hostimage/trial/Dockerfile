# PostgreSQL and MinIO, for a stack that is given no database or object store.
# The parent is the platform's image, whose layers a node has already. `scripts/images` builds it.
ARG PLATFORM
FROM ${PLATFORM}
ARG MINIO_URL MINIO_SHA256

USER 0
RUN mkdir -p /etc/postgresql-common \
    && echo 'create_main_cluster = false' >/etc/postgresql-common/createcluster.conf \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        -o Dpkg::Options::=--force-confold postgresql-15 zstd \
    && rm -rf /var/lib/apt/lists/*
# A conda package is a zip file, with the program inside a tar file.
RUN cd "$(mktemp -d)" \
    && curl --fail --silent --show-error --location --retry 5 --output minio.zip "$MINIO_URL" \
    && echo "$MINIO_SHA256  minio.zip" | sha256sum --check \
    && python -m zipfile --extract minio.zip . \
    && tar --extract --file pkg-*.tar.zst --directory /usr bin/minio \
    && rm -r "$PWD"
COPY --chmod=0755 run-database.sh /usr/bin/run-database
COPY --chmod=0755 run-objects.sh /usr/bin/run-objects
USER 10001:10001
