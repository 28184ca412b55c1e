# Prometheus on a Fireyard server that has one worker. See docs/guides/server.md#monitoring.
# First run `fireyard config set metrics_port=9720`, and restart the components.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

# A copy of infra/monitoring/alerts.yaml. Its rules rely on the job names below.
rule_files:
  - fireyard-alerts.yaml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

# Worker N uses port 9720 + 2N - 1, and its gateway uses the next port.
scrape_configs:
  - job_name: fireyard-control
    static_configs:
      - targets: ["127.0.0.1:9720"]

  - job_name: fireyard-worker
    static_configs:
      - targets: ["127.0.0.1:9721"]
        labels: { host: worker-1 }

  - job_name: fireyard-gateway
    static_configs:
      - targets: ["127.0.0.1:9722"]
        labels: { host: worker-1 }
