apiVersion: 1

providers:
  - name: tender
    type: file
    options:
      path: /etc/grafana/dashboards
