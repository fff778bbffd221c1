global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: weirgate
    static_configs:
      - targets: ["weirgate-1:9464", "weirgate-2:9464"]
