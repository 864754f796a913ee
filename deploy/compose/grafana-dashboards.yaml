apiVersion: 1
providers:
  - name: meshkeeper
    type: file
    options:
      path: /etc/grafana/dashboards
