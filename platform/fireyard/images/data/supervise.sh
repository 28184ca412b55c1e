#!/.fireyard/busybox sh
# shellcheck shell=dash
# Process 1, which even root cannot kill. It reaps orphans and restarts the agent.

drive=/.fireyard
# Container engines need mounts to propagate.
$drive/busybox mount --make-rshared /
# The image's own modprobe looks here. An image may have a file in the way.
$drive/busybox mkdir -p /lib/modules &&
    $drive/busybox ln -s $drive/lib/modules/* /lib/modules/ 2>/dev/null

while :; do
    $drive/python -m fireyard_agent "$1"
    if [ $? = 75 ]; then # See guest/systemd.py.
        exec "$($drive/busybox readlink /run/systemd/fireyard-init)"
    fi
    $drive/busybox sleep 0.2
done
