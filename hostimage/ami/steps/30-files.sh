#!/usr/bin/env bash
# Copies root/ into the image, and enables the checks that run at boot.

(cd root && find . -type f -print0 | xargs -0 -I '{}' install -D --mode 0644 '{}' '/{}')

systemctl enable fireyard-kvm.service fireyard-volume.service
# Swap would write guests' memory to a disk.
systemctl mask swap.target
