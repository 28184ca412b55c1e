#!/.fireyard/busybox sh
# shellcheck shell=dash
# Process 1, which even root cannot kill. It reaps orphans and restarts the agent.

drive=/.fireyard

while :; do
    # In any other locale the agent would map the image's files, and so keep the root disk busy.
    LC_ALL=C $drive/python -m fireyard_agent "$1"
    if [ $? = 75 ]; then # See guest/systemd.py.
        exec "$($drive/busybox readlink /run/systemd/fireyard-init)"
    fi
    $drive/busybox sleep 0.2
done
