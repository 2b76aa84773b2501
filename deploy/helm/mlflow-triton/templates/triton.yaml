{{- $own := .Values.triton }}
{{- $shared := include "mlflow-triton.sharedVariables" . | fromYaml }}
{{- $restriction := "model-repository,shared-memory,logging,trace:mlflow-triton-key=$(CONTROL_KEY)" }}
{{- $resources := deepCopy $own.resources }}
{{- if $own.gpus }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict "nvidia.com/gpu" $own.gpus)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "mlflow-triton.metadata" (list . "triton" "triton") | nindent 2 }}
spec:
  {{- include "mlflow-triton.replicaCount" (list . "triton") | nindent 2 }}
  strategy: {type: RollingUpdate, rollingUpdate: {{ toJson $own.rollingUpdate }}}
  # Clients must have found a new pod in DNS before an old one goes.
  minReadySeconds: 30
  progressDeadlineSeconds: 1800
  selector:
    matchLabels:
      {{- include "mlflow-triton.selector" (list . "triton") | nindent 6 }}
  template:
    metadata:
      {{- include "mlflow-triton.podMetadata" (list . "triton" 8002) | nindent 6 }}
    spec:
      {{- include "mlflow-triton.pod" (list . "triton") | nindent 6 }}
      serviceAccountName: {{ $own.serviceAccountName | default (printf "%s-bucket" (include "mlflow-triton.name" .)) | quote }}
      # Triton takes up to 30 s to exit.
      terminationGracePeriodSeconds: {{ add $own.drainSeconds 40 }}
      initContainers:
        # NVIDIA's image has neither installer, and Triton does not start on a prefix that holds nothing.
        - name: prepare
          {{- include "mlflow-triton.ourImage" . | nindent 10 }}
          command: [sh, -c, "cp /usr/local/bin/uv /usr/local/bin/micromamba /tools/ && mlflow-triton server prepare"]
          env:
            {{- include "mlflow-triton.variables" (list $shared $own.env) | trim | nindent 12 }}
          {{- include "mlflow-triton.envFrom" (list . $own) | nindent 10 }}
          resources: {{ toJson .Values.sidecar.resources }}
          volumeMounts:
            - {name: tools, mountPath: /tools}
            - {name: sidecar-tmp, mountPath: /tmp}
            {{- range $own.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      containers:
        - name: triton
          image: {{ $own.image | quote }}
          {{- include "mlflow-triton.restricted" . | nindent 10 }}
          command: [tritonserver]
          # There is no --load-model. The sidecar loads the models, so one whose load hangs cannot hold up the start.
          args:
            - {{ include "mlflow-triton.text" (printf "--model-repository=%s" (include "mlflow-triton.repository" .)) }}
            - --model-control-mode=explicit
            - --exit-on-error=false
            - --strict-readiness=false
            - --http-address=0.0.0.0
            - --grpc-address=0.0.0.0
            - --metrics-address=0.0.0.0
            - --http-restricted-api={{ $restriction }}
            - --grpc-restricted-protocol={{ $restriction }}
            {{- range $own.extraArgs }}
            - {{ include "mlflow-triton.text" . }}
            {{- end }}
          env:
            {{- include "mlflow-triton.keyVariable" . | nindent 12 }}
            {{- $tools := dict "MLFLOW_TRITON_UV" "/tools/uv" "MLFLOW_TRITON_CONDA" "/tools/micromamba" }}
            {{- if not $own.gpus }}
            {{- /* The image asks NVIDIA's runtime for all GPUs of the node. */}}
            {{- $_ := set $tools "NVIDIA_VISIBLE_DEVICES" "void" }}
            {{- end }}
            {{- include "mlflow-triton.variables" (list $shared $tools $own.env) | trim | nindent 12 }}
          {{- include "mlflow-triton.envFrom" (list . $own) | nindent 10 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ $own.drainSeconds | quote }}]}
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tools, mountPath: /tools, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- range $own.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
        - name: sidecar
          {{- include "mlflow-triton.ourImage" . | nindent 10 }}
          command: [mlflow-triton, sidecar]
          args:
            - --target=triton://localhost:8000?grpc=8001
            - --peers={{ include "mlflow-triton.replicas" . }}
            - --listen=0.0.0.0:8003
            - --interval={{ .Values.sidecar.intervalSeconds }}
            - --patience={{ .Values.sidecar.patienceSeconds }}
          env:
            {{- include "mlflow-triton.keyHeaders" . | nindent 12 }}
            {{- include "mlflow-triton.variables" (list $shared $own.env) | trim | nindent 12 }}
          {{- include "mlflow-triton.envFrom" (list . $own) | nindent 10 }}
          ports:
            - {name: sidecar, containerPort: 8003}
          startupProbe:
            httpGet: {path: /healthz, port: sidecar}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /ready, port: sidecar}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: sidecar}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.sidecar.resources }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: sidecar-tmp, mountPath: /tmp}
            {{- range $own.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {{ merge (dict "name" "cache") ($own.cache | default (dict "emptyDir" dict)) | toJson }}
        - {name: tools, emptyDir: {}}
        # Triton downloads each model from the bucket to here.
        - {name: tmp, emptyDir: {}}
        - {name: sidecar-tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $own.shmSize | quote }}}}
        {{- range $own.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "mlflow-triton.metadata" (list . "triton" "triton") | nindent 2 }}
  annotations: {{ toJson $own.service.annotations }}
spec:
  type: {{ $own.service.type | quote }}
  selector:
    {{- include "mlflow-triton.selector" (list . "triton") | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
---
# Its name has the address of each ready pod, for dns://.
apiVersion: v1
kind: Service
metadata:
  {{- include "mlflow-triton.metadata" (list . "triton" "triton-ready") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "mlflow-triton.selector" (list . "triton") | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
---
{{ include "mlflow-triton.scaling" (list . "triton") }}
