#!/bin/sh
# Runs inside the new root, once its packages are installed.
set -eu

useradd --create-home --uid 1000 --shell /bin/bash user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 0440 /etc/sudoers.d/user

# The machine is disposable, so pip may install outside a virtual environment.
printf '[global]\nbreak-system-packages = true\n' >/etc/pip.conf

# `fireyard sandbox ssh` runs sshd for one connection at a time, with a new host key.
rm /etc/ssh/ssh_host_* /etc/systemd/system/sshd.service /etc/systemd/system/*.wants/ssh.service

# Nothing of the machine that built the image stays in it.
echo sandbox >/etc/hostname
: >/etc/resolv.conf
printf '127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n' >/etc/hosts
