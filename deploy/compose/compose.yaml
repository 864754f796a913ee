# A watched coordinator for one machine. It has no token, so its ports open on loopback only.
#   docker compose -f deploy/compose/compose.yaml up --build
name: meshkeeper

services:
  coordinator:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    command:
      - serve
      - --listen=0.0.0.0:7470
      - --metrics=0.0.0.0:7471
      - --advertise=127.0.0.1:7470
      - --store=etcd://etcd:2379
    ports: ["127.0.0.1:7470:7470"]
    depends_on:
      etcd: {condition: service_healthy}
    restart: unless-stopped

  etcd:
    image: quay.io/coreos/etcd:v3.6.4
    command:
      - etcd
      - --data-dir=/var/lib/etcd
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=1h
    healthcheck:
      test: [CMD, etcdctl, endpoint, health]
      interval: 2s
      retries: 30
    volumes: ["etcd:/var/lib/etcd"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/meshkeeper/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/meshkeeper.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/meshkeeper.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/meshkeeper.yaml:ro
      - ../helm/meshkeeper/files/dashboard.json:/etc/grafana/dashboards/meshkeeper.json:ro
    restart: unless-stopped

volumes:
  etcd:
  prometheus:
