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
{{- with .replica }}
- {name: OCTAVO_NNODES, value: {{ quote $.own.nodes }}}
- name: OCTAVO_NODE_RANK
  valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
# In full, as the first pod's own hosts file has it: that pod listens at this address.
- name: OCTAVO_MASTER_ADDR
  value: {{ . }}-0.{{ include "octavo.name" $ }}-worker.{{ $.Release.Namespace }}.svc.{{ $.Values.clusterDomain }}
- {name: OCTAVO_MASTER_PORT, value: "29500"}
{{- end }}
{{- end }}

{{/* One replica, with a pod for each node. The context has its name, `replica`, and `replicaLabels`. */}}
{{- define "octavo.replicaSpec" -}}
serviceName: {{ include "octavo.name" . }}-worker
replicas: {{ .own.nodes }}
podManagementPolicy: Parallel
updateStrategy: {type: OnDelete} # so that `kubectl rollout restart` does not stop pods one by one
selector:
  matchLabels:
    {{- include "octavo.selector" . | nindent 4 }}
    {{- toYaml .replicaLabels | nindent 4 }}
template: {{- include "octavo.pod" . | nindent 2 }}
{{- if eq (toString (.own.cache).claim) "perPod" }}
persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}
volumeClaimTemplates:
  - metadata: {name: cache}
    spec: {{- include "octavo.cacheClaimSpec" . | nindent 6 }}
{{- end }}
{{- end }}

{{/*
The StatefulSet of the replica at `index`. A replica's pods refuse each other unless their settings
agree, so it is never changed: its name has a hash of its spec, and a change makes another.
*/}}
{{- define "octavo.replica" -}}
{{- $labels := dict "octavo/replica" (printf "%s-worker-%d" (include "octavo.name" .) .index) }}
{{- $hash := include "octavo.replicaSpec" (merge (dict "replica" "unnamed" "replicaLabels" $labels) .) | fromYaml | toJson | sha256sum | trunc 6 }}
{{- /* Kubernetes makes no pods for a StatefulSet whose name has over 52 characters. */}}
{{- $name := printf "%s-worker-%d-%s" (include "octavo.name" . | trunc 34) .index $hash }}
{{- $own := merge (dict "name" $name "replica" $name "replicaLabels" (merge (dict "octavo/settings" $hash) $labels)) . }}
{{- $spec := include "octavo.replicaSpec" $own | fromYaml }}
{{- if lt .index (int .own.partition) }}
{{- range (lookup "apps/v1" "StatefulSet" .Release.Namespace "").items }}
{{- if eq (dig "spec" "selector" "matchLabels" "octavo/replica" "" .) (get $labels "octavo/replica") }}
{{- $_ := set $own "name" .metadata.name }}
{{- $spec = .spec }}
{{- end }}
{{- end }}
{{- end -}}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "octavo.metadata" $own | nindent 2 }}
spec: {{- toYaml $spec | nindent 2 }}
{{- end }}

{{- if .Values.worker.enabled }}
{{- with merge (dict "service" "worker" "own" .Values.worker "envTemplate" "octavo.worker.env") . }}
{{- $_ := set . "resources" (include "octavo.worker.resources" . | fromJson) }}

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
---
{{ include "octavo.replica" (merge (dict "index" .) $worker) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
