#!/usr/bin/env bash
# Installs the pinned releases of Firecracker and its jailer, after verifying their checksums.

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

install_release() {
    local version=$1 url=$2 sha256=$3 folder=$4 program
    curl --fail --silent --show-error --location --retry 5 --output "$scratch/release" "$url"
    echo "$sha256  $scratch/release" | sha256sum --check
    tar --extract --gzip --file "$scratch/release" --directory "$scratch"
    for program in firecracker jailer; do
        install -D --mode 0755 \
            "$scratch/release-$version-x86_64/$program-$version-x86_64" "$folder/$program"
    done
}

install_release "$FIRECRACKER_VERSION" "$FIRECRACKER_URL" "$FIRECRACKER_SHA256" /opt/firecracker

# Stored snapshots may still need earlier releases.
while read -r version url sha256; do
    if [[ $version ]]; then
        install_release "$version" "$url" "$sha256" "/opt/firecracker/earlier/$version"
    fi
done <<<"${EARLIER_FIRECRACKERS:-}"
