global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

# One job for each database.
scrape_configs:
  - job_name: orders
    static_configs:
      - targets: ["publisher:9470"]
  - job_name: views
    static_configs:
      - targets: ["sink:9470"]
