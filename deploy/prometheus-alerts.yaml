# Alert rules for Prometheus. docs/monitoring.md says what to scrape. The thresholds are starting points.
groups:
  - name: mlflow-triton
    rules:
      - alert: TritonDown
        expr: up{job=~".*triton.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.instance }}."

      # A killed process leaves its series behind. The second half leaves out a deployment that was deleted since.
      - alert: ModelProcessDead
        expr: |
          min by (instance, deployment) (
            timestamp(mlflow_triton_heartbeat_timestamp_seconds) - mlflow_triton_heartbeat_timestamp_seconds
          ) > 20
          and on (instance, deployment) label_replace(nv_inference_count, "deployment", "$1", "model", "(.*)")
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Triton's Python process for {{ $labels.deployment }} has died at {{ $labels.instance }}."
          description: "Every request fails. `mlflow-triton status {{ $labels.deployment }}` gives the remedy."

      - alert: ModelNotReady
        expr: |
          mlflow_triton_ready < 1
          and timestamp(mlflow_triton_heartbeat_timestamp_seconds) - mlflow_triton_heartbeat_timestamp_seconds <= 20
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "An instance of {{ $labels.deployment }} cannot answer at {{ $labels.instance }}."
          description: "`mlflow-triton status {{ $labels.deployment }}` gives the reason."

      - alert: ModelErrors
        expr: |
          sum by (deployment, release) (rate(mlflow_triton_requests_total{outcome="error"}[5m]))
          / sum by (deployment, release) (rate(mlflow_triton_requests_total[5m])) > 0.05
          and sum by (deployment, release) (increase(mlflow_triton_requests_total{outcome="error"}[5m])) >= 3
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.deployment }} fail."
          description: "The server's log has the tracebacks, under {{ $labels.deployment }}/{{ $labels.release }}."

      - alert: ModelBadInputs
        expr: |
          sum by (deployment, release) (rate(mlflow_triton_requests_total{outcome="bad_input"}[5m]))
          / sum by (deployment, release) (rate(mlflow_triton_requests_total[5m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }} refuses {{ $value | humanizePercentage }} of its requests."

      - alert: ModelSlow
        expr: |
          histogram_quantile(0.95, sum by (deployment, le) (rate(mlflow_triton_request_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 to {{ $labels.deployment }} takes over {{ $value | humanizeDuration }}."

      - alert: WorkerRestarting
        expr: sum by (instance, deployment) (increase(mlflow_triton_worker_restarts_total[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The worker of {{ $labels.deployment }} keeps restarting at {{ $labels.instance }}."

      - alert: RequestLogDropping
        expr: sum by (instance, deployment) (increase(mlflow_triton_request_log_dropped_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The request log of {{ $labels.deployment }} drops requests at {{ $labels.instance }}."

      # The only count of failures that a model on a native backend has.
      - alert: TritonRequestsFail
        expr: |
          sum by (model) (rate(nv_inference_request_failure[5m]))
          / (sum by (model) (rate(nv_inference_request_failure[5m]))
            + sum by (model) (rate(nv_inference_request_success[5m]))) > 0.05
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Triton fails {{ $value | humanizePercentage }} of the requests to {{ $labels.model }}."

      # It also covers a model that is not loaded at all, and so has no series on Triton's port.
      - alert: DeploymentOutOfStep
        expr: mlflow_triton_sync_in_step == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Sync cannot bring {{ $labels.deployment }} in step. Its log says why."
