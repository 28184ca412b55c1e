"""Serve Prometheus metrics on a separate port, so that a firewall can treat them separately."""

import logging
import threading
import time

import prometheus_client

from fireyard.serving.settings import ProcessSettings

log = logging.getLogger(__name__)

SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

_RETRY_SECONDS = 5

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


def serve_metrics() -> None:
    """Start the metrics server in the background, if a port is set.

    If the port is in use, for example by the pod that is being replaced, the component keeps
    running and retries.
    """
    settings = ProcessSettings.load()

    def start(port: int) -> None:
        while True:
            try:
                prometheus_client.start_http_server(port, settings.metrics_address)
                return
            except OSError as error:
                log.warning("cannot serve metrics on port %d: %s", port, error)
                time.sleep(_RETRY_SECONDS)

    if settings.metrics_port:
        threading.Thread(target=start, args=[settings.metrics_port], daemon=True).start()
