"""Metrics, alerts, logs and the dashboard. The Python modules need AWS; the data files do not."""
