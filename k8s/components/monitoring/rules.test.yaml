# {% capture file %}For `promtool test rules`, which `cargo xtask test` runs beside the `spec` of rules.yaml.
rule_files: [rules.yaml]
evaluation_interval: 1m

# `0x29` is thirty zeros, `_x9` nine gaps, and `stale` a pod's end.
# Alerts are read from ALERTS, so that each test also shows that no other one fires.
tests:
  - name: a rollout counts each shutdown once and fires nothing
    interval: 1m
    input_series:
      - &up {series: 'up{job="order-service", namespace="a"}', values: 1x200}
      - series: app_shutdown_duration_seconds_count{job="order-service", namespace="a", pod="old", outcome="graceful"}
        values: 7x29 8 stale
      - series: app_shutdown_duration_seconds_count{job="order-service", namespace="a", pod="new", outcome="graceful"}
        values: _x30 8 9x30
      - series: app_shutdown_duration_seconds_count{job="order-service", namespace="a", pod="new", outcome="ungraceful"}
        values: _x30 3x30
    promql_expr_test:
      - expr: sum(job:app_shutdowns:increase15m)
        eval_time: 40m
        exp_samples: [{value: 2}]
      - expr: &firing count by (alertname, namespace, phase) (ALERTS{alertstate="firing"})
        eval_time: 40m

  - name: an ungraceful shutdown that only a new pod reports fires for 15 minutes
    interval: 1m
    input_series:
      - *up
      - series: app_shutdown_duration_seconds_count{job="order-service", namespace="a", pod="old", outcome="ungraceful"}
        values: 0x29 stale
      - series: app_shutdown_duration_seconds_count{job="order-service", namespace="a", pod="new", outcome="ungraceful"}
        values: _x30 1x30
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: [{labels: '{alertname="ShutdownUngraceful", namespace="a"}', value: 1}]
      - {expr: *firing, eval_time: 46m}

  - name: a replica that lags fakes no counter reset when the one ahead leaves
    interval: 1m
    input_series:
      - *up
      - series: app_shutdown_duration_seconds_count{job="order-service", namespace="a", pod="ahead", outcome="graceful"}
        values: 50x29 51 stale
      - series: app_shutdown_duration_seconds_count{job="order-service", namespace="a", pod="behind", outcome="graceful"}
        values: 50x31 51x30
    promql_expr_test:
      - {expr: 'sum(job:app_shutdowns:increase15m)', eval_time: 31m, exp_samples: [{value: 1}]}
      - {expr: 'sum(job:app_shutdowns:increase15m)', eval_time: 35m, exp_samples: [{value: 1}]}
      - {expr: 'sum(job:app_shutdowns:increase15m)', eval_time: 46m, exp_samples: [{value: 0}]}

  - name: two hours with no replica hide nothing
    interval: 1m
    input_series:
      - *up
      - series: app_shutdown_unreported_total{job="order-service", namespace="a", pod="old"}
        values: 4x29 stale
      - series: app_shutdown_unreported_total{job="order-service", namespace="a", pod="new"}
        values: _x150 5x30
    promql_expr_test:
      - expr: *firing
        eval_time: 151m
        exp_samples: [{labels: '{alertname="ShutdownUnreported", namespace="a"}', value: 1}]

  - name: a new database fires nothing, and its first failure does
    interval: 1m
    input_series:
      - *up
      - series: app_shutdown_unreported_total{job="order-service", namespace="a"}
        values: 9x29 0x29 1x9
    promql_expr_test:
      - {expr: *firing, eval_time: 40m}
      - expr: *firing
        eval_time: 61m
        exp_samples: [{labels: '{alertname="ShutdownUnreported", namespace="a"}', value: 1}]

  - name: a phase near its budget is named, even in the service's first minutes
    interval: 1m
    input_series:
      - *up
      - series: app_shutdown_near_budget_total{job="order-service", namespace="a", phase="drain"}
        values: 0 0 1 1
      - series: app_shutdown_near_budget_total{job="order-service", namespace="a", phase="total"}
        values: 2x3
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: [{labels: '{alertname="ShutdownNearBudget", namespace="a", phase="drain"}', value: 1}]

  - name: old and parked events fire once for the fleet, and only for this service
    interval: 1m
    input_series:
      - *up
      - {series: 'outbox_oldest_event_age_seconds{job="order-service", namespace="a", pod="1"}', values: 0+60x10}
      - {series: 'outbox_oldest_event_age_seconds{job="order-service", namespace="a", pod="2"}', values: 0+60x10}
      - {series: 'outbox_parked_events{job="order-service", namespace="a"}', values: 0x4 1x5}
      - {series: 'inbox_parked_messages{job="order-service", namespace="a"}', values: 0x4 1x5}
      - {series: 'outbox_parked_events{job="someone-else", namespace="b"}', values: 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="OutboxEventOld", namespace="a"}', value: 1}
          - {labels: '{alertname="OutboxEventParked", namespace="a"}', value: 1}
          - {labels: '{alertname="InboxMessageParked", namespace="a"}', value: 1}

  - name: a subscription is down after 5 minutes with no reader, and not for a standby or a handover
    interval: 1m
    input_series:
      - *up
      - series: inbox_subscription_up{job="order-service", namespace="a", pod="1", topic="down"}
        values: 1x4 0x9 1x5
      - series: inbox_subscription_up{job="order-service", namespace="a", pod="2", topic="down"}
        values: 0x20
      - series: inbox_subscription_up{job="order-service", namespace="a", pod="1", topic="handover"}
        values: 1x4 0x15
      - series: inbox_subscription_up{job="order-service", namespace="a", pod="2", topic="handover"}
        values: 0x7 1x12
      - series: inbox_subscription_up{job="someone-else", namespace="b", pod="1", topic="down"}
        values: 0x20
    promql_expr_test:
      - expr: &firing_by_topic count by (alertname, namespace, topic, severity) (ALERTS{alertstate="firing"})
        eval_time: 9m
      - expr: *firing_by_topic
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="InboxSubscriptionDown", namespace="a", topic="down", severity="critical"}', value: 1}
      - {expr: *firing_by_topic, eval_time: 15m}

  - name: a subscription lags after 5 minutes above 120 seconds, and not at the threshold or in a burst
    interval: 1m
    input_series:
      - *up
      - series: inbox_lag_seconds{job="order-service", namespace="a", pod="1", topic="slow"}
        values: 0x4 121x9 0x5
      - series: inbox_lag_seconds{job="order-service", namespace="a", pod="2", topic="slow"}
        values: 0x20
      - series: inbox_lag_seconds{job="order-service", namespace="a", pod="1", topic="threshold"}
        values: 120x20
      - series: inbox_lag_seconds{job="order-service", namespace="a", pod="1", topic="burst"}
        values: 0x4 600x3 0x11
      - series: inbox_lag_seconds{job="someone-else", namespace="b", pod="1", topic="slow"}
        values: 600x20
    promql_expr_test:
      - {expr: *firing_by_topic, eval_time: 9m}
      - expr: *firing_by_topic
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="InboxSubscriptionLagging", namespace="a", topic="slow", severity="warning"}', value: 1}
      - {expr: *firing_by_topic, eval_time: 15m}

  - name: a service that was never scraped has no target
    interval: 1m
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples: [{labels: '{alertname="NoTarget"}', value: 1}]

  - name: a namespace whose pods are all down or gone has no target
    interval: 1m
    input_series:
      - *up
      - {series: 'up{job="order-service", namespace="a", pod="down"}', values: 0x20}
      - {series: 'up{job="order-service", namespace="down"}', values: 0x20}
      - {series: 'up{job="order-service", namespace="gone"}', values: 1x4 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="NoTarget", namespace="down"}', value: 1}
          - {labels: '{alertname="NoTarget", namespace="gone"}', value: 1}

  - name: server errors fire above 2%, and client errors never
    interval: 1m
    input_series:
      - *up
      - series: http_server_request_duration_seconds_count{job="order-service", namespace="a", status="404"}
        values: 0+100x40
      - series: http_server_request_duration_seconds_count{job="order-service", namespace="a", status="503"}
        values: 0+1x19 20+5x20
    promql_expr_test:
      - {expr: *firing, eval_time: 20m}
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="HighErrorRate", namespace="a"}', value: 1}]

  - name: failed streamed bodies count as server errors
    interval: 1m
    input_series:
      - *up
      - series: http_server_request_duration_seconds_count{job="order-service", namespace="a", status="200"}
        values: 0+100x20
      - series: http_server_body_errors_total{job="order-service", namespace="a"}
        values: 0+5x20
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="HighErrorRate", namespace="a"}', value: 1}]

  - name: latency fires when over 1% of requests take more than a second
    interval: 1m
    input_series:
      - *up
      - series: http_server_request_duration_seconds_bucket{job="order-service", namespace="a", le="1"}
        values: 0+995x19 19900+950x20
      - series: http_server_request_duration_seconds_bucket{job="order-service", namespace="a", le="2.5"}
        values: 0+1000x40
      - series: http_server_request_duration_seconds_bucket{job="order-service", namespace="a", le="+Inf"}
        values: 0+1000x40
    promql_expr_test:
      - {expr: *firing, eval_time: 20m}
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="HighLatency", namespace="a"}', value: 1}]
#~{% endcapture %}{{ file | replace: "order-service", service | remove: "#~" -}}
