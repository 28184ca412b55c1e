#!/usr/bin/env bash
# Runs PostgreSQL on /data. The user and the database are `fireyard`, and the password is PGPASSWORD.
set -euo pipefail
PATH=/usr/lib/postgresql/15/bin:$PATH
export PGDATA=/data/postgres

if [[ ! -d $PGDATA ]]; then
    # The folder is renamed last, so an interrupted start begins again.
    rm -rf "$PGDATA.partial"
    initdb --pgdata "$PGDATA.partial" --username fireyard --pwfile <(echo "$PGPASSWORD") \
        --auth scram-sha-256 --encoding UTF8 --locale C
    echo 'host all all all scram-sha-256' >"$PGDATA.partial/pg_hba.conf"
    echo 'CREATE DATABASE fireyard' | postgres --single -D "$PGDATA.partial" postgres
    mv "$PGDATA.partial" "$PGDATA"
fi
chmod 0700 "$PGDATA" # Kubelet may have opened the volume to its group, which PostgreSQL refuses.

# Kubelet sends SIGTERM, at which PostgreSQL would wait for its clients. SIGINT disconnects them.
postgres -c listen_addresses='*' -c unix_socket_directories=/tmp -c max_connections=500 &
trap 'kill -INT $!; wait $!' TERM
wait $!
