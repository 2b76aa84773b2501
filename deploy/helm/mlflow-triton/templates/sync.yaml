{{- if .Values.sync.enabled }}
{{- $own := .Values.sync }}
{{- $shared := include "mlflow-triton.sharedVariables" . | fromYaml }}
{{- $owner := printf "helm:%s/%s" .Release.Namespace .Release.Name }}
{{- $file := dict "owner" $owner "interval_s" $own.intervalSeconds "prune" $own.prune "deployments" .Values.deployments }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mlflow-triton.metadata" (list . "sync" "sync") | nindent 2 }}
data:
  deployments.yaml: |
    {{- toPrettyJson $file | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "mlflow-triton.metadata" (list . "sync" "sync") | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "mlflow-triton.selector" (list . "sync") | nindent 6 }}
  template:
    metadata:
      {{- $metadata := include "mlflow-triton.podMetadata" (list . "sync" 8080) | fromYaml }}
      {{- /* With a new pod for each file, one that sync cannot read fails the upgrade, and the old pod goes on. */}}
      {{- $_ := set $metadata.annotations "checksum/deployments" (toJson $file | sha256sum) }}
      {{- toYaml $metadata | nindent 6 }}
    spec:
      {{- include "mlflow-triton.pod" (list . "sync") | nindent 6 }}
      serviceAccountName: {{ include "mlflow-triton.name" . }}-bucket
      # Sync finishes the change in progress before it exits.
      terminationGracePeriodSeconds: 600
      containers:
        - name: sync
          {{- include "mlflow-triton.ourImage" . | nindent 10 }}
          command: [mlflow-triton, sync]
          args: [/config/deployments.yaml, "--listen=0.0.0.0:8080"]
          env:
            {{- include "mlflow-triton.keyHeaders" . | nindent 12 }}
            {{- $target := dict "TRITON_URL" (include "mlflow-triton.replicas" .) }}
            {{- include "mlflow-triton.variables" (list $shared $target $own.env) | trim | nindent 12 }}
          {{- include "mlflow-triton.envFrom" (list . $own) | nindent 10 }}
          ports:
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $own.resources }}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            {{- range $own.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ include "mlflow-triton.name" . }}-sync}}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- range $own.volumes }}
        - {{ toJson . }}
        {{- end }}
---
# For MLflow's webhooks.
apiVersion: v1
kind: Service
metadata:
  {{- include "mlflow-triton.metadata" (list . "sync" "sync") | nindent 2 }}
spec:
  selector:
    {{- include "mlflow-triton.selector" (list . "sync") | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: metrics}
{{- else if .Values.deployments }}
{{- fail "deployments has no effect while sync.enabled is false." }}
{{- end }}
