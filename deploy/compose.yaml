# Requires QOMAX_TOKEN, POSTGRES_PASSWORD and GRAFANA_PASSWORD, in the environment or in deploy/.env.
# See docs/monitoring.md.
name: qomax

services:
  qomax:
    build: ..
    restart: unless-stopped
    environment:
      QOMAX_TOKEN: ${QOMAX_TOKEN:?set it to a long random string}
      QOMAX_DB: postgresql://qomax@postgres/qomax
      # Separate from the URL, so that it needs no percent-encoding.
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a long random string}
    ports:
      - ${QOMAX_PUBLISH:-127.0.0.1}:50051:50051
      - ${QOMAX_PUBLISH:-127.0.0.1}:9464:9464
    depends_on:
      postgres:
        condition: service_healthy

  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: qomax
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a long random string}
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      # Use TCP: during initialization, a temporary server listens on the Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=qomax]
      interval: 5s
      start_period: 1m

  # Prometheus has no authentication, so its port is not published. Query it in Grafana Explore.
  prometheus:
    image: prom/prometheus:v3.16.0
    restart: unless-stopped
    secrets: [qomax_token]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:13.3.1
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to a long random string}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/qomax.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]

secrets:
  qomax_token:
    environment: QOMAX_TOKEN

volumes:
  postgres:
  prometheus:
  grafana:
