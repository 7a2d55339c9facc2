{{/* The Deployment of a router, a scheduler or a one-node worker, with its autoscaler if any. */}}
{{- define "octavo.deployment" -}}
{{- $replicas := include "octavo.replicas" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "octavo.metadata" . | nindent 2 }}
  annotations: # read at the next upgrade
    octavo/replicas: {{ include "octavo.replicasAsked" . | quote }}
    octavo/replicas-stated: {{ ne $replicas "" | quote }}
spec:
  {{- with $replicas }}
  replicas: {{ . }}
  {{- end }}
  progressDeadlineSeconds: {{ add .own.startupSeconds 600 }}
  strategy: {type: RollingUpdate, rollingUpdate: {{ toJson .own.strategy }}}
  selector:
    matchLabels: {{- include "octavo.selector" . | nindent 6 }}
  template: {{- include "octavo.pod" . | nindent 4 }}
{{- if (.own.autoscaling).enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "octavo.metadata" . | nindent 2 }}
  {{- if eq .service "worker" }}
  annotations:
    # Helm removes this only after it has made a ScaledObject, which KEDA would refuse as a rival.
    validations.keda.sh/hpa-ownership: "false"
  {{- end }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "octavo.poolName" . }}-{{ .service }}}
  {{- $defaults := dict "minReplicas" (ternary 1 2 (eq .service "worker")) "maxReplicas" 8 }}
  {{- $spec := merge (omit .own.autoscaling "enabled" "perModel" | deepCopy) $defaults }}
  {{- if .own.autoscaling.perModel }}
  {{- $_ := set $spec "metrics" (include "octavo.perModel" . | fromJson).metrics }}
  {{- end }}
  {{- toYaml $spec | nindent 2 }}
{{- end }}
{{- end }}

{{- define "octavo.replicasAsked" -}}
{{ if or (.own.autoscaling).enabled (.own.keda).enabled }}auto{{ else }}{{ int .own.replicas }}{{ end }}
{{- end }}

{{/*
A Deployment's `replicas`, or nothing to leave the field out.

A count that an autoscaler or `kubectl scale` has set is kept until the value changes: to state
another would be a conflict. For an autoscaler the field is best left out, so that a rollback leaves
it alone too, but while Helm holds it, that would reset it to 1.
*/}}
{{- define "octavo.replicas" -}}
{{- $asked := include "octavo.replicasAsked" . }}
{{- $live := lookup "apps/v1" "Deployment" .Release.Namespace (printf "%s-%s" (include "octavo.poolName" .) .service) }}
{{- if eq $asked "auto" }}
{{- if and $live (eq (include "octavo.holdsReplicas" $live) "true") }}{{ $live.spec.replicas }}{{ end }}
{{- else if eq $asked (dig "metadata" "annotations" "octavo/replicas" "" $live) }}
{{- $live.spec.replicas }}
{{- else }}
{{- $asked }}
{{- end }}
{{- end }}

{{/*
Whether Helm holds this live Deployment's `replicas`. Under server-side apply the object says so.
Otherwise it does if the last revision stated them, as chart 0.1.0 did unless it had an autoscaler.
*/}}
{{- define "octavo.holdsReplicas" -}}
{{- $holds := dig "metadata" "annotations" "octavo/replicas-stated" "" . }}
{{- if not $holds }}
{{- $holds = not (lookup "autoscaling/v2" "HorizontalPodAutoscaler" .metadata.namespace .metadata.name) }}
{{- end }}
{{- range .metadata.managedFields }}
{{- $fields := dig "fieldsV1" "f:spec" dict . }}
{{- if and (eq .operation "Apply") (hasKey $fields "f:selector") }}
{{- $holds = hasKey $fields "f:replicas" }}
{{- end }}
{{- end }}
{{- $holds }}
{{- end }}
