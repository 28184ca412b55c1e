#!/usr/bin/env bash
# Verifies the image, so that a fault fails the build and not a host twenty minutes into its boot.
# The builder has no KVM, so fireyard-kvm.service checks KVM on each host.

modinfo --filename btrfs kvm_intel kvm_amd tun nft_reject_inet nft_tproxy
for program in firecracker jailer; do
    "/opt/firecracker/$program" --version | grep --fixed-strings " $FIRECRACKER_VERSION"
done
systemd-analyze verify /etc/systemd/system/fireyard-*.service

scratch=$(mktemp -d --tmpdir=/var/tmp)
truncate --size 256M "$scratch/image"
mkfs.btrfs --quiet "$scratch/image"
mkdir "$scratch/volume"
mount -o loop "$scratch/image" "$scratch/volume"
trap 'umount "$scratch/volume" && rm -r "$scratch"' EXIT
head --bytes 1M /dev/urandom >"$scratch/volume/original"
cp --reflink=always "$scratch/volume/original" "$scratch/volume/clone"
