# promtool test rules tests/observability/alerts_test.yaml
rule_files: [../../charts/kvrelay/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a healthy cluster, with what looks like trouble and is not
    interval: 1m
    input_series:
      - {series: 'kvrelay_ready{instance="f"}', values: 1x30}
      - {series: 'kvrelay_redis_up{instance="f"}', values: 1x28 0 1}
      # Somebody else's frontend is down.
      - {series: 'up{job="shop", instance="s", component="frontend"}', values: 0x30}
      - {series: 'kvrelay_requests_total{state="done"}', values: 0+1000x30}
      - {series: 'kvrelay_requests_total{state="aborted"}', values: 0+1000x30}
      - {series: 'kvrelay_requests_total{state="failed"}', values: 0+1x30}
      - {series: 'kvrelay_errors_total{code="overloaded"}', values: 0x28 50 50}
      - {series: 'kvrelay_redis_full{instance="f"}', values: 0x28 1 1}
      # A rollout mixes weights and moves rooms, and one worker dies.
      - {series: 'kvrelay_model_workers{instance="f", model="a", fingerprint="1"}', values: 2x30}
      - {series: 'kvrelay_model_workers{instance="f", model="/copy", fingerprint="1"}', values: 2x30}
      - {series: 'kvrelay_model_workers{instance="f", model="b", fingerprint="2"}', values: _x20 2x10}
      - {series: 'kvrelay_retries_total{cause="moved"}', values: 0+10x30}
      - {series: 'kvrelay_retries_total{cause="lost"}', values: 0x26 40x3}
      - {series: 'kvrelay_worker_state{instance="d", state="stuck"}', values: 0x30}
      - {series: 'kvrelay_bottleneck{part="prefill"}', values: 0x26 1x3}
      - {series: 'kvrelay_bottleneck{part="decode"}', values: 0x30}
      - {series: 'kvrelay_request_first_token_seconds_bucket{le="5.0"}', values: 0+99x30}
      - {series: 'kvrelay_request_first_token_seconds_bucket{le="7.5"}', values: 0+100x30}
      - {series: 'kvrelay_request_first_token_seconds_bucket{le="+Inf"}', values: 0+100x30}
      - {series: 'kvrelay_token_gap_seconds_bucket{le="0.2"}', values: 0+99x30}
      - {series: 'kvrelay_token_gap_seconds_bucket{le="0.3"}', values: 0+100x30}
      - {series: 'kvrelay_token_gap_seconds_bucket{le="+Inf"}', values: 0+100x30}
      - {series: 'kvrelay_preemptions_total{instance="d"}', values: 0x26 3x3}
      # CPU workers over TCP, whose writes are too small to show the bandwidth.
      - {series: 'kvrelay_info{job="k", instance="p", device="cpu"}', values: 1x30}
      - {series: 'kvrelay_kv_link{job="k", instance="p", component="prefill", transport="tcp"}', values: 1x30}
      - {series: 'kvrelay_kv_link_bytes_per_second{job="k", instance="p"}', values: 1e7x30}
      - {series: 'kvrelay_kv_write_seconds_sum{job="k", instance="p"}', values: 0+0.1x30}
      - {series: 'kvrelay_kv_write_seconds_count{job="k", instance="p"}', values: 0+100x30}
      - {series: 'kvrelay_kv_blocks{instance="d", state="quarantined"}', values: 0x26 9x3}
      - {series: 'kvrelay_messages_dropped_total{instance="d", cause="unsent"}', values: 0x26 5x3}
      - {series: 'kvrelay_operator_holding{instance="o"}', values: 0x26 1x3}
    alert_rule_test:
      - {eval_time: 30m, alertname: KvrelayNoFrontend}
      - {eval_time: 30m, alertname: KvrelayNotReady}
      - {eval_time: 30m, alertname: KvrelayTargetDown}
      - {eval_time: 30m, alertname: KvrelayRequestsFailing}
      - {eval_time: 30m, alertname: KvrelayOverloaded}
      - {eval_time: 30m, alertname: KvrelayRetrying}
      - {eval_time: 30m, alertname: KvrelayWorkerStuck}
      - {eval_time: 30m, alertname: KvrelayRedisUnreachable}
      - {eval_time: 30m, alertname: KvrelayRedisFull}
      - {eval_time: 30m, alertname: KvrelayMixedModels}
      - {eval_time: 30m, alertname: KvrelayPrefillBottleneck}
      - {eval_time: 30m, alertname: KvrelayDecodeBottleneck}
      - {eval_time: 30m, alertname: KvrelaySlowFirstToken}
      - {eval_time: 30m, alertname: KvrelaySlowTokens}
      - {eval_time: 30m, alertname: KvrelayPreempting}
      - {eval_time: 30m, alertname: KvrelayOperatorHolding}
      - {eval_time: 30m, alertname: KvrelayTransportFellBack}
      - {eval_time: 30m, alertname: KvrelayTransportSlow}
      - {eval_time: 30m, alertname: KvrelayBlocksQuarantined}
      - {eval_time: 30m, alertname: KvrelayMessagesDropped}

  - name: one installation loses its frontends, and another keeps them
    interval: 1m
    input_series:
      - {series: 'kvrelay_ready{namespace="a"}', values: 1x10 stale}
      - {series: 'kvrelay_ready{namespace="b"}', values: 1x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelayNoFrontend
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a}
            exp_annotations:
              summary: No frontend answers Prometheus.
              runbook: docs/runbook.md#kvrelaynofrontend

  - name: a pool is empty
    interval: 1m
    input_series:
      - {series: 'kvrelay_ready{instance="f"}', values: 0x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelayNotReady
        exp_alerts:
          - exp_labels: {severity: critical, instance: f}
            exp_annotations:
              summary: Frontend f lacks a worker of a pool that was asked for.
              runbook: docs/runbook.md#kvrelaynotready

  - name: a worker stops answering
    interval: 1m
    input_series:
      - {series: 'kvrelay_info{job="k", instance="d"}', values: 1x10 stale}
      - {series: 'up{job="k", instance="d", component="decode"}', values: 1x10 0x20}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelayTargetDown
        exp_alerts:
          - exp_labels: {severity: warning, job: k, instance: d, component: decode}
            exp_annotations:
              summary: The decode at d does not answer Prometheus.
              runbook: docs/runbook.md#kvrelaytargetdown

  - name: a tenth of requests fail
    interval: 1m
    input_series:
      - {series: 'kvrelay_requests_total{state="done"}', values: 0+90x30}
      - {series: 'kvrelay_requests_total{state="failed"}', values: 0+10x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelayRequestsFailing
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: 10% of requests fail.
              runbook: docs/runbook.md#kvrelayrequestsfailing

  - name: refusals go on
    interval: 1m
    input_series:
      - {series: 'kvrelay_errors_total{code="overloaded"}', values: 0+5x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelayOverloaded
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Requests are being refused with 429.
              runbook: docs/runbook.md#kvrelayoverloaded

  - name: losses go on
    interval: 1m
    input_series:
      - {series: 'kvrelay_retries_total{cause="lost"}', values: 0+1x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelayRetrying
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Workers or transfers keep getting lost.
              runbook: docs/runbook.md#kvrelayretrying

  - name: a worker was stuck, and has exited
    interval: 1m
    input_series:
      - {series: 'kvrelay_worker_state{instance="d", state="stuck"}', values: 0x24 1 stale}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelayWorkerStuck
        exp_alerts:
          - exp_labels: {severity: warning, instance: d, state: stuck}
            exp_annotations:
              summary: A step on d has passed --step-timeout-s.
              runbook: docs/runbook.md#kvrelayworkerstuck

  - name: Redis is away
    interval: 1m
    input_series:
      - {series: 'kvrelay_redis_up{instance="f"}', values: 1x20 0x10}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelayRedisUnreachable
        exp_alerts:
          - exp_labels: {severity: warning, instance: f}
            exp_annotations:
              summary: Frontend f cannot reach Redis.
              runbook: docs/runbook.md#kvrelayredisunreachable

  - name: prefill stays full
    interval: 1m
    input_series:
      - {series: 'kvrelay_bottleneck{part="prefill"}', values: 1x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelayPrefillBottleneck
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Prompts queue for the prefill pool, which is always busy.
              runbook: docs/runbook.md#kvrelayprefillbottleneck

  - name: decode stays full
    interval: 1m
    input_series:
      - {series: 'kvrelay_bottleneck{part="decode"}', values: 1x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelayDecodeBottleneck
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Prompts wait for room in the decode pool.
              runbook: docs/runbook.md#kvrelaydecodebottleneck

  - name: a tenth of first tokens are late
    interval: 1m
    input_series:
      - {series: 'kvrelay_request_first_token_seconds_bucket{le="5.0"}', values: 0+90x30}
      - {series: 'kvrelay_request_first_token_seconds_bucket{le="7.5"}', values: 0+100x30}
      - {series: 'kvrelay_request_first_token_seconds_bucket{le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelaySlowFirstToken
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: One request in twenty waits over 5 s for its first token.
              runbook: docs/runbook.md#kvrelayslowfirsttoken

  - name: a tenth of the gaps are long
    interval: 1m
    input_series:
      - {series: 'kvrelay_token_gap_seconds_bucket{le="0.2"}', values: 0+90x30}
      - {series: 'kvrelay_token_gap_seconds_bucket{le="0.3"}', values: 0+100x30}
      - {series: 'kvrelay_token_gap_seconds_bucket{le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelaySlowTokens
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: One token in twenty comes over 200 ms after the one before.
              runbook: docs/runbook.md#kvrelayslowtokens

  - name: preemptions go on
    interval: 1m
    input_series:
      - {series: 'kvrelay_preemptions_total{instance="d"}', values: 0+2x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelayPreempting
        exp_alerts:
          - exp_labels: {severity: warning, instance: d}
            exp_annotations:
              summary: Worker d keeps running out of KV blocks.
              runbook: docs/runbook.md#kvrelaypreempting

  - name: the operator hears nothing
    interval: 1m
    input_series:
      - {series: 'kvrelay_operator_holding{instance="o"}', values: 1x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelayOperatorHolding
        exp_alerts:
          - exp_labels: {severity: warning, instance: o}
            exp_annotations:
              summary: The operator cannot act, so the pools keep their sizes.
              runbook: docs/runbook.md#kvrelayoperatorholding

  - name: one of two GPU workers has only TCP
    interval: 1m
    input_series:
      - {series: 'kvrelay_info{job="k", instance="p", device="cuda"}', values: 1x30}
      - {series: 'kvrelay_info{job="k", instance="q", device="cuda"}', values: 1x30}
      - {series: 'kvrelay_kv_link{job="k", instance="p", component="prefill", transport="tcp"}', values: 1x30}
      - {series: 'kvrelay_kv_link{job="k", instance="q", component="prefill", transport="cuda_ipc"}', values: 1x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelayTransportFellBack
        exp_alerts:
          - exp_labels: {severity: warning, job: k, instance: p}
            exp_annotations:
              summary: GPU worker p sends KV blocks over TCP.
              runbook: docs/runbook.md#kvrelaytransportfellback

  - name: one of two links is slow
    interval: 1m
    input_series:
      - {series: 'kvrelay_kv_link_bytes_per_second{job="k", instance="p", peer="d"}', values: 1e8x30}
      - {series: 'kvrelay_kv_link_bytes_per_second{job="k", instance="p", peer="e"}', values: 5e9x30}
      - {series: 'kvrelay_kv_write_seconds_sum{job="k", instance="p"}', values: 0+40x30}
      - {series: 'kvrelay_kv_write_seconds_count{job="k", instance="p"}', values: 0+100x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelayTransportSlow
        exp_alerts:
          - exp_labels: {severity: warning, job: k, instance: p}
            exp_annotations:
              summary: Worker p sends KV blocks at 100MB/s.
              runbook: docs/runbook.md#kvrelaytransportslow

  - name: a host has vanished
    interval: 1m
    input_series:
      - {series: 'kvrelay_kv_blocks{instance="d", state="quarantined"}', values: 9x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelayBlocksQuarantined
        exp_alerts:
          - exp_labels: {severity: warning, instance: d, state: quarantined}
            exp_annotations:
              summary: Worker d has 9 KV blocks in quarantine.
              runbook: docs/runbook.md#kvrelayblocksquarantined

  - name: a peer speaks another version
    interval: 1m
    input_series:
      - {series: 'kvrelay_messages_dropped_total{instance="d", component="decode", cause="version"}', values: 0+300x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelayMessagesDropped
        exp_alerts:
          - exp_labels: {severity: warning, instance: d, component: decode}
            exp_annotations:
              summary: The decode at d drops control messages.
              runbook: docs/runbook.md#kvrelaymessagesdropped

  - name: Redis is full, and workers of another model have joined
    interval: 1m
    input_series:
      - {series: 'kvrelay_redis_full{instance="f"}', values: 1x30}
      - {series: 'kvrelay_model_workers{instance="f", model="a", fingerprint="1"}', values: 2x30}
      - {series: 'kvrelay_model_workers{instance="f", model="a", fingerprint="2"}', values: 2x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: KvrelayRedisFull
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Redis is full, and takes no new sessions.
              runbook: docs/runbook.md#kvrelayredisfull
      - eval_time: 30m
        alertname: KvrelayMixedModels
        exp_alerts:
          - exp_labels: {severity: warning, instance: f}
            exp_annotations:
              summary: Frontend f serves 2 sets of weights under one name.
              runbook: docs/runbook.md#kvrelaymixedmodels
