global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: qomax
    authorization:
      credentials_file: /run/secrets/qomax_token
    static_configs:
      # List each replica, and not a load balancer.
      - targets: ["qomax:9464"]
