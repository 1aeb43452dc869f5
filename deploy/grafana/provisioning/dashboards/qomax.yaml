apiVersion: 1
providers:
  - name: qomax
    type: file
    options:
      path: /etc/grafana/dashboards
