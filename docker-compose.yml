# Redis, a frontend and both pools on the CPU. See docs/compose.md.
name: kvrelay

x-environment: &environment
  KVRELAY_HOST: 0.0.0.0
  KVRELAY_PORT: 8000
  KVRELAY_REDIS_URL: redis://:${REDIS_PASSWORD:-kvrelay}@redis:6379/0
  # No control port is published. KVRELAY_CLUSTER_SECRET, if set, protects them all the same.
  KVRELAY_ALLOW_INSECURE: "true"
  KVRELAY_DRAIN_TIMEOUT_S: ${KVRELAY_DRAIN_TIMEOUT_S:-120}
  # A name with no value is passed on from the shell, if it is set there.
  KVRELAY_CLUSTER_SECRET:
  KVRELAY_MODEL:
  KVRELAY_REVISION:
  KVRELAY_MAX_MODEL_LEN:
  KVRELAY_LOG_FORMAT:
  HF_TOKEN:
  OTEL_EXPORTER_OTLP_ENDPOINT:

x-service: &service
  build:
    context: .
    target: cpu
  # Every other option goes in this file.
  env_file:
    - path: .env
      required: false
  volumes:
    - cache:/cache
  tmpfs:
    - /tmp:mode=1777
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    redis:
      condition: service_healthy
  # A worker that is beyond repair exits in order to be restarted.
  restart: unless-stopped
  # The drain, and 15 s to hand back what is left.
  stop_grace_period: ${KVRELAY_DRAIN_TIMEOUT_S:-120}s15s
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - |
        import http.client, os
        connection = http.client.HTTPConnection("127.0.0.1", int(os.environ["KVRELAY_PORT"]))
        connection.request("GET", "/ready")
        reply = connection.getresponse()
        raise SystemExit(0 if reply.status == 200 else reply.read().decode())
    interval: 5s
    timeout: 5s
    # The first start downloads the model.
    start_period: 30m

# A worker advertises its container's own address, so any number of them can run.
x-worker: &worker
  <<: *service
  environment:
    <<: *environment
    # Left alone, each worker would take every core.
    KVRELAY_THREADS: ${KVRELAY_THREADS:-2}
    KVRELAY_KV_BLOCKS:
  shm_size: 1gb

services:
  redis:
    image: redis:7.2
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD:-kvrelay}
      # A Redis that forgot its last writes would take a session back to an earlier piece.
      - --appendonly
      - "yes"
      - --appendfsync
      - always
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:-kvrelay}
    volumes:
      - redis:/data
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 2s
      timeout: 2s
      start_period: 1m

  frontend:
    <<: *service
    command: [frontend]
    environment:
      <<: *environment
      KVRELAY_API_KEY:
      KVRELAY_ADMIN_KEY:
      KVRELAY_SERVED_MODEL_NAME:
    ports:
      - host_ip: ${KVRELAY_HOST:-127.0.0.1}
        published: ${KVRELAY_PORT:-8000}
        target: 8000
    # Compose stops services in the reverse order, so open streams finish before the pools go.
    depends_on:
      redis:
        condition: service_healthy
      prefill:
        condition: service_started
      decode:
        condition: service_started

  prefill:
    <<: *worker
    command: [prefill]

  decode:
    <<: *worker
    command: [decode]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./charts/kvrelay/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      # Anyone who reaches the port may look, and there is no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/kvrelay.json
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/kvrelay.yml:ro
      - ./deploy/grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/kvrelay.yml:ro
      - ./charts/kvrelay/files/dashboard.json:/etc/dashboards/kvrelay.json:ro
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  redis:
  prometheus:
