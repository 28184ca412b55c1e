"""Restarts any of a platform's programs that ends, as Kubernetes does in a deployment.

It also starts and ends the workers that control asks for, as Auto Scaling does.
"""

import logging
import sys
import time
from pathlib import Path

from fireyard.local import programs, signals
from fireyard.local.hosts import end_terminated_hosts
from fireyard.local.layout import DataDir
from fireyard.local.postgres import Postgres
from fireyard.serving.logs import log_as_json
from fireyard.system.programs import HostError

log = logging.getLogger("fireyard.watchdog")

_CHECK_SECONDS = 1


def main(root: str) -> None:
    log_as_json()
    data = DataDir(Path(root))
    config = data.read_config()
    if config is None:
        raise SystemExit(f"There is no platform in {root}.")
    database = [] if config.database_url else [Postgres(data).service()]
    while True:
        try:
            end_terminated_hosts(data)
        except (HostError, OSError):
            log.exception("cannot end a worker")
        servers = programs.servers(data, config)
        try:
            signals.list_targets(data, servers)
            signals.rotate_logs(data)
        except OSError as error:
            log.warning("cannot tend the logs and targets: %s", error)
        for service in [*database, *servers]:
            if not service.is_running():
                log.warning("%s is not running; starting it", service.name)
                service.start()
        time.sleep(_CHECK_SECONDS)


if __name__ == "__main__":
    main(sys.argv[1])
