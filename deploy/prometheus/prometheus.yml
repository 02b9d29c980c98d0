# For the `monitoring` profile of docker-compose.yml. Elsewhere, change the targets.

global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: tender-server
    static_configs:
      - targets: ["server-1:7480", "server-2:7480"]

  - job_name: tender-agent
    static_configs:
      - targets: ["agent-a:7482", "agent-b:7482", "agent-c:7482"]
