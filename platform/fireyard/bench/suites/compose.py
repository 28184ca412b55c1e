"""A sandbox whose Compose project is already healthy, against starting the project."""

import json
import tempfile
from pathlib import Path
from typing import Any

from fireyard.bench.results import NotMeasurableError, Row, Rows, figure
from fireyard.bench.target import Target, run_or_fail
from fireyard.bench.timing import milliseconds, sample_interleaved, seconds_of
from fireyard.model.builds import COMPOSE_UP, DOCKER_TEMPLATE
from fireyard.model.errors import NotFoundError

_STARTED, _STOPPED = "fireyard-bench:started", "fireyard-bench:stopped"
_SIZE = {"vcpus": None, "memory_mib": None, "disk_mib": None}  # The template's.
# The image is made from the guest's own busybox, so the suite needs no registry.
_MAKE_IMAGE = """set -e; mkdir -p /tmp/image/bin /tmp/image/www; cd /tmp/image; echo ok >www/ok
cp /.fireyard/busybox bin; for name in sh httpd wget; do ln -s busybox bin/$name; done
tar -c . | docker import - bench; rm -r /tmp/image"""
_PORTS = {"database": 8001, "api": 8002, "web": 8003}
_ASK_ALL = " && ".join(f"/.fireyard/busybox wget -qO- 127.0.0.1:{p}/ok" for p in _PORTS.values())


def measure(target: Target) -> Rows:
    """Time both ways to three healthy services, each until every service has answered."""
    templates = target.client.templates
    try:
        templates.get(DOCKER_TEMPLATE)
    except NotFoundError as error:
        raise NotMeasurableError(error.detail) from error

    def restore() -> float:
        boxes = []

        def create_and_ask() -> None:
            boxes.append(target.create(template=_STARTED, **_SIZE))
            run_or_fail(boxes[0], _ASK_ALL)

        seconds = seconds_of(create_and_ask)
        boxes[0].delete()
        return seconds

    def start() -> float:
        with target.create(template=_STOPPED, **_SIZE) as box:  # The create is not timed.
            return seconds_of(lambda: run_or_fail(box, f"{COMPOSE_UP} && {_ASK_ALL}"))

    try:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "compose.yaml")).write_text(json.dumps(_project()))
            templates.build(_STARTED, compose=[file], steps=[{"run": _MAKE_IMAGE}])
        templates.build(_STOPPED, parent=_STARTED, start="")
        ours, theirs = sample_interleaved(target.effort.of(5, quick=1), restore, start)
    finally:
        if list(templates.list(name := _STARTED.partition(":")[0])):
            templates.delete(name)
    yield Row(
        measure="Three healthy Compose services",
        value=milliseconds(ours),
        unit="ms",
        baseline=figure("docker compose up", theirs, milliseconds),
        at_most=0.1,
        is_emulated=target.is_emulated,
    )


def _project() -> dict[str, Any]:
    """Each service starts once the service before it is healthy."""
    services: dict[str, Any] = {}
    for name, port in _PORTS.items():
        services[name] = {
            "image": "bench",
            "command": "httpd -f -h /www",
            "ports": [f"{port}:80"],
            "healthcheck": {
                "test": "wget -qO- 127.0.0.1/ok",
                "start_period": "5m",
                "start_interval": "1s",
            },
            "depends_on": {it: {"condition": "service_healthy"} for it in [*services][-1:]},
        }
    return {"services": services}
