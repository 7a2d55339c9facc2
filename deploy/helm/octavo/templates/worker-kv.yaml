{{/* As a JSON list, the ports at which a pod's ranks serve KV. They are below the ephemeral range. */}}
{{- define "octavo.kvPorts" -}}
{{- $ports := list }}
{{- $lacksCertificate := and .Values.internal.tlsSecret (not .Values.internal.rankTlsSecret) }}
{{- if and (eq .service "worker") (ne (toString (.own.kv).serve) "false") (not $lacksCertificate) }}
{{- range until (div (include "octavo.worker.ranks" .own | int) .own.nodes | int) }}
{{- $ports = append $ports (dict "name" (printf "kv-%d" .) "containerPort" (add 29600 .)) }}
{{- end }}
{{- end }}
{{- toJson $ports }}
{{- end }}

{{- define "octavo.kvEnv" -}}
{{- if ne (.own.role | default "both") "both" }}
- {name: OCTAVO_ROLE, value: {{ .own.role }}}
{{- end }}
{{- with include "octavo.kvPorts" . | fromJsonArray }}
- {name: OCTAVO_KV_PORT, value: {{ (first .).containerPort | int | quote }}}
- name: OCTAVO_KV_ADVERTISE_HOST
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
{{- end }}
{{- if eq (toString (.own.kv).serve) "false" }}
- {name: OCTAVO_KV_SERVE, value: "off"}
{{- end }}
{{- with (.own.kv).hostGiB }}
- {name: OCTAVO_KV_OFFLOADING_SIZE, value: {{ quote . }}}
{{- end }}
{{- with (.own.kv).diskGiB }}
- {name: OCTAVO_KV_DISK_PATH, value: /kv}
- {name: OCTAVO_KV_DISK_SIZE, value: {{ quote . }}}
{{- end }}
{{- end }}

{{/* As JSON, the volume of the disk tier. */}}
{{- define "octavo.kvVolume" -}}
{{- $source := .own.kv.diskVolume | default (dict "emptyDir" dict) }}
{{- if (.own.kv.diskClaim).size }}
{{- $source = dict "persistentVolumeClaim" (dict "claimName" (printf "%s-kv" (include "octavo.poolName" .))) }}
{{- end }}
{{- merge (dict "name" "kv") $source | toJson }}
{{- end }}

{{/* As JSON, the MiB of each resource that one pod's share of the tiers takes. */}}
{{- define "octavo.kvNeeds" -}}
{{- $needs := dict }}
{{- with (.own.kv).hostGiB }}
{{- $_ := set $needs "memory" (divf (mulf . 1024) $.own.nodes) }}
{{- end }}
{{- with (.own.kv).diskGiB }}
{{- if not $needs.memory }}
{{- /* Each rank then buffers its writes: 512 MiB, or two steps' KV, which on a GPU goes by the model. */}}
{{- $ranks := div (include "octavo.worker.ranks" $.own | int) $.own.nodes }}
{{- $_ := set $needs "memory" (mulf $ranks (ternary 2048 512 (eq $.own.device "cuda"))) }}
{{- end }}
{{- if hasKey (include "octavo.kvVolume" $ | fromJson) "emptyDir" }}
{{- $_ := set $needs "ephemeral-storage" (divf (mulf . 1024) $.own.nodes) }}
{{- end }}
{{- end }}
{{- toJson $needs }}
{{- end }}

{{- range include "octavo.workloads" (list . "worker") | fromJsonArray }}
{{- with merge . $ }}
{{- if and (.own.kv).diskGiB (.own.kv.diskClaim).size }}
{{- $claim := .own.kv.diskClaim }}
---
# Unlike the models' claim it goes with its release, since prompts can be recovered from KV.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "octavo.metadata" (merge (dict "name" (printf "%s-kv" (include "octavo.poolName" .))) .) | nindent 2 }}
spec:
  accessModes: [{{ $claim.accessMode | default "ReadWriteMany" }}]
  resources: {requests: {storage: {{ $claim.size }}}}
  {{- with $claim.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
