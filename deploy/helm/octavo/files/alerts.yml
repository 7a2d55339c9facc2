# Prometheus alert rules. When one fires, `octavo doctor` names the cause.
groups:
  - name: octavo
    rules:
      # ---- Outages ----
      - alert: OctavoNoReplica
        # Every router reports the whole fleet. During an update a model has two identities.
        # A model may have been retired or scaled to zero, so it takes one of four signs as well:
        # its last replica died, its replicas fail, it is called, or the whole fleet is empty.
        expr: >-
          max by (model_name) (octavo:replicas) == 0 and on (model_name) (
          min by (model_name) (octavo:last_departure_age_seconds{how="lost"})
          == min by (model_name) (octavo:last_departure_age_seconds) < 3600
          or octavo:replicas_ejected > 0
          or (octavo:requests_unplaced > 0 unless on (model_name) octavo:model_expected == 1)
          or (octavo:replicas and on () sum(octavo:replicas) + sum(octavo:model_expected) == 0))
          or absent(octavo:replicas)
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: No replica is serving {{ or $labels.model_name "any model" }}.
      - alert: OctavoCallsUnplaced
        # For a model that is scaled to zero, this is the outage: it is called, and nothing starts.
        expr: sum by (model_name) (octavo:requests_unplaced) > 0
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: Calls to {{ $labels.model_name }} keep finding no replica.
      - alert: OctavoServiceDown
        # Each of the three metrics marks one kind of service, whatever its scrape job is called.
        expr: >-
          up == 0 and on (job, instance) (last_over_time(octavo:open_requests[1d])
          or on (job, instance) last_over_time(octavo:scheduler_replicas[1d])
          or on (job, instance) last_over_time(octavo:worker_attached[1d]))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is stopped or hung, so its metrics are stale."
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

      # ---- A part is lost or broken ----
      - alert: OctavoSourceDown
        expr: octavo:source_up == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.source }} behind {{ $labels.instance }} does not answer.
      - alert: OctavoSchedulerUnreachable
        expr: octavo:schedulers_unreachable > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The router at {{ $labels.instance }} cannot use {{ $value }} of its schedulers.
      - alert: OctavoReplicaLost
        expr: sum by (model_name) (increase(octavo:replicas_lost_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A replica of {{ $labels.model_name }} went without draining.
      - alert: OctavoReplicaEjected
        # Over some minutes, since one that fails only some requests goes in and out.
        expr: max by (model_name) (max_over_time(octavo:replicas_ejected[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A replica of {{ $labels.model_name }} was taken out for failing requests.
      - alert: OctavoAdapterMissing
        expr: max by (model_name) (octavo:adapters_missing) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A replica of {{ $labels.model_name }} lacks a LoRA adapter, or has other files for it.
      - alert: OctavoReplicasFailing
        expr: sum by (model_name) (increase(octavo:migrations_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Streams of {{ $labels.model_name }} keep moving between replicas.
      - alert: OctavoKeysFileBroken
        expr: octavo:api_keys_file_ok == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reload its keys file, and keeps the old keys."
      - alert: OctavoRedisUnreachable
        expr: octavo:redis_fault == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Redis fails ({{ $labels.reason }}), so fewer prompts find their prefix cached.
      - alert: OctavoKVDiskFault
        expr: octavo:kv_disk_fault == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The disk of {{ $labels.replica }}'s KV cache is full, hung or failing.
      - alert: OctavoKVDiskDamaged
        expr: increase(octavo:kv_disk_damaged_blocks_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} has found damaged KV on its disk."
      - alert: OctavoKVPeersUnreachable
        # For longer than the window, so that one peer's death does not fire it.
        expr: >-
          sum by (model_name, replica) (rate(octavo:kv_peer_failures_total[5m]))
          + sum by (model_name, replica) (rate(octavo:kv_loads_total{source="peer",outcome="failed"}[5m]))
          > sum by (model_name, replica) (rate(octavo:kv_loads_total{source="peer",outcome!="failed"}[5m])) / 3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} keeps failing to pull KV from its peers."
      - alert: OctavoRoleUnpaired
        expr: >-
          count by (model_name) (octavo:replica_role{role="decode"})
          unless count by (model_name) (octavo:replica_role{role="prefill"})
          or count by (model_name) (octavo:replica_role{role="prefill"})
          unless count by (model_name) (octavo:replica_role{role!="prefill"})
          or sum by (model_name) (rate(octavo:long_prompts_total{outcome="no_replica"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The prefill or decode replicas of {{ $labels.model_name }} have no partner.

      # ---- Calls are turned away ----
      - alert: OctavoRefusingRequests
        expr: sum(rate(octavo:request_failure_total{reason="Overloaded"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Calls are refused because the queues are full.
      - alert: OctavoRejectingRequests
        expr: >-
          sum(rate(octavo:request_failure_total{reason!~"Unavailable|RequestFailed|Overloaded|RateLimited|Cancelled"}[5m]))
          > (sum(rate(octavo:request_success_total[5m])) or vector(0))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most calls are rejected, for their key, their model's name or their fields.

      # ---- Changes that should have ended by now ----
      - alert: OctavoDraining
        expr: max by (model_name) (octavo:replicas_draining) > 0 or octavo:router_draining == 1
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "{{ or $labels.model_name $labels.instance }} has been draining for 10 minutes."
      - alert: OctavoUnevenSchedulers
        expr: max(octavo:scheduler_replicas) - min(octavo:scheduler_replicas) >= 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One scheduler has {{ $value }} more replicas than another.

      # ---- Speed ----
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
          summary: "{{ $labels.replica }} keeps preempting, for want of KV blocks or of rows."
      - alert: OctavoDeviceStarved
        expr: rate(octavo:step_plan_wait_seconds_total[5m]) > 0.15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The device of {{ $labels.replica }} waits for plans.
      - alert: OctavoSlowKVLink
        # A rate of 1 stands for pulls that fail, which is OctavoKVPeersUnreachable.
        expr: >-
          sum by (model_name) (rate(octavo:long_prompts_total{outcome="slow_link"}[5m]))
          > sum by (model_name) (rate(octavo:long_prompts_total[5m])) / 2
          unless on (model_name) octavo:kv_tokens_per_second{source="peer"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: KV travels too slowly for the prefill replicas of {{ $labels.model_name }} to help.
