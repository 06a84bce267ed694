# Orders flow from one database through Kafka into a read model in another. For trying things out: the
# passwords are public, and every port is on loopback.
name: outbox-relay

x-relay: &relay
  build: .
  init: true
  # Behind an init, every command gets it.
  stop_signal: SIGTERM
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: ["./examples:/examples:ro"]

x-daemon: &daemon
  <<: *relay
  restart: unless-stopped
  # Above daemon.grace.
  stop_grace_period: 30s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9470/readyz')"]
    interval: 10s
    timeout: 5s
    start_period: 30s

x-orders: &orders
  RELAY_DATABASE_URL: postgresql://orders:orders@postgres:5432/orders
  RELAY_KAFKA_BROKERS: kafka:19092

x-views: &views
  RELAY_DATABASE_URL: postgresql://views:views@postgres:5432/views
  RELAY_KAFKA_BROKERS: kafka:19092
  RELAY_CONFIG: /examples/read_model/relay.toml
  RELAY_OUTBOX_ENABLED: "false"
  RELAY_SINKS_ORDER_VIEW_GROUP_OFFSETS: ignore

services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_PASSWORD: postgres
    ports: ["127.0.0.1:5432:5432"]
    volumes:
      - postgres:/var/lib/postgresql
      - ./compose/databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
      - ./examples:/examples:ro
    healthcheck:
      # Over TCP, which the server that runs databases.sql does not listen on.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 2s
      start_period: 60s

  kafka:
    image: apache/kafka:4.4.0
    environment:
      CLUSTER_ID: b3V0Ym94LXJlbGF5LWRlbQ
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_NUM_PARTITIONS: 6
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 15s
      timeout: 15s
      start_period: 60s

  migrate-orders:
    <<: *relay
    command: [migrate]
    environment: *orders
    depends_on:
      postgres: {condition: service_healthy}

  migrate-views:
    <<: *relay
    command: [migrate]
    environment: *views
    depends_on:
      postgres: {condition: service_healthy}

  publisher:
    <<: *daemon
    command: [publish]
    environment: *orders
    ports: ["127.0.0.1:9470:9470"]
    depends_on:
      migrate-orders: {condition: service_completed_successfully}
      kafka: {condition: service_healthy}

  sink:
    <<: *daemon
    command: [sink, order-view]
    environment: *views
    ports: ["127.0.0.1:9471:9470"]
    depends_on:
      migrate-views: {condition: service_completed_successfully}
      kafka: {condition: service_healthy}

  order-writer:
    <<: *relay
    entrypoint: [python, /examples/order_writer.py]
    restart: unless-stopped
    environment: *orders
    depends_on:
      migrate-orders: {condition: service_completed_successfully}

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./helm/outbox-relay/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 10s

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/outbox-relay.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./compose/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/outbox-relay.yaml:ro
      - ./helm/outbox-relay/files/dashboard.json:/dashboards/outbox-relay.json:ro
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      start_period: 60s
    depends_on:
      prometheus: {condition: service_healthy}

volumes:
  postgres:
  kafka:
