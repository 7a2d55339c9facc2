{{/*
Helpers that take a `service` take the root context with two more keys: `service`, its name, and
`own`, its block of values.

Under `helm upgrade --reuse-values`, a value that the installed chart lacked is absent, default and
all. So a template gives the default again for each value that is newer than chart 0.1.0.
*/}}

{{- define "octavo.name" -}}
{{ .Values.fullnameOverride | default .Release.Name }}
{{- end }}

{{- define "octavo.fleet" -}}
{{ .Values.fleet | default (include "octavo.name" .) }}
{{- end }}

{{- define "octavo.tokenSecret" -}}
{{ .Values.internal.tokenSecret | default (printf "%s-token" (include "octavo.fleet" .)) }}
{{- end }}

{{/* Empty when there is no Redis. */}}
{{- define "octavo.redisSecret" -}}
{{ ternary (printf "%s-redis" (include "octavo.name" .)) .Values.redis.urlSecret .Values.redis.enabled }}
{{- end }}

{{/* The name that clients use for this release's model, and that metrics carry. */}}
{{- define "octavo.modelName" -}}
{{ .Values.worker.servedModelName | default .Values.worker.model }}
{{- end }}

{{/* A JSON list of the models that may rightly have no replica. */}}
{{- define "octavo.expectedModels" -}}
{{- $models := .Values.router.expectedModels | default list }}
{{- $keda := .Values.worker.keda | default dict }}
{{- if and .Values.worker.enabled $keda.enabled (not $keda.minReplicas) }}
{{- $models = append $models (include "octavo.modelName" .) }}
{{- end }}
{{- uniq $models | toJson }}
{{- end }}

{{/* PromQL matchers for this fleet's series. */}}
{{- define "octavo.fleetSeries" -}}
{{ (.Values.monitoring).matchers | default (printf "namespace=%q,fleet=%q" .Release.Namespace (include "octavo.fleet" .)) }}
{{- end }}

{{- define "octavo.selector" -}}
app.kubernetes.io/name: octavo
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: {{ .service }}
{{- end }}

{{- define "octavo.labels" -}}
{{ include "octavo.selector" . }}
app.kubernetes.io/part-of: {{ include "octavo.fleet" . | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* An object is named for its release and service, unless the context has a `name`. It may
have further `labels`. */}}
{{- define "octavo.metadata" -}}
name: {{ .name | default (printf "%s-%s" (include "octavo.name" .) .service) }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "octavo.labels" . | nindent 2 }}
  {{- with .labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{/*
The value that a Secret's key has in the cluster, or a new one. A new value at each upgrade would
lock the new pods out from the old. Takes (root, name, key).
*/}}
{{- define "octavo.keptSecret" -}}
{{- $existing := lookup "v1" "Secret" (first .).Release.Namespace (index . 1) -}}
{{ dig "data" (index . 2) "" $existing | b64dec | default (randAlphaNum 48) }}
{{- end }}
