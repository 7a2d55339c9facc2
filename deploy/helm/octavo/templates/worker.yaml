{{/* Which model, for a worker and for the job that downloads it. */}}
{{- define "octavo.modelEnv" -}}
- {name: OCTAVO_MODEL, value: {{ quote .own.model }}}
{{- with .own.hubTokenSecret }}
- name: HF_TOKEN
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
{{- end }}
{{- end }}

{{- define "octavo.worker.env" -}}
{{ include "octavo.modelEnv" . }}
{{- with .own.servedModelName }}
- {name: OCTAVO_SERVED_MODEL_NAME, value: {{ quote . }}}
{{- end }}
- {name: OCTAVO_DEVICE, value: {{ .own.device }}}
- {name: OCTAVO_TENSOR_PARALLEL_SIZE, value: {{ quote .own.tensorParallelSize }}}
- {name: OCTAVO_PIPELINE_PARALLEL_SIZE, value: {{ quote .own.pipelineParallelSize }}}
{{- if gt (int .own.dataParallelAttentionSize) 1 }}
- {name: OCTAVO_DATA_PARALLEL_ATTENTION_SIZE, value: {{ quote .own.dataParallelAttentionSize }}}
{{- end }}
{{- include "octavo.kvEnv" . }}
{{- with .replica }}
- {name: OCTAVO_NNODES, value: {{ quote $.own.nodes }}}
- name: OCTAVO_NODE_RANK
  valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
# In full, as the first pod's own hosts file has it: that pod listens at this address.
- name: OCTAVO_MASTER_ADDR
  value: {{ . }}-0.{{ include "octavo.poolName" $ }}-worker.{{ $.Release.Namespace }}.svc.{{ $.Values.clusterDomain }}
- {name: OCTAVO_MASTER_PORT, value: "29500"}
{{- end }}
{{- end }}

{{- range include "octavo.workloads" (list . "worker") | fromJsonArray }}
{{- with merge . (dict "envTemplate" "octavo.worker.env") $ }}
---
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
{{- $rollout := include "octavo.rollout" . | fromJson }}
{{- range concat $rollout.wanted $rollout.kept }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "octavo.metadata" (merge (dict "name" .name) $worker) | nindent 2 }}
  annotations:
    octavo/protocol: {{ quote .protocol }} # read at the next upgrade
    {{- if has (toString ($worker.own.strategy).maxUnavailable) (list "0" "0%") }}
    argocd.argoproj.io/sync-options: PruneLast=true # there, an old replica goes once the new are ready
    {{- end }}
spec: {{- toYaml .spec | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
