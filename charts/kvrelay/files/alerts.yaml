# Prometheus alert rules for kvrelay. docs/runbook.md has an entry for each.
#
# Every target carries the scrape label `component`: frontend, prefill, decode or operator.
# Sums keep `namespace`, where there is one, so that installations do not hide each other.
groups:
  - name: kvrelay-availability
    rules:
      - alert: KvrelayNoFrontend
        expr: |
          count by (namespace) (last_over_time(kvrelay_ready[1h]))
            unless count by (namespace) (kvrelay_ready)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No frontend answers Prometheus.
          runbook: docs/runbook.md#kvrelaynofrontend
      - alert: KvrelayNotReady
        expr: kvrelay_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Frontend {{ $labels.instance }} lacks a worker of a pool that was asked for.
          runbook: docs/runbook.md#kvrelaynotready
      - alert: KvrelayTargetDown
        # `up` belongs to every job. Only a target that once showed kvrelay_info is ours.
        expr: up == 0 and on (job, instance) last_over_time(kvrelay_info[1h])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.component }} at {{ $labels.instance }} does not answer Prometheus.
          runbook: docs/runbook.md#kvrelaytargetdown
      - alert: KvrelayRequestsFailing
        expr: |
          sum by (namespace) (rate(kvrelay_requests_total{state="failed"}[5m]))
            / sum by (namespace) (rate(kvrelay_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests fail.'
          runbook: docs/runbook.md#kvrelayrequestsfailing
      - alert: KvrelayOverloaded
        expr: sum by (namespace) (rate(kvrelay_errors_total{code="overloaded"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests are being refused with 429.
          runbook: docs/runbook.md#kvrelayoverloaded
      - alert: KvrelayRetrying
        expr: sum by (namespace) (rate(kvrelay_retries_total{cause="lost"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Workers or transfers keep getting lost.
          runbook: docs/runbook.md#kvrelayretrying
      - alert: KvrelayWorkerStuck
        # A stuck worker soon exits, so the state has to be remembered.
        expr: max_over_time(kvrelay_worker_state{state="stuck"}[10m]) == 1
        labels: {severity: warning}
        annotations:
          summary: A step on {{ $labels.instance }} has passed --step-timeout-s.
          runbook: docs/runbook.md#kvrelayworkerstuck
      - alert: KvrelayRedisUnreachable
        expr: kvrelay_redis_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Frontend {{ $labels.instance }} cannot reach Redis.
          runbook: docs/runbook.md#kvrelayredisunreachable
      - alert: KvrelayRedisFull
        expr: max by (namespace) (kvrelay_redis_full) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Redis is full, and takes no new sessions.
          runbook: docs/runbook.md#kvrelayredisfull
      - alert: KvrelayMixedModels
        # A rollout mixes them for a while.
        expr: |
          count by (namespace, job, instance) (
            count by (namespace, job, instance, fingerprint) (kvrelay_model_workers)) > 1
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Frontend {{ $labels.instance }} serves {{ $value }} sets of weights under one name.
          runbook: docs/runbook.md#kvrelaymixedmodels

  - name: kvrelay-capacity
    rules:
      - alert: KvrelayPrefillBottleneck
        expr: max by (namespace) (avg_over_time(kvrelay_bottleneck{part="prefill"}[5m])) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prompts queue for the prefill pool, which is always busy.
          runbook: docs/runbook.md#kvrelayprefillbottleneck
      - alert: KvrelayDecodeBottleneck
        expr: max by (namespace) (avg_over_time(kvrelay_bottleneck{part="decode"}[5m])) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prompts wait for room in the decode pool.
          runbook: docs/runbook.md#kvrelaydecodebottleneck
      - alert: KvrelaySlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, le) (rate(kvrelay_request_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 5 s for its first token.
          runbook: docs/runbook.md#kvrelayslowfirsttoken
      - alert: KvrelaySlowTokens
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, le) (rate(kvrelay_token_gap_seconds_bucket[5m]))) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One token in twenty comes over 200 ms after the one before.
          runbook: docs/runbook.md#kvrelayslowtokens
      - alert: KvrelayPreempting
        expr: rate(kvrelay_preemptions_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.instance }} keeps running out of KV blocks.
          runbook: docs/runbook.md#kvrelaypreempting
      - alert: KvrelayOperatorHolding
        expr: kvrelay_operator_holding == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The operator cannot act, so the pools keep their sizes.
          runbook: docs/runbook.md#kvrelayoperatorholding

  - name: kvrelay-transport
    rules:
      - alert: KvrelayTransportFellBack
        # TCP is the normal path between CPU workers on different hosts.
        expr: |
          count by (namespace, job, instance) (kvrelay_kv_link{component="prefill", transport="tcp"})
            and on (job, instance) kvrelay_info{device="cuda"}
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: GPU worker {{ $labels.instance }} sends KV blocks over TCP.
          runbook: docs/runbook.md#kvrelaytransportfellback
      - alert: KvrelayTransportSlow
        # A small write measures latency and not bandwidth, so writes must also be taking long.
        expr: |
          min by (namespace, job, instance) (kvrelay_kv_link_bytes_per_second) < 250e6
            and on (job, instance)
          rate(kvrelay_kv_write_seconds_sum[5m]) / rate(kvrelay_kv_write_seconds_count[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.instance }} sends KV blocks at {{ $value | humanize }}B/s.
          runbook: docs/runbook.md#kvrelaytransportslow
      - alert: KvrelayBlocksQuarantined
        expr: kvrelay_kv_blocks{state="quarantined"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.instance }} has {{ $value }} KV blocks in quarantine.
          runbook: docs/runbook.md#kvrelayblocksquarantined
      - alert: KvrelayMessagesDropped
        expr: sum without (cause) (rate(kvrelay_messages_dropped_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.component }} at {{ $labels.instance }} drops control messages.
          runbook: docs/runbook.md#kvrelaymessagesdropped
