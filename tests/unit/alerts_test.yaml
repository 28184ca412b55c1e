rule_files: [../../infra/monitoring/alerts.yaml]
tests:
  - name: An outage pages within minutes, and stops soon after it ends
    interval: 1m
    input_series:
      - {series: 'fireyard_api_requests_total{outcome="answered"}', values: 0+1000x200}
      - {series: 'fireyard_api_requests_total{outcome="failed"}', values: 0x60 500+500x19 10000x120}
    promql_expr_test:
      - {eval_time: 60m, exp_samples: [], expr: 'count(ALERTS{alertname="ApiErrors", alertstate="firing"})'}
      - {eval_time: 66m, exp_samples: &one [{value: 1}], expr: 'count(ALERTS{alertname="ApiErrors", alertstate="firing"})'}
      - {eval_time: 87m, exp_samples: [], expr: 'count(ALERTS{alertname="ApiErrors", alertstate="firing"})'}

  - name: A slow burn is a ticket and no page
    interval: 1m
    input_series:
      - {series: 'fireyard_api_requests_total{outcome="answered"}', values: 0+1000x400}
      - {series: 'fireyard_api_requests_total{outcome="failed"}', values: 0+10x400}
    promql_expr_test:
      - {eval_time: 6h, exp_samples: *one, expr: 'count(ALERTS{alertname="ApiErrorsPersist", alertstate="firing"})'}
      - {eval_time: 6h, exp_samples: [], expr: 'count(ALERTS{alertname="ApiErrors", alertstate="firing"})'}

  - name: Failures within the objective are nothing
    interval: 1m
    input_series:
      - {series: 'fireyard_api_requests_total{outcome="answered"}', values: 0+10000x400}
      - {series: 'fireyard_api_requests_total{outcome="failed"}', values: 0+9x400}
    promql_expr_test:
      - {eval_time: 6h, exp_samples: [], expr: 'count(ALERTS{alertname="ApiErrors", alertstate="firing"})'}
      - {eval_time: 6h, exp_samples: [], expr: 'count(ALERTS{alertname="ApiErrorsPersist", alertstate="firing"})'}

  - name: A few failures on an idle platform wake nobody
    interval: 1m
    input_series:
      - {series: 'fireyard_api_requests_total{outcome="answered"}', values: 0x30}
      - {series: 'fireyard_api_requests_total{outcome="failed"}', values: 0+1x5 5x25}
    promql_expr_test:
      - {eval_time: 5m, exp_samples: [], expr: 'count(ALERTS{alertname="ApiErrors", alertstate="firing"})'}

  - name: A fifth of creates are slow, and then none
    interval: 1m
    input_series:
      - {series: 'fireyard_create_seconds_bucket{le="1.0"}', values: 0+80x60 4900+100x30}
      - {series: 'fireyard_create_seconds_count', values: 0+100x91}
    promql_expr_test:
      - {eval_time: 30m, exp_samples: *one, expr: 'count(ALERTS{alertname="SlowCreates", alertstate="firing"})'}
      - {eval_time: 70m, exp_samples: [], expr: 'count(ALERTS{alertname="SlowCreates", alertstate="firing"})'}

  - name: Creates that fail quickly count as slow
    interval: 1m
    input_series:
      - {series: 'fireyard_create_seconds_bucket{le="1.0", source="failed"}', values: 0+100x40}
      - {series: 'fireyard_create_seconds_count{source="failed"}', values: 0+100x40}
    promql_expr_test:
      - {eval_time: 30m, exp_samples: *one, expr: 'count(ALERTS{alertname="SlowCreates", alertstate="firing"})'}

  - name: A tenth of creates are slow
    interval: 1m
    input_series:
      - {series: 'fireyard_create_seconds_bucket{le="1.0"}', values: 0+90x400}
      - {series: 'fireyard_create_seconds_count', values: 0+100x400}
    promql_expr_test:
      - {eval_time: 6h, exp_samples: *one, expr: 'count(ALERTS{alertname="SlowCreatesPersist", alertstate="firing"})'}
      - {eval_time: 6h, exp_samples: [], expr: 'count(ALERTS{alertname="SlowCreates", alertstate="firing"})'}

  - name: A caller that waits for an empty fleet's first host wakes nobody
    interval: 1m
    input_series:
      - {series: 'fireyard_fleet_waking', values: 0x9 1x19 0x60}
      - {series: 'fireyard_refused_bytes', values: 0x9 512x20 0x59}
      - {series: 'fireyard_api_requests_total{outcome="answered"}', values: 0x29 1x60}
      - {series: 'fireyard_api_requests_total{outcome="failed"}', values: 0x9 30+30x19 600x60}
      - {series: 'fireyard_create_seconds_count{source="failed"}', values: 0x9 30+30x19 600x60}
    promql_expr_test:
      - {eval_time: 90m, exp_samples: [], expr: 'count_over_time(ALERTS{alertstate="firing"}[90m])'}

  - name: A first host that never joins does page
    interval: 1m
    input_series:
      - {series: 'fireyard_fleet_waking', values: 1x29 0x20}
      - {series: 'fireyard_refused_bytes', values: 512x50}
      - {series: 'fireyard_api_requests_total{outcome="failed"}', values: 0+30x50}
    promql_expr_test:
      - {eval_time: 36m, exp_samples: *one, expr: 'count(ALERTS{alertname="FleetFull", alertstate="firing"})'}
      - {eval_time: 45m, exp_samples: *one, expr: 'count(ALERTS{alertname="ApiErrors", alertstate="firing"})'}

  - name: The heartbeat needs one replica
    interval: 1m
    input_series:
      - {series: 'up{job="fireyard-control", instance="a"}', values: 0x40}
      - {series: 'up{job="fireyard-control", instance="b"}', values: 1x20 0x19}
    promql_expr_test:
      - {eval_time: 15m, exp_samples: *one, expr: 'count(ALERTS{alertname="Heartbeat", alertstate="firing"})'}
      - {eval_time: 15m, exp_samples: *one, expr: 'count(ALERTS{alertname="ProgramDown", alertstate="firing"})'}
      - {eval_time: 9m, exp_samples: [], expr: 'count(ALERTS{alertname="ProgramDown", alertstate="firing"})'}
      - {eval_time: 22m, exp_samples: [], expr: 'count(ALERTS{alertname="Heartbeat", alertstate="firing"})'}

  - name: With no database there is no leader either, and one page
    interval: 1m
    input_series:
      - {series: 'fireyard_leader', values: 0x40}
      - {series: 'fireyard_database_up', values: 0x10 1x29}
    promql_expr_test:
      - {eval_time: 2m, exp_samples: [], expr: 'count(ALERTS{alertname="DatabaseUnavailable", alertstate="firing"})'}
      - {eval_time: 9m, exp_samples: *one, expr: 'count(ALERTS{alertname="DatabaseUnavailable", alertstate="firing"})'}
      - {eval_time: 9m, exp_samples: [], expr: 'count(ALERTS{alertname="NoLeader", alertstate="firing"})'}
      - {eval_time: 20m, exp_samples: *one, expr: 'count(ALERTS{alertname="NoLeader", alertstate="firing"})'}
      - {eval_time: 20m, exp_samples: [], expr: 'count(ALERTS{alertname="DatabaseUnavailable", alertstate="firing"})'}

  - name: One failing controller pages, unless the database is the cause
    interval: 1m
    input_series:
      - {series: 'fireyard_controller_failing{controller="pools"}', values: 1x40}
      - {series: 'fireyard_controller_failing{controller="idle"}', values: 0x40}
      - {series: 'fireyard_database_up', values: 0x15 1x24}
    promql_expr_test:
      - {eval_time: 14m, exp_samples: [], expr: 'count(ALERTS{alertname="ControllerFailing", alertstate="firing"})'}
      - {eval_time: 30m, exp_samples: *one, expr: 'count(ALERTS{alertname="ControllerFailing", alertstate="firing"})'}

  - name: Reads do not hide failing writes
    interval: 1m
    input_series:
      - {series: 'fireyard_object_store_calls_total{call="open", outcome="done"}', values: 0+1000x40}
      - {series: 'fireyard_object_store_calls_total{call="put", outcome="done"}', values: 0x20 5+5x19}
      - {series: 'fireyard_object_store_calls_total{call="put", outcome="failed"}', values: 0+5x20 100x19}
    promql_expr_test:
      - {eval_time: 15m, exp_samples: *one, expr: 'count(ALERTS{alertname="ObjectStoreFailing", alertstate="firing"})'}
      - {eval_time: 30m, exp_samples: [], expr: 'count(ALERTS{alertname="ObjectStoreFailing", alertstate="firing"})'}

  - name: Saves that stay behind open a ticket
    interval: 1m
    input_series:
      - {series: 'fireyard_saves_behind', values: 3x5 0x4 2x15 0x5}
    promql_expr_test:
      - {eval_time: 12m, exp_samples: [], expr: 'count(ALERTS{alertname="SavesBehind", alertstate="firing"})'}
      - {eval_time: 24m, exp_samples: *one, expr: 'count(ALERTS{alertname="SavesBehind", alertstate="firing"})'}
      - {eval_time: 30m, exp_samples: [], expr: 'count(ALERTS{alertname="SavesBehind", alertstate="firing"})'}

  - name: One failed write is not an outage
    interval: 1m
    input_series:
      - {series: 'fireyard_object_store_calls_total{call="put", outcome="done"}', values: 0x20}
      - {series: 'fireyard_object_store_calls_total{call="put", outcome="failed"}', values: 0x5 1x14}
    promql_expr_test:
      - {eval_time: 10m, exp_samples: [], expr: 'count(ALERTS{alertname="ObjectStoreFailing", alertstate="firing"})'}
      - {eval_time: 12m, exp_samples: [], expr: 'count(ALERTS{alertname="ObjectStoreFailing", alertstate="firing"})'}

  - name: Only the pool that misses is exhausted
    interval: 1m
    input_series:
      - {series: 'fireyard_pool_creates_total{pool="a", outcome="hit"}', values: 0+7x30}
      - {series: 'fireyard_pool_creates_total{pool="a", outcome="miss"}', values: 0+3x30}
      - {series: 'fireyard_pool_creates_total{pool="b", outcome="hit"}', values: 0+90x30}
      - {series: 'fireyard_pool_creates_total{pool="b", outcome="miss"}', values: 0+10x30}
    promql_expr_test:
      - {eval_time: 10m, exp_samples: [], expr: 'count(ALERTS{alertname="PoolExhausted", alertstate="firing"})'}
      - {eval_time: 20m, exp_samples: *one, expr: 'count(ALERTS{alertname="PoolExhausted", alertstate="firing"})'}

  - name: Refusals are abuse, and allowed traffic is not
    interval: 1m
    input_series:
      - {series: 'fireyard_gateway_decisions_total{host="a", outcome="refused"}', values: 0+3000x20 60000x19}
      - {series: 'fireyard_gateway_decisions_total{host="b", outcome="allowed"}', values: 0+90000x40}
      - {series: 'fireyard_gateway_decisions_total{host="b", outcome="refused"}', values: 0+60x40}
    promql_expr_test:
      - {eval_time: 15m, exp_samples: *one, expr: 'count(ALERTS{alertname="AbusiveSandbox", alertstate="firing"})'}
      - {eval_time: 30m, exp_samples: [], expr: 'count(ALERTS{alertname="AbusiveSandbox", alertstate="firing"})'}

  - name: Conditions fire once they have lasted, and end with their cause
    interval: 1m
    input_series:
      - {series: 'fireyard_refused_bytes', values: 512x20 0x9}
      - {series: 'fireyard_host_pressure{host="a", resource="metadata"}', values: 1x20 0x9}
      - {series: 'fireyard_host_pressure{host="b", resource="memory"}', values: 3x30}
      - {series: 'fireyard_fleet_alert{name="at_max_size"}', values: 1x20 stale}
      - {series: 'fireyard_fleet_alert{name="no_ec2_capacity"}', values: 1x20 stale}
      - {series: 'fireyard_fleet_alert{name="cloud_failing"}', values: 1x20 stale}
      - {series: 'fireyard_fleet_alert{name="host_never_joined"}', values: 1x20 stale}
      - {series: 'fireyard_fleet_alert{name="roll_failed"}', values: 1x20 stale}
      - {series: 'fireyard_fleet_alert{name="image_rejected"}', values: 1x20 stale}
      - {series: 'fireyard_fleet_alert{name="snapshots_stranded"}', values: 1x20 stale}
      - {series: 'fireyard_fleet_alert{name="notice_unheeded"}', values: 1x20 stale}
      - {series: 'fireyard_host_trouble{host="a", trouble="lost"}', values: 1x20 stale}
      - {series: 'fireyard_host_trouble{host="a", trouble="drain_stuck"}', values: 1x20 stale}
      - {series: 'fireyard_host_trouble{host="a", trouble="unknown_vms"}', values: 1x20 stale}
      - {series: 'fireyard_host_trouble{host="a", trouble="no_gateway"}', values: 1x20 stale}
    promql_expr_test:
      - {eval_time: 16m, exp_samples: *one, expr: 'count(ALERTS{alertname="FleetFull", alertstate="firing"})'}
      - {eval_time: 16m, exp_samples: *one, expr: 'count(ALERTS{alertname="BtrfsFull", alertstate="firing"})'}
      - {eval_time: 16m, exp_samples: *one, expr: 'count(ALERTS{alertname="FleetAtMaxSize", alertstate="firing"})'}
      - {eval_time: 16m, exp_samples: *one, expr: 'count(ALERTS{alertname="NoEc2Capacity", alertstate="firing"})'}
      - {eval_time: 16m, exp_samples: *one, expr: 'count(ALERTS{alertname="CloudFailing", alertstate="firing"})'}
      - {eval_time: 16m, exp_samples: *one, expr: 'count(ALERTS{alertname="HostNotJoining", alertstate="firing"})'}
      - {eval_time: 16m, exp_samples: *one, expr: 'count(ALERTS{alertname="RollFailed", alertstate="firing"})'}
      - {eval_time: 16m, exp_samples: *one, expr: 'count(ALERTS{alertname="ImageRejected", alertstate="firing"})'}
      - {eval_time: 16m, exp_samples: *one, expr: 'count(ALERTS{alertname="SnapshotsIncompatible", alertstate="firing"})'}
      - {eval_time: 16m, exp_samples: *one, expr: 'count(ALERTS{alertname="NoticeUnheeded", alertstate="firing"})'}
      - {eval_time: 16m, exp_samples: *one, expr: 'count(ALERTS{alertname="HostLost", alertstate="firing"})'}
      - {eval_time: 16m, exp_samples: *one, expr: 'count(ALERTS{alertname="DrainStuck", alertstate="firing"})'}
      - {eval_time: 16m, exp_samples: *one, expr: 'count(ALERTS{alertname="UnknownVms", alertstate="firing"})'}
      - {eval_time: 16m, exp_samples: *one, expr: 'count(ALERTS{alertname="GatewayDown", alertstate="firing"})'}
      - {eval_time: 0m, exp_samples: [], expr: 'ALERTS{alertstate="firing"}'}
      - {eval_time: 23m, exp_samples: [], expr: ALERTS}
