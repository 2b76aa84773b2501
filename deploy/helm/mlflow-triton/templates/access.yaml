apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "mlflow-triton.metadata" (list . "access" "bucket") | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- if not .Values.controlKey.existingSecret }}
{{- /* An upgrade keeps the key, since the old and the new pods must open each other's routes. */}}
{{- $existing := lookup "v1" "Secret" .Release.Namespace (include "mlflow-triton.keySecret" .) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "mlflow-triton.metadata" (list . "access" "control") | nindent 2 }}
data:
  key: {{ dig "data" "key" (randAlphaNum 40 | b64enc) $existing | quote }}
{{- end }}
