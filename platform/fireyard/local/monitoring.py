"""Prometheus service discovery and log rotation, which a cluster would otherwise provide."""

import json
import os
import shutil

from fireyard.local.layout import DataDir
from fireyard.local.service import Service
from fireyard.model import limits
from fireyard.system.files import write_atomically


def write_scrape_targets(data: DataDir, servers: list[Service]) -> None:
    """Write metrics-targets.json, in the format of Prometheus's file-based discovery."""
    address = os.environ.get("FIREYARD_METRICS_ADDRESS") or "127.0.0.1"
    targets = []
    for server in servers:
        labels = {"job": f"fireyard-{server.name.partition('-')[0]}"}
        if host := server.settings.get("FIREYARD_HOST_NAME"):
            labels["host"] = host
        if port := server.settings["FIREYARD_METRICS_PORT"]:
            targets.append({"targets": [f"{address}:{port}"], "labels": labels})
    path, text = data.root / "metrics-targets.json", json.dumps(targets)
    if not path.exists() or path.read_text() != text:
        write_atomically(path, text)


def rotate_logs(data: DataDir) -> None:
    """Copy and truncate each large log. Services append, so they need not reopen the file."""
    for log in data.logs.glob("*.log"):
        if log.stat().st_size > limits.LOCAL_LOG_BYTES:
            shutil.copy(log, log.with_suffix(".log.1"))
            os.truncate(log, 0)
