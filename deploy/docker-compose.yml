# Three NATS servers, two Tender servers and three agents on one machine: see docs/deploy.md.
#
#   docker compose up -d
#   docker compose run --rm cli run -- hostname
#
# `--profile monitoring` adds Prometheus, Grafana and Jaeger: see docs/metrics.md.
#
# The first start makes the passwords. Each container mounts only its own.

x-tender: &tender
  image: ${TENDER_IMAGE:-localhost/tender}
  # The service `init` builds or pulls it.
  pull_policy: never
  init: true
  restart: unless-stopped
  depends_on: &after-init
    init:
      condition: service_completed_successfully

# Empty means off. With the profile `monitoring`, set it to http://jaeger:4318.
x-traces: &traces
  OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}

x-monitoring: &monitoring
  profiles: [monitoring]
  restart: unless-stopped
  cap_drop: [ALL]

x-nats: &nats
  image: ${NATS_IMAGE:-nats:2.15-alpine}
  entrypoint: [nats-server, -c]
  restart: unless-stopped
  depends_on: *after-init

x-server: &server
  <<: *tender
  # While its port is published on loopback only, no password crosses a network.
  entrypoint:
    - sh
    - -c
    - case ${PUBLISH_ON:-127.0.0.1} in 127.*) set -- "$$@" --behind-proxy;; esac; exec tender "$$@"
    - sh
  command: [server, --http, "0.0.0.0:7480"]
  environment:
    <<: *traces
    TENDER_ENV_FILE: /etc/tender/cluster/servers/default/env
  volumes:
    - server-login:/etc/tender/cluster/servers/default:ro
    - server-data:/var/lib/tender
  read_only: true
  cap_drop: [ALL]

x-agent: &agent
  <<: *tender
  entrypoint: [container-agent, --run-as, task, --http, "0.0.0.0:7482"]
  command: [--resources, "${AGENT_RESOURCES:-cpus=2,mem=4G},gpus=0"]
  # For making cgroups beneath its own, and for setting and checking their device rules.
  cap_add: [SYS_ADMIN, NET_ADMIN]
  security_opt: ["apparmor:unconfined"]
  # NCCL and data loaders outgrow Docker's 64 MB. This reserves nothing: each page counts towards
  # the memory limit of the task that wrote it.
  shm_size: 1024gb

services:
  init:
    image: ${TENDER_IMAGE:-localhost/tender}
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        BASE_IMAGE: ${BASE_IMAGE:-debian:12-slim}
        RUST_IMAGE: ${RUST_IMAGE:-rust:1.95-bookworm}
    command: >-
      init --tls --nats nats-1,nats-2,nats-3 --agent agent-a,agent-b,agent-c
      --alias ${PUBLISH_AS:-localhost},${PUBLISH_ON:-127.0.0.1} --store-dir /var/lib/nats
    volumes:
      - secrets:/etc/tender/cluster
      - nats-1-config:/etc/tender/cluster/nats/nats-1
      - nats-2-config:/etc/tender/cluster/nats/nats-2
      - nats-3-config:/etc/tender/cluster/nats/nats-3
      - server-login:/etc/tender/cluster/servers/default
      - agent-a-login:/etc/tender/cluster/agents/agent-a
      - agent-b-login:/etc/tender/cluster/agents/agent-b
      - agent-c-login:/etc/tender/cluster/agents/agent-c
      - admin-login:/etc/tender/cluster/users/admin

  cli:
    <<: *tender
    profiles: [cli]
    restart: "no"
    depends_on: {}
    environment:
      <<: *traces
      TENDER_ENV_FILE: /etc/tender/cluster/users/admin/env
    volumes:
      - admin-login:/etc/tender/cluster/users/admin:ro

  nats-1:
    <<: *nats
    command: [/etc/tender/cluster/nats/nats-1/nats.conf]
    ports: ["${PUBLISH_ON:-127.0.0.1}:4222:4222"]
    volumes:
      - nats-1-config:/etc/tender/cluster/nats/nats-1:ro
      - nats-1-data:/var/lib/nats

  nats-2:
    <<: *nats
    command: [/etc/tender/cluster/nats/nats-2/nats.conf]
    ports: ["${PUBLISH_ON:-127.0.0.1}:4223:4222"]
    volumes:
      - nats-2-config:/etc/tender/cluster/nats/nats-2:ro
      - nats-2-data:/var/lib/nats

  nats-3:
    <<: *nats
    command: [/etc/tender/cluster/nats/nats-3/nats.conf]
    ports: ["${PUBLISH_ON:-127.0.0.1}:4224:4222"]
    volumes:
      - nats-3-config:/etc/tender/cluster/nats/nats-3:ro
      - nats-3-data:/var/lib/nats

  server-1:
    <<: *server
    ports: ["${PUBLISH_ON:-127.0.0.1}:7480:7480"]

  server-2:
    <<: *server
    ports: ["${PUBLISH_ON:-127.0.0.1}:7481:7480"]

  agent-a:
    <<: *agent
    hostname: agent-a
    environment:
      <<: *traces
      TENDER_ENV_FILE: /etc/tender/cluster/agents/agent-a/env
    volumes:
      - agent-a-login:/etc/tender/cluster/agents/agent-a:ro
      - agent-a-data:/var/lib/tender

  agent-b:
    <<: *agent
    hostname: agent-b
    environment:
      <<: *traces
      TENDER_ENV_FILE: /etc/tender/cluster/agents/agent-b/env
    volumes:
      - agent-b-login:/etc/tender/cluster/agents/agent-b:ro
      - agent-b-data:/var/lib/tender

  agent-c:
    <<: *agent
    hostname: agent-c
    environment:
      <<: *traces
      TENDER_ENV_FILE: /etc/tender/cluster/agents/agent-c/env
    volumes:
      - agent-c-login:/etc/tender/cluster/agents/agent-c:ro
      - agent-c-data:/var/lib/tender

  prometheus:
    <<: *monitoring
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v2.55.1}
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus-data:/prometheus

  grafana:
    <<: *monitoring
    image: ${GRAFANA_IMAGE:-grafana/grafana:11.3.0}
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # There are no accounts, and so no password: every visitor is a viewer.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tender.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro

  jaeger:
    <<: *monitoring
    image: ${JAEGER_IMAGE:-jaegertracing/all-in-one:1.62.0}
    ports: ["127.0.0.1:16686:16686", "127.0.0.1:4318:4318"]
    environment:
      COLLECTOR_OTLP_ENABLED: "true"
      COLLECTOR_OTLP_HTTP_HOST_PORT: 0.0.0.0:4318
      MEMORY_MAX_TRACES: "50000"

volumes:
  prometheus-data:
  secrets:
  admin-login:
  server-login:
  server-data:
  nats-1-config:
  nats-1-data:
  nats-2-config:
  nats-2-data:
  nats-3-config:
  nats-3-data:
  agent-a-login:
  agent-a-data:
  agent-b-login:
  agent-b-data:
  agent-c-login:
  agent-c-data:
