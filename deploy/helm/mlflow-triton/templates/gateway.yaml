{{- if .Values.gateway.enabled }}
{{- $own := .Values.gateway }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "mlflow-triton.metadata" (list . "gateway" "gateway") | nindent 2 }}
spec:
  {{- include "mlflow-triton.replicaCount" (list . "gateway") | nindent 2 }}
  selector:
    matchLabels:
      {{- include "mlflow-triton.selector" (list . "gateway") | nindent 6 }}
  template:
    metadata:
      {{- include "mlflow-triton.podMetadata" (list . "gateway" 0) | nindent 6 }}
    spec:
      {{- include "mlflow-triton.pod" (list . "gateway") | nindent 6 }}
      # The gateway takes up to 25 s to finish its requests.
      terminationGracePeriodSeconds: {{ add $own.drainSeconds 30 }}
      containers:
        # It has neither the key to the load routes nor the bucket's credentials.
        - name: gateway
          {{- include "mlflow-triton.ourImage" . | nindent 10 }}
          command: [mlflow-triton, gateway]
          args:
            - --listen=0.0.0.0:5000
            {{- with $own.model }}
            - {{ include "mlflow-triton.text" (printf "--model=%s" .) }}
            {{- end }}
          env:
            {{- with $own.tokenSecret }}
            - name: MLFLOW_TRITON_GATEWAY_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: token}
            {{- end }}
            {{- $target := dict "TRITON_URL" (include "mlflow-triton.replicas" .) "MLFLOW_TRITON_CACHE" "/tmp/cache" }}
            {{- include "mlflow-triton.variables" (list $target $own.env) | trim | nindent 12 }}
          envFrom: {{ toJson $own.envFrom }}
          ports:
            - {name: http, containerPort: 5000}
          startupProbe:
            httpGet: {path: /version, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            # With --model, /ping fails while that one model does, which must not take the others away.
            httpGet: {path: {{ if $own.model }}/version{{ else }}/ping{{ end }}, port: http}
            periodSeconds: 5
            timeoutSeconds: 15
          livenessProbe:
            httpGet: {path: /version, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ $own.drainSeconds | quote }}]}
          resources: {{ toJson $own.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "mlflow-triton.metadata" (list . "gateway" "gateway") | nindent 2 }}
  annotations: {{ toJson $own.service.annotations }}
spec:
  type: {{ $own.service.type | quote }}
  selector:
    {{- include "mlflow-triton.selector" (list . "gateway") | nindent 4 }}
  ports:
    - {name: http, port: 5000, targetPort: http}
---
{{ include "mlflow-triton.scaling" (list . "gateway") }}
{{- end }}
