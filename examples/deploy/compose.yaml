# Two replicas that share one quota through Valkey, with Prometheus.
#   docker compose -f examples/deploy/compose.yaml up
#   for port in 8081 8082 8081 8082; do curl -si localhost:$port | grep -i '^ratelimit:'; done
#   docker compose -f examples/deploy/compose.yaml exec weirgate-1 weirgate top
name: weirgate-fleet

x-weirgate: &weirgate
  build: { context: ../.., dockerfile: examples/deploy/Dockerfile }
  command: [--config, /etc/weirgate/weirgate.toml]
  configs:
    - { source: weirgate, target: /etc/weirgate/weirgate.toml }
  cap_drop: [ALL]
  depends_on: [app, valkey]

services:
  weirgate-1:
    <<: *weirgate
    ports: ["127.0.0.1:8081:8080"]
  weirgate-2:
    <<: *weirgate
    ports: ["127.0.0.1:8082:8080"]
  app:
    image: traefik/whoami:v1.11
    command: [--port, "3000"]
  valkey:
    image: valkey/valkey:8-alpine
    # An evicted log would be a refilled quota.
    command: [valkey-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    volumes: [valkey:/data]
  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    configs:
      - { source: prometheus, target: /etc/prometheus/prometheus.yml }
      - { source: alerts, target: /etc/prometheus/alerts.yml }

configs:
  weirgate: { file: fleet.toml }
  prometheus: { file: prometheus.yml }
  alerts: { file: alerts.yml }

volumes:
  valkey:
