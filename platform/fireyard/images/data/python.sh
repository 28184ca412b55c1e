#!/.fireyard/busybox sh
# shellcheck shell=dash
# The agent's Python runs on its drive's own loader and libraries, so the image needs none.
exec /.fireyard/lib/ld-linux-x86-64.so.2 --library-path /.fireyard/lib \
    /.fireyard/bin/python -I -S -X utf8 "$@"
