# Objectives, over 30 days: 99.9% of requests are answered, and 99% of creates take under a second.
# Burning a budget 14.4 times too fast spends 2% of it in an hour; 6 times, 5% in six hours. The
# short window ends each alert soon after its cause. Fewer than ten bad events fire no alert.
# A fleet that has scaled to no hosts rejects requests until its first host boots. That is expected,
# so these alerts also wait until those rejections have left the short window.
groups:
  - name: objectives
    rules:
      - record: fireyard:api_failures:ratio_rate5m
        expr: |
          sum(rate(fireyard_api_requests_total{outcome="failed"}[5m]))
            / sum(rate(fireyard_api_requests_total[5m]))
      - record: fireyard:api_failures:ratio_rate30m
        expr: |
          sum(rate(fireyard_api_requests_total{outcome="failed"}[30m]))
            / sum(rate(fireyard_api_requests_total[30m]))
      - record: fireyard:api_failures:ratio_rate1h
        expr: |
          sum(rate(fireyard_api_requests_total{outcome="failed"}[1h]))
            / sum(rate(fireyard_api_requests_total[1h]))
      - record: fireyard:api_failures:ratio_rate6h
        expr: |
          sum(rate(fireyard_api_requests_total{outcome="failed"}[6h]))
            / sum(rate(fireyard_api_requests_total[6h]))
      - record: fireyard:slow_creates:ratio_rate5m
        expr: |
          1 - (sum(rate(fireyard_create_seconds_bucket{le=~"1|1.0", source!="failed"}[5m])) or vector(0))
            / sum(rate(fireyard_create_seconds_count[5m]))
      - record: fireyard:slow_creates:ratio_rate30m
        expr: |
          1 - (sum(rate(fireyard_create_seconds_bucket{le=~"1|1.0", source!="failed"}[30m])) or vector(0))
            / sum(rate(fireyard_create_seconds_count[30m]))
      - record: fireyard:slow_creates:ratio_rate1h
        expr: |
          1 - (sum(rate(fireyard_create_seconds_bucket{le=~"1|1.0", source!="failed"}[1h])) or vector(0))
            / sum(rate(fireyard_create_seconds_count[1h]))
      - record: fireyard:slow_creates:ratio_rate6h
        expr: |
          1 - (sum(rate(fireyard_create_seconds_bucket{le=~"1|1.0", source!="failed"}[6h])) or vector(0))
            / sum(rate(fireyard_create_seconds_count[6h]))

      - alert: ApiErrors
        expr: |
          fireyard:api_failures:ratio_rate1h > 14.4 * 0.001
            and fireyard:api_failures:ratio_rate5m > 14.4 * 0.001
            and sum(increase(fireyard_api_requests_total{outcome="failed"}[1h])) >= 10
            unless on () max_over_time(fireyard_fleet_waking[10m]) == 1
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Requests are failing fast enough to spend the monthly error budget in two days.
          runbook: runbooks/api-errors.md

      - alert: ApiErrorsPersist
        expr: |
          fireyard:api_failures:ratio_rate6h > 6 * 0.001
            and fireyard:api_failures:ratio_rate30m > 6 * 0.001
            and sum(increase(fireyard_api_requests_total{outcome="failed"}[6h])) >= 10
            unless on () max_over_time(fireyard_fleet_waking[30m]) == 1
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: Requests are failing fast enough to spend the monthly error budget in five days.
          runbook: runbooks/api-errors.md

      - alert: SlowCreates
        expr: |
          fireyard:slow_creates:ratio_rate1h > 14.4 * 0.01
            and fireyard:slow_creates:ratio_rate5m > 14.4 * 0.01
            and sum(increase(fireyard_create_seconds_count[1h])) * fireyard:slow_creates:ratio_rate1h >= 10
            unless on () max_over_time(fireyard_fleet_waking[10m]) == 1
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Over 14% of sandbox creates take more than a second.
          runbook: runbooks/slow-creates.md

      - alert: SlowCreatesPersist
        expr: |
          fireyard:slow_creates:ratio_rate6h > 6 * 0.01
            and fireyard:slow_creates:ratio_rate30m > 6 * 0.01
            and sum(increase(fireyard_create_seconds_count[6h])) * fireyard:slow_creates:ratio_rate6h >= 10
            unless on () max_over_time(fireyard_fleet_waking[30m]) == 1
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: Over 6% of sandbox creates in the last six hours took more than a second.
          runbook: runbooks/slow-creates.md

  - name: programs
    rules:
      - alert: Heartbeat
        expr: max(up{job="fireyard-control"}) == 1
        labels: {severity: heartbeat}
        annotations:
          summary: The control plane is up and is being scraped. A page is sent if this alert stops.
          runbook: runbooks/heartbeat-missing.md

      - alert: ProgramDown
        expr: min by (job, host) (up{job=~"fireyard-.*"}) == 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: A pod of {{ $labels.job }} cannot be scraped. {{ $labels.host }}
          runbook: runbooks/program-down.md

      - alert: GatewayDown
        expr: max by (host) (fireyard_host_trouble{trouble="no_gateway"})
        for: 3m
        labels: {severity: page}
        annotations:
          summary: Sandboxes on {{ $labels.host }} have no network, because its gateway is down.
          runbook: runbooks/program-down.md

      - alert: NoLeader
        expr: max(fireyard_leader) == 0 and max(fireyard_database_up) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: The control plane has no leader, so no controllers are running.
          runbook: runbooks/program-down.md

      - alert: ControllerFailing
        expr: max by (controller) (fireyard_controller_failing) == 1 and on () max(fireyard_database_up) == 1
        for: 10m
        labels: {severity: page}
        annotations:
          summary: The controller {{ $labels.controller }} keeps failing.
          runbook: runbooks/program-down.md

      - alert: DatabaseUnavailable
        expr: min(fireyard_database_up) == 0
        for: 3m
        labels: {severity: page}
        annotations:
          summary: The control plane cannot write to its database.
          runbook: runbooks/database-failover.md

      - alert: ObjectStoreFailing
        expr: |
          sum by (call) (rate(fireyard_object_store_calls_total{outcome="failed"}[5m]))
            / sum by (call) (rate(fireyard_object_store_calls_total[5m])) > 0.2
        for: 6m
        labels: {severity: page}
        annotations:
          summary: Over 20% of "{{ $labels.call }}" calls to the object store fail.
          runbook: runbooks/object-store-failing.md

      - alert: SavesBehind
        expr: max(fireyard_saves_behind) > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $value }} sandboxes are over 5 minutes late for their background save."
          runbook: runbooks/saves-behind.md

      - alert: CloudFailing
        expr: max(fireyard_fleet_alert{name="cloud_failing"})
        for: 10m
        labels: {severity: page}
        annotations:
          summary: The control plane's calls to AWS fail, so it cannot add hosts or act on EC2 notices.
          runbook: runbooks/cloud-failing.md

  - name: capacity
    rules:
      - alert: PoolExhausted
        expr: |
          sum by (pool) (rate(fireyard_pool_creates_total{outcome="miss"}[10m]))
            / sum by (pool) (rate(fireyard_pool_creates_total[10m])) > 0.2
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: Over 20% of creates find pool {{ $labels.pool }} empty.
          runbook: runbooks/pool-exhausted.md

      - alert: FleetFull
        expr: max(fireyard_refused_bytes) > 0 unless max(fireyard_fleet_waking) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Creates or resumes are being rejected because the fleet has no free capacity.
          runbook: runbooks/fleet-full.md

      - alert: FleetAtMaxSize
        expr: max(fireyard_fleet_alert{name="at_max_size"})
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: Forecast demand or the minimum fleet size exceeds the host groups' maximum size.
          runbook: runbooks/fleet-full.md

      - alert: NoEc2Capacity
        expr: max(fireyard_fleet_alert{name="no_ec2_capacity"})
        for: 10m
        labels: {severity: page}
        annotations:
          summary: A host group cannot launch instances.
          runbook: runbooks/no-ec2-capacity.md

  - name: hosts
    rules:
      - alert: HostNotJoining
        expr: max(fireyard_fleet_alert{name="host_never_joined"})
        for: 1m
        labels: {severity: ticket}
        annotations:
          summary: An instance has not joined the fleet in time, and will soon be terminated.
          runbook: runbooks/host-not-joining.md

      - alert: HostLost
        expr: max by (host) (fireyard_host_trouble{trouble="lost"})
        for: 3m
        labels: {severity: page}
        annotations:
          summary: Host {{ $labels.host }} has sandboxes and has stopped sending heartbeats.
          runbook: runbooks/host-lost.md

      - alert: DrainStuck
        expr: max by (host) (fireyard_host_trouble{trouble="drain_stuck"})
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: The drain of {{ $labels.host }} is stuck.
          runbook: runbooks/drain-stuck.md

      - alert: NoticeUnheeded
        expr: max(fireyard_fleet_alert{name="notice_unheeded"})
        for: 15m
        labels: {severity: page}
        annotations:
          summary: A host is unhealthy or due for maintenance, and is not being drained.
          runbook: runbooks/drain-stuck.md

      - alert: BtrfsFull
        expr: max by (host, resource) (fireyard_host_pressure{resource=~"disk|metadata"}) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: Host {{ $labels.host }} is low on btrfs {{ $labels.resource }} space, and accepts no new sandboxes.
          runbook: runbooks/btrfs-full.md

      - alert: UnknownVms
        expr: max by (host) (fireyard_host_trouble{trouble="unknown_vms"})
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: Host {{ $labels.host }} has VMs that are not in the database.
          runbook: runbooks/unknown-vms.md

      - alert: RollFailed
        expr: max by (name) (fireyard_fleet_alert{name=~"roll_failed|trial_stuck"})
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: A rolling replacement of the hosts has stopped ({{ $labels.name }}).
          runbook: runbooks/roll-failed.md

      - alert: ImageRejected
        expr: max(fireyard_fleet_alert{name="image_rejected"})
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: New hosts are still launched from an image that failed a roll.
          runbook: runbooks/ami-roll.md

      - alert: SnapshotsIncompatible
        expr: max(fireyard_fleet_alert{name="snapshots_stranded"})
        for: 10m
        labels: {severity: page}
        annotations:
          summary: Some suspended sandboxes or checkpoints cannot be restored on any host.
          runbook: runbooks/snapshots-incompatible.md

      - alert: AbusiveSandbox
        expr: sum by (host) (rate(fireyard_gateway_decisions_total{outcome="refused"}[5m])) > 20
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: The gateway of {{ $labels.host }} denies over 20 egress attempts a second.
          runbook: runbooks/abusive-sandbox.md
