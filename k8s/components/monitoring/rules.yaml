# {% capture file %}Tested by rules.test.yaml, and explained in docs/monitoring.md.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: order-service
spec:
  groups:
    - name: shutdowns
      rules:
        # Every replica reports the fleet's totals, some of them late. Taking the highest of
        # the last minutes keeps a total from dipping when the replica that was ahead leaves.
        - record: job:app_shutdowns:max
          expr: |
            max by (namespace, job, outcome) (
              max_over_time(app_shutdown_duration_seconds_count{job="order-service"}[5m]))
        - record: job:app_shutdowns:max
          expr: |
            max by (namespace, job) (
              max_over_time(app_shutdown_unreported_total{job="order-service"}[5m]))
          labels:
            outcome: unreported
        - record: job:app_shutdowns:max
          expr: |
            max by (namespace, job, phase) (
              max_over_time(app_shutdown_near_budget_total{job="order-service"}[5m]))
          labels:
            outcome: near_budget
        # Not increase(), which misses what happened while no replica was up. The baseline is
        # the last total known 15 minutes ago or, for a new service, the first one seen.
        - record: job:app_shutdowns:increase15m
          expr: |
            clamp_min(
              job:app_shutdowns:max{job="order-service"} - (
                last_over_time(job:app_shutdowns:max{job="order-service"}[1d] offset 15m)
                or min_over_time(job:app_shutdowns:max{job="order-service"}[15m])
              ), 0)

        - alert: ShutdownUngraceful
          expr: job:app_shutdowns:increase15m{job="order-service", outcome="ungraceful"} > 0
          labels:
            severity: warning
          annotations:
            summary: A replica did not shut down gracefully.
            description: Run `order-service shutdowns` for the cause, the phase and what was abandoned.
        - alert: ShutdownUnreported
          expr: job:app_shutdowns:increase15m{job="order-service", outcome="unreported"} > 0
          labels:
            severity: warning
          annotations:
            summary: A replica vanished without storing a report.
            description: Look for an OOM kill, a lost node or a database outage in the pod's events and last log lines.
        - alert: ShutdownNearBudget
          expr: job:app_shutdowns:increase15m{job="order-service", outcome="near_budget"} > 0
          labels:
            severity: warning
          annotations:
            summary: A shutdown, or one phase of it, used over 80% of its budget.
            description: Run `order-service shutdowns`, then shorten the work or raise the budget and the grace period.

    - name: events
      rules:
        - alert: OutboxEventOld
          expr: max by (namespace, job) (outbox_oldest_event_age_seconds{job="order-service"}) > 120
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: Events wait over two minutes to be published.
            description: Read the "delivery failed" and "outbox poll failed" log lines for the cause. Run `order-service check` to test the broker, and `order-service outbox` for the backlog.
        - alert: OutboxEventParked
          expr: max by (namespace, job) (outbox_parked_events{job="order-service"}) > 0
          for: 1m
          labels:
            severity: warning
          annotations:
            summary: An outgoing event is parked until someone acts.
            description: Run `order-service outbox list`, mend the cause, then `outbox retry ID` or `outbox discard ID`.
        - alert: InboxMessageParked
          expr: max by (namespace, job) (inbox_parked_messages{job="order-service"}) > 0
          for: 1m
          labels:
            severity: warning
          annotations:
            summary: An incoming message is parked until someone acts.
            description: Run `order-service inbox list`, mend the cause, then `inbox retry ID` or `inbox discard ID`.
        # A standby replica reports 0, so a topic is down only if every replica does.
        - alert: InboxSubscriptionDown
          expr: max by (namespace, job, topic) (inbox_subscription_up{job="order-service"}) == 0
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: No replica is reading a subscribed topic.
            description: Run `order-service check` to verify the topic and its permissions, and read the "subscription is down" log lines for the cause.
        - alert: InboxSubscriptionLagging
          expr: max by (namespace, job, topic) (inbox_lag_seconds{job="order-service"}) > 120
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: Incoming messages wait over two minutes to be processed.
            description: Compare the subscription backlog with the rate of handled events on the dashboard, then look for a slow handler or a full database pool.

    - name: service
      rules:
        # absent() alone would stay silent while another namespace has a replica.
        - alert: NoTarget
          expr: |
            (
              group by (namespace, job) (max_over_time(up{job="order-service"}[1h]))
              unless group by (namespace, job) (up{job="order-service"} == 1)
            ) or on (job) absent(up{job="order-service"})
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: No replica can be scraped, so the other alerts are blind.
            description: Check that pods are running, then the PodMonitor's release label and the NetworkPolicy.
        - alert: HighErrorRate
          expr: |
            sum by (namespace, job) (
              rate(http_server_request_duration_seconds_count{job="order-service", status=~"5.."}[5m])
              or rate(http_server_body_errors_total{job="order-service"}[5m]))
            / sum by (namespace, job) (rate(http_server_request_duration_seconds_count{job="order-service"}[5m]))
            > 0.02
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: Over 2% of requests fail with a 5xx status or in a streamed body.
            description: Read the ERROR log lines and run `order-service check`. If a rollout began it, roll back.
        - alert: HighLatency
          expr: |
            histogram_quantile(0.99, sum by (namespace, job, le) (
              rate(http_server_request_duration_seconds_bucket{job="order-service"}[5m]))) > 1
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: Over 1% of requests take longer than a second.
            description: Find the route on the dashboard. If the pool is full, look for slow queries; if not, add replicas.
#~{% endcapture %}{{ file | replace: "order-service", service | remove: "#~" -}}
