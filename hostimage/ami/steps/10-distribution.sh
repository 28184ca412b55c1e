#!/usr/bin/env bash
# Installs packages and kernel arguments. This is the only step specific to Amazon Linux 2023.
# The package repositories are signed, and locked to the release of the parent image.

dnf install -y spal-release # btrfs-progs is not in the core repository.
dnf install -y btrfs-progs microcode_ctl

if ! modinfo btrfs kvm_intel kvm_amd tun nft_reject_inet nft_tproxy >/dev/null; then
    kernel=$(rpm --query --file --queryformat '%{NAME}' "/boot/vmlinuz-$(uname -r)")
    dnf install -y "$kernel-modules-extra-$(uname -r)"
fi

grubby --update-kernel=ALL --args="$(grep -v '^#' kernel-arguments | xargs)"
