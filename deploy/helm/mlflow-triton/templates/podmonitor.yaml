{{- with .Values.prometheus.podMonitor }}
{{- if .enabled }}
{{- $metadata := include "mlflow-triton.metadata" (list $ "monitoring" "triton") | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- merge $metadata (dict "labels" .labels) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: mlflow-triton
      app.kubernetes.io/instance: {{ $.Release.Name | quote }}
  podMetricsEndpoints:
    - {port: metrics, interval: {{ quote .interval }}}
{{- end }}
{{- end }}
