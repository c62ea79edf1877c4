# PostgreSQL, Temporal and its UI, and Endstop's workers and API. docs/compose.md says how to use and change it.
name: endstop

x-password: &password ${POSTGRES_PASSWORD:-temporal}

x-database: &database
  ENDSTOP_DATABASE_URL: postgresql://temporal@postgres/endstop
  # Apart from the URL, so that no character of it needs escaping.
  PGPASSWORD: *password

x-health: &health
  interval: 5s
  timeout: 3s
  retries: 12
  start_period: 30s

x-setup: &setup
  image: temporalio/admin-tools:1.31.0
  entrypoint: [/bin/sh]
  volumes: [./deploy:/deploy:ro]
  restart: on-failure:5

services:
  postgres:
    image: postgres:16.10-alpine
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: *password
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      <<: *health
      # Over TCP, since the temporary server of a first start already answers on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=temporal]
    restart: unless-stopped

  schema:
    <<: *setup
    command: [/deploy/schema.sh]
    environment:
      SQL_PASSWORD: *password
    depends_on:
      postgres: {condition: service_healthy}

  temporal:
    image: temporalio/server:1.31.0
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: *password
      BIND_ON_IP: 0.0.0.0
      # The image's default is 4. Only a new database takes this: one that exists keeps the number that it has.
      NUM_HISTORY_SHARDS: ${NUM_HISTORY_SHARDS:-128}
      DYNAMIC_CONFIG_FILE_PATH: /deploy/dynamic-config.yaml
    volumes: [./deploy:/deploy:ro]
    ports: ["127.0.0.1:${ENDSTOP_SERVER_PORT:-7233}:7233"]
    healthcheck:
      <<: *health
      test: [CMD, nc, -z, 127.0.0.1, "7233"]
    depends_on:
      schema: {condition: service_completed_successfully}
    restart: unless-stopped

  namespace:
    <<: *setup
    command: [/deploy/namespace.sh]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    depends_on:
      temporal: {condition: service_healthy}

  ui:
    image: temporalio/ui:2.49.1
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_NOTIFY_ON_NEW_VERSION: "false"
    ports: ["127.0.0.1:${ENDSTOP_UI_PORT:-8233}:8080"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8080/"]
    depends_on:
      temporal: {condition: service_healthy}
    restart: unless-stopped

  worker:
    build: .
    command: [endstop, worker, examples/refund_desk.py, --health-port, "8080"]
    environment:
      <<: *database
      TEMPORAL_ADDRESS: temporal:7233
      ENDSTOP_ARTIFACTS: /var/lib/endstop/artifacts
      ENDSTOP_STREAM_URL: redis://valkey:6379
      # These have no value, so each is passed on only if it is set.
      ENDSTOP_TASK_QUEUE:
      ENDSTOP_MODEL:
      ANTHROPIC_API_KEY:
      ANTHROPIC_AUTH_TOKEN:
      ANTHROPIC_BASE_URL:
      OPENAI_API_KEY:
      OPENAI_BASE_URL:
      GEMINI_API_KEY:
      GOOGLE_API_KEY:
      OPENROUTER_API_KEY:
      OLLAMA_API_KEY:
      ENDSTOP_COMPAT_API_KEY:
      ENDSTOP_COMPAT_BASE_URL:
      ENDSTOP_GEMINI_BASE_URL:
      ENDSTOP_OLLAMA_BASE_URL:
      ENDSTOP_OPENROUTER_BASE_URL:
      OTEL_EXPORTER_OTLP_ENDPOINT:
      OTEL_EXPORTER_OTLP_TRACES_ENDPOINT:
      OTEL_EXPORTER_OTLP_HEADERS:
      OTEL_SERVICE_NAME:
    volumes: [artifacts:/var/lib/endstop/artifacts]
    init: true  # Reaps what commands and MCP servers leave behind.
    stop_grace_period: 45s  # A worker drains for 30 s.
    deploy:
      replicas: 2
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8080/health")
    depends_on:
      namespace: {condition: service_completed_successfully}
      valkey: {condition: service_started}
    restart: unless-stopped

  # The HTTP API and the console. It doesn't start without ENDSTOP_API_TOKEN.
  api:
    build: .
    command:
      - endstop
      - serve
      - --host=0.0.0.0
      - --agent=desk
      - --temporal-ui=http://127.0.0.1:${ENDSTOP_UI_PORT:-8233}
    environment:
      <<: *database
      TEMPORAL_ADDRESS: temporal:7233
      ENDSTOP_ARTIFACTS: /var/lib/endstop/artifacts
      ENDSTOP_STREAM_URL: redis://valkey:6379
      ENDSTOP_API_TOKEN:
      ENDSTOP_TASK_QUEUE:
      OTEL_EXPORTER_OTLP_ENDPOINT:
      OTEL_EXPORTER_OTLP_TRACES_ENDPOINT:
      OTEL_EXPORTER_OTLP_HEADERS:
    volumes: [artifacts:/var/lib/endstop/artifacts]
    ports: ["127.0.0.1:${API_PORT:-8400}:8400"]
    stop_grace_period: 15s  # Requests get 10 s to finish.
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8400/health")
    depends_on:
      namespace: {condition: service_completed_successfully}
      valkey: {condition: service_started}
    restart: unless-stopped

  # Carries events and live text, and stores nothing.
  valkey:
    image: valkey/valkey:9.0.0
    command: [valkey-server, --save, ""]
    ports: ["127.0.0.1:${ENDSTOP_STREAM_PORT:-6379}:6379"]
    healthcheck:
      <<: *health
      test: [CMD, valkey-cli, ping]
    restart: unless-stopped

  jaeger:
    profiles: [tracing]
    image: jaegertracing/jaeger:2.15.0
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0
    ports: ["127.0.0.1:16686:16686", "127.0.0.1:4318:4318"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:13133/status"]
    restart: unless-stopped

volumes:
  postgres:
  artifacts:
