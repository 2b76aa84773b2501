{{/* Short enough for a Service's name with our longest suffix. */}}
{{- define "mlflow-triton.name" -}}
{{- .Release.Name | replace "." "-" | trunc 48 | trimSuffix "-" -}}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "mlflow-triton.selector" -}}
app.kubernetes.io/name: mlflow-triton
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ COMPONENT SUFFIX). */}}
{{- define "mlflow-triton.metadata" -}}
{{- $root := first . -}}
name: {{ include "mlflow-triton.name" $root }}-{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "mlflow-triton.selector" (list $root (index . 1)) | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* A user's text in an argument or a variable, where Kubernetes would expand $(NAME). */}}
{{- define "mlflow-triton.text" -}}
{{- (kindIs "string" .) | ternary . (toJson .) | replace "$" "$$" | quote -}}
{{- end }}

{{- define "mlflow-triton.repository" -}}
{{- $address := required "Set repository to the bucket, as in --set repository=s3://bucket/prefix." .Values.repository -}}
{{- if and $address (not (regexMatch "^s3://[^@\\s]+$" $address)) -}}
{{- fail "repository must be s3://bucket/prefix or s3://http(s)://host:port/bucket/prefix, without credentials." -}}
{{- end -}}
{{- $address -}}
{{- end }}

{{- define "mlflow-triton.trackingUri" -}}
{{- $uri := required "Set trackingUri to the MLflow server, as in --set trackingUri=http://mlflow:5000." .Values.trackingUri -}}
{{- if regexMatch "://[^/]*@" $uri -}}
{{- fail "trackingUri must hold no credentials. Put them in a Secret, and name that in sync.envFrom." -}}
{{- end -}}
{{- if and $uri (not (regexMatch "^([a-z][a-z0-9+]*://|databricks|arn:)" $uri)) -}}
{{- fail "trackingUri must start with its scheme, as in http://mlflow:5000." -}}
{{- end -}}
{{- $uri -}}
{{- end }}

{{/* The ready replicas. The name relies on the pods' search domains, so it holds in a cluster with any domain. */}}
{{- define "mlflow-triton.replicas" -}}
dns://{{ include "mlflow-triton.name" . }}-triton-ready.{{ .Release.Namespace }}.svc:8000?grpc=8001
{{- end }}

{{- define "mlflow-triton.keySecret" -}}
{{- .Values.controlKey.existingSecret | default (printf "%s-control" (include "mlflow-triton.name" .)) -}}
{{- end }}

{{- define "mlflow-triton.keyVariable" -}}
- name: CONTROL_KEY
  valueFrom:
    secretKeyRef: {name: {{ include "mlflow-triton.keySecret" . | quote }}, key: key}
{{- end }}

{{/* For a container that loads models. */}}
{{- define "mlflow-triton.keyHeaders" -}}
{{ include "mlflow-triton.keyVariable" . }}
- name: TRITON_HEADERS
  value: mlflow-triton-key=$(CONTROL_KEY),triton-grpc-protocol-mlflow-triton-key=$(CONTROL_KEY)
{{- end }}

{{/* Takes a list of maps. A later one overrides an earlier one, so that no name comes twice. */}}
{{- define "mlflow-triton.variables" -}}
{{- $all := dict "MLFLOW_TRITON_CACHE" "/cache" "MLFLOW_DISABLE_TELEMETRY" "true" "TRITON_SHARED_MEMORY" "off" -}}
{{- range . }}{{ range $name, $value := . }}{{ $_ := set $all $name $value }}{{ end }}{{ end -}}
{{- range $name, $value := $all }}
- name: {{ $name | quote }}
  {{- if kindIs "map" $value }}
  valueFrom: {{ toJson $value.valueFrom }}
  {{- else }}
  value: {{ include "mlflow-triton.text" $value }}
  {{- end }}
{{- end }}
{{- end }}

{{/* For a container that reads the bucket. Takes (list $ THE COMPONENT'S VALUES). */}}
{{- define "mlflow-triton.envFrom" -}}
{{- $sources := list -}}
{{- /* Keys in variables would come before the identity of a service account. */ -}}
{{- $shared := (last .).serviceAccountName | empty | ternary (first .).Values.aws.existingSecret "" -}}
{{- with (last .).awsSecret | default $shared }}{{ $sources = list (dict "secretRef" (dict "name" .)) }}{{ end -}}
envFrom: {{ concat $sources (last .).envFrom | default list | toJson }}
{{- end }}

{{- define "mlflow-triton.sharedVariables" -}}
TRITON_MODEL_REPO: {{ include "mlflow-triton.repository" . | quote }}
MLFLOW_TRACKING_URI: {{ include "mlflow-triton.trackingUri" . | quote }}
AWS_DEFAULT_REGION: {{ .Values.aws.region | quote }}
{{- end }}

{{- define "mlflow-triton.restricted" -}}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "mlflow-triton.ourImage" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion | toJson | trimAll "\"" -}}
image: {{ printf "%s:%s" .Values.image.repository $tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy | quote }}
{{ include "mlflow-triton.restricted" . }}
{{- end }}

{{/* Takes (list $ COMPONENT METRICS PORT). Without a port, it is 0. */}}
{{- define "mlflow-triton.podMetadata" -}}
{{- $root := first . -}}
{{- $annotations := deepCopy (get $root.Values (index . 1)).podAnnotations -}}
{{- if and (last .) $root.Values.prometheus.annotations -}}
{{- $annotations = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString (last .))) -}}
{{- end -}}
labels:
  {{- include "mlflow-triton.selector" (list $root (index . 1)) | nindent 2 }}
annotations: {{ toJson $annotations }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "mlflow-triton.pod" -}}
{{- $root := first . -}}
{{- $own := get $root.Values (last .) -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{ toJson $root.Values.podSecurityContext }}
imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
nodeSelector: {{ toJson $own.nodeSelector }}
tolerations: {{ toJson $own.tolerations }}
affinity: {{ toJson $own.affinity }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "mlflow-triton.selector" . | nindent 8 }}
{{- end }}

{{/* Under an autoscaler, an upgrade repeats the present count: without one, it would fall to 1. Takes (list $ COMPONENT). */}}
{{- define "mlflow-triton.replicaCount" -}}
{{- $root := first . -}}
{{- $own := get $root.Values (last .) -}}
{{- if not $own.autoscaling.enabled -}}
replicas: {{ $own.replicas }}
{{- else -}}
{{- with lookup "apps/v1" "Deployment" $root.Release.Namespace (printf "%s-%s" (include "mlflow-triton.name" $root) (last .)) -}}
replicas: {{ .spec.replicas }}
{{- end -}}
{{- end -}}
{{- end }}

{{/* The autoscaler and the disruption budget. Takes (list $ COMPONENT). */}}
{{- define "mlflow-triton.scaling" -}}
{{- $root := first . -}}
{{- $component := last . -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "mlflow-triton.metadata" (list $root $component $component) | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "mlflow-triton.selector" . | nindent 6 }}
{{- with (get $root.Values $component).autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "mlflow-triton.metadata" (list $root $component $component) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "mlflow-triton.name" $root }}-{{ $component }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  {{- if .metrics }}
  metrics: {{ toJson .metrics }}
  {{- else }}
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: {{ .cpuPercent }}}}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
