#!/usr/bin/env bash
# Installs packages and kernel arguments, and adjusts the parent image's services.
# This is the only step specific to Amazon Linux 2023.
# The package repositories are signed, and locked to the release of the parent image.

dnf install -y spal-release # btrfs-progs is not in the core repository.
dnf install -y btrfs-progs microcode_ctl

if ! modinfo btrfs kvm_intel kvm_amd tun nft_reject_inet nft_tproxy >/dev/null; then
    kernel=$(rpm --query --file --queryformat '%{NAME}' "/boot/vmlinuz-$(uname -r)")
    dnf install -y "$kernel-modules-extra-$(uname -r)"
fi

grubby --update-kernel=ALL --args="$(grep -v '^#' kernel-arguments | xargs)"

# Operators connect through Session Manager, which records their sessions.
systemctl mask sshd.service sshd.socket \
    ec2-instance-connect.service ec2-instance-connect-harvest-hostkeys.service

# nodeadm tries once, and kubelet never starts if nodeadm fails. The commands are read from the
# parent image, because nodeadm's arguments change between releases.
for unit in nodeadm-config.service nodeadm-run.service; do
    mkdir -p "/etc/systemd/system/$unit.d"
    {
        printf '[Service]\nExecStart=\n'
        systemctl cat "$unit" | grep '^ExecStart=' |
            sed 's|^ExecStart=/|ExecStart=/bin/bash /usr/local/lib/fireyard/retry.sh /|'
    } >"/etc/systemd/system/$unit.d/retry.conf"
done
