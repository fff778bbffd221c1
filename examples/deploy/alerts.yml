# Prometheus alerts. They expect the scrape job to be named weirgate; the thresholds are starting points.
groups:
  - name: weirgate
    rules:
      - alert: WeirgateDown
        expr: up{job="weirgate"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
      - alert: WeirgateRefusingMuch
        expr: |
          sum by (job, policy) (rate(weirgate_decisions_total{outcome="refused"}[5m]))
            / sum by (job, policy) (rate(weirgate_decisions_total[5m])) > 0.25
          and sum by (job, policy) (rate(weirgate_decisions_total{outcome="refused"}[5m])) > 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Policy {{ $labels.policy }} refuses {{ $value | humanizePercentage }} of its requests."
          description: "RL.REFUSED shows whether that is one client or many. If many, the limit or trusted_proxies may be wrong."
      - alert: WeirgateCannotDecide
        expr: sum by (job, instance) (rate(weirgate_decisions_total{outcome="unavailable"}[5m])) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} answers 503, for lack of memory or of its store."
      - alert: WeirgateEvicting
        expr: increase(weirgate_evictions_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} forgets logs to stay within max_memory, so some clients can exceed their limit."
      - alert: WeirgateStoreDown
        expr: weirgate_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach the shared store, and follows store.on_failure."
      - alert: WeirgateSettingsStale
        expr: weirgate_settings_stale == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} failed to reload and serves older settings. A restart would fail."
      - alert: WeirgateStateNotSaved
        expr: increase(weirgate_state_saves_total{outcome="failed"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot save its state, so a restart would refill quotas."
      - alert: WeirgateUpstreamFailing
        expr: sum by (job, instance) (rate(weirgate_upstream_errors_total[5m])) > 0.1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot get answers from its upstream."
      - alert: WeirgateConnectionsRefused
        expr: rate(weirgate_connections_refused_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} closes new connections at bounds.{{ $labels.bound }}."
      - alert: WeirgateJwksUnreachable
        expr: increase(weirgate_jwks_fetches_total{outcome="failed"}[5m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot fetch jwks_url, so tokens under a new key count as anonymous."
