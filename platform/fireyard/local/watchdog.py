"""The process that restarts any service that exits, as Kubernetes does in a cluster.

The watchdog also adds and removes the hosts that the control plane asks for, as Auto Scaling does.
"""

import logging
import sys
import time
from pathlib import Path

from fireyard.local import monitoring, programs
from fireyard.local.hosts import remove_terminating_hosts
from fireyard.local.layout import DataDir
from fireyard.local.postgres import Postgres
from fireyard.serving.logs import log_as_json
from fireyard.system.programs import HostError

log = logging.getLogger("fireyard.watchdog")

_CHECK_SECONDS = 1


def main(root: str) -> None:
    """Supervise the platform in the data folder `root` until this process is stopped."""
    log_as_json()
    data = DataDir(Path(root))
    config = data.read_config()
    if config is None:
        raise SystemExit(f"There is no platform in {root}. Run `fireyard up` first.")
    database = [] if config.database_url else [Postgres(data).service()]
    while True:
        try:
            remove_terminating_hosts(data)
        except (HostError, OSError):
            log.exception("cannot remove a terminating host")
        servers = programs.servers(data, config)
        try:
            monitoring.write_scrape_targets(data, servers)
            monitoring.rotate_logs(data)
        except OSError as error:
            log.warning("cannot rotate the logs or write the scrape targets: %s", error)
        for service in [*database, *servers]:
            if not service.is_running():
                log.warning("%s is not running; starting it", service.name)
                service.start()
        time.sleep(_CHECK_SECONDS)


if __name__ == "__main__":
    main(sys.argv[1])
