# Copy this into ~/.ray on the head, beside the token that Ray's metrics ports ask for.
global:
  scrape_interval: 10s

scrape_configs:
  - job_name: ray
    authorization:
      credentials_file: auth_token
    file_sd_configs:
      - files: [/tmp/ray/prom_metrics_service_discovery.json]
