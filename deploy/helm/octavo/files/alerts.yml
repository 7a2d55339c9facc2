# Prometheus alert rules. When one fires, `octavo doctor` names the cause.
groups:
  - name: octavo
    rules:
      - alert: OctavoNoReplica
        # A router forgets a model soon after its last replica has gone.
        expr: sum by (model_name) (octavo:replicas) == 0 or absent(octavo:replicas)
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: No replica is serving {{ $labels.model_name }}.
      - alert: OctavoStepsStopped
        expr: octavo:num_requests_running > 0 and rate(octavo:steps_total[2m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.replica }} has requests but completes no step."
      - alert: OctavoRequestsFailing
        expr: sum(rate(octavo:request_failure_total{reason=~"Unavailable|RequestFailed"}[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Calls fail through no fault of their own.
      - alert: OctavoRefusingRequests
        expr: sum(rate(octavo:request_failure_total{reason="Overloaded"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Calls are refused because the queues are full.
      - alert: OctavoSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (model_name, le)
          (rate(octavo:time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One call in twenty to {{ $labels.model_name }} waits over 10 s for a token.
      - alert: OctavoPreempting
        expr: rate(octavo:num_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV pool of {{ $labels.replica }} is too small for its load.
      - alert: OctavoDeviceStarved
        expr: rate(octavo:step_plan_wait_seconds_total[5m]) > 0.15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The device of {{ $labels.replica }} waits for plans.
      - alert: OctavoReplicasFailing
        expr: sum by (model_name) (increase(octavo:migrations_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Streams of {{ $labels.model_name }} keep moving between replicas.
      - alert: OctavoRedisUnreachable
        expr: octavo:redis_reachable == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A router cannot reach Redis, so fewer prompts find their prefix cached.
