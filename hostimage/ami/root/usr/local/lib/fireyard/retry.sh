#!/usr/bin/env bash
# Runs a boot step's command again if the command fails. Usage: retry.sh COMMAND [ARGUMENT...]
#
# systemd's Restart=on-failure is not enough: the first failure cancels the start of every unit that
# requires the failed unit, and a later success does not start those units. The attempts are
# limited, so that a host with a lasting fault still finishes its boot.

readonly ATTEMPTS=6 PAUSE_SECONDS=10

for ((attempt = 1; attempt < ATTEMPTS; attempt++)); do
    "$@" && exit
    echo "Attempt $attempt of $ATTEMPTS failed. Retrying in $PAUSE_SECONDS seconds." >&2
    sleep "$PAUSE_SECONDS"
done
exec "$@"
