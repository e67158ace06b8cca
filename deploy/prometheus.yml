global:
  scrape_interval: 15s

scrape_configs:
  - job_name: tokenloom
    static_configs:
      - targets: ["router:8080"]
