#!/.fireyard/busybox sh
# shellcheck shell=dash
# Docker runs this instead of runc, so that containers trust the egress CA.
set -eu
here=/.fireyard/containers
# Remove this script's folder, which is not always first: containerd prepends a folder of its own.
export PATH="${PATH%%"$here":*}${PATH#*"$here":}"

# A container's own variables come later in the list, and so take precedence.
add_variables() {
    read -r variables <$here/variables
    /.fireyard/busybox sed -i "s|\"env\":\[|&$variables,|" "$1"
}

previous=
for word; do
    case $previous in
    --process) add_variables "$word" ;; # docker exec, or a health check
    --bundle)
        add_variables "$word/config.json"
        exec /.fireyard/python -m fireyard_agent.containers "$word" runc "$@"
        ;;
    esac
    previous=$word
done
exec runc "$@"
