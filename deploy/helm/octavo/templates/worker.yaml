{{- define "octavo.worker.env" -}}
- {name: OCTAVO_MODEL, value: {{ quote .own.model }}}
- {name: OCTAVO_DEVICE, value: {{ .own.device }}}
- {name: OCTAVO_TENSOR_PARALLEL_SIZE, value: {{ quote .own.tensorParallelSize }}}
- {name: OCTAVO_PIPELINE_PARALLEL_SIZE, value: {{ quote .own.pipelineParallelSize }}}
{{- with .replica }}
- {name: OCTAVO_NNODES, value: {{ quote $.own.nodes }}}
- name: OCTAVO_NODE_RANK
  valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
# In full, as the first pod's own hosts file has it: that pod listens at this address.
- name: OCTAVO_MASTER_ADDR
  value: {{ . }}-0.{{ include "octavo.name" $ }}-worker.{{ $.Release.Namespace }}.svc.{{ $.Values.clusterDomain }}
- {name: OCTAVO_MASTER_PORT, value: "29500"}
{{- end }}
{{- with .own.hubTokenSecret }}
- name: HF_TOKEN
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
{{- end }}
{{- end }}

{{- if .Values.worker.enabled }}
{{- with merge (dict "service" "worker" "own" .Values.worker) . }}
{{- $_ := set . "resources" (deepCopy (.own.resources | default dict)) }}
{{- if eq .own.device "cuda" }}
{{- $gpus := div (mul .own.tensorParallelSize .own.pipelineParallelSize) .own.nodes }}
{{- $_ := merge .resources (dict "limits" (dict .own.gpuResource $gpus)) }}
{{- end }}

{{- if eq (int .own.nodes) 1 }}
{{ include "octavo.deployment" . }}
{{- else }}
# Gives each pod a name, and before it is ready: it can only become so by meeting the others.
apiVersion: v1
kind: Service
metadata: {{- include "octavo.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "octavo.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8002, targetPort: http}
{{- $worker := . }}
{{- range until (int .own.replicas) }}
{{- $name := printf "%s-worker-%d" (include "octavo.name" $) . }}
{{- with merge (dict "name" $name "replica" $name) $worker }}
---
# One replica, with a pod for each node.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "octavo.metadata" . | nindent 2 }}
spec:
  serviceName: {{ include "octavo.name" . }}-worker
  replicas: {{ .own.nodes }}
  podManagementPolicy: Parallel
  # A rolling update would stop every replica at once, then wait for ever on a new pod that its
  # old peers refuse. Delete one replica's pods together instead.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      {{- include "octavo.selector" . | nindent 6 }}
      octavo/replica: {{ .replica }}
  template: {{- include "octavo.pod" . | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
