groups:
  - name: fireyard
    rules:
      - alert: Heartbeat
        expr: max(up{job="fireyard-control"}) == 1
        labels: {severity: heartbeat}
        annotations:
          summary: Control is up, and is being scraped. It is this alert's silence that pages.
          runbook: runbooks/heartbeat-missing.md
