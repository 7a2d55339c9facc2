{{- define "octavo.cacheSize" -}}
{{ (.own.cache).size | default "20Gi" }}
{{- end }}

{{/* The volume at a worker's /cache. */}}
{{- define "octavo.cacheVolume" -}}
{{- $claim := (.own.cache).claim | default "none" -}}
name: cache
{{- if or .own.cacheClaim (eq $claim "shared") }}
persistentVolumeClaim: {claimName: {{ .own.cacheClaim | default (printf "%s-cache" (include "octavo.name" .)) | quote }}}
{{- else if eq $claim "none" }}
emptyDir: {}
{{- else if eq (int .own.nodes) 1 }}
ephemeral:
  volumeClaimTemplate:
    spec: {{- include "octavo.cacheClaimSpec" . | nindent 6 }}
{{- end }}
{{- end }}

{{- define "octavo.cacheClaimSpec" -}}
accessModes: [{{ .own.cache.accessMode | default (ternary "ReadWriteMany" "ReadWriteOnce" (eq .own.cache.claim "shared")) }}]
resources: {requests: {storage: {{ include "octavo.cacheSize" . }}}}
{{- with .own.cache.storageClassName }}
storageClassName: {{ quote . }}
{{- end }}
{{- end }}

{{/*
A pod that takes the workers' flags and nodes, but no GPU. A worker that starts meanwhile waits on
the cache's file locks, so each file is fetched once.
*/}}
{{- define "octavo.downloadPod" -}}
metadata:
  {{- include "octavo.podMetadata" (merge (dict "service" "download") .) | nindent 2 }}
spec:
  {{- include "octavo.podSettings" (merge (dict "own" (omit .own "topologySpreadConstraints")) (omit . "own")) | nindent 2 }}
  {{- with (.own.affinity).nodeAffinity }}
  affinity: {nodeAffinity: {{ toJson . }}}
  {{- end }}
  restartPolicy: Never
  containers:
    - name: download
      image: {{ include "octavo.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args: {{ prepend .own.args "download" | toJson }}
      env:
        {{- include "octavo.modelEnv" . | nindent 8 }}
        {{- with .own.env }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with .own.envFrom }}
      envFrom: {{ toJson . }}
      {{- end }}
      resources: {requests: {cpu: "1", memory: 2Gi}}
      securityContext: {{ include "octavo.securityContext" . }}
      volumeMounts: {{- include "octavo.volumeMounts" . | nindent 8 }}
  volumes: {{- include "octavo.volumes" . | nindent 4 }}
{{- end }}

{{- if and .Values.worker.enabled .Values.worker.cache }}
{{- with merge (dict "service" "worker" "own" .Values.worker) . }}
{{- if eq (toString .own.cache.claim) "shared" }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "octavo.metadata" (merge (dict "name" (printf "%s-cache" (include "octavo.name" .))) .) | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep # it can take hours to fill
spec: {{- include "octavo.cacheClaimSpec" . | nindent 2 }}
{{- end }}
{{- if .own.cache.prefetch }}
{{- $pod := include "octavo.downloadPod" (merge (dict "own" (omit .own "kv")) (omit . "own")) }}
{{- /* A Job's pod cannot be changed, so other settings make another Job. */}}
{{- $name := printf "%s-download-%s" (include "octavo.name" .) (sha256sum $pod | trunc 6) }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "octavo.metadata" (merge (dict "service" "download" "name" $name) .) | nindent 2 }}
spec:
  template: {{- $pod | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
