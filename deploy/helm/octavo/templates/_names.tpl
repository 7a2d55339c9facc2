{{/*
Helpers that take a `service` take the root context with two more keys: `service`, its name, and
`own`, its block of values.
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

{{/* An object is named for its release and service, unless the context has a `name`. */}}
{{- define "octavo.metadata" -}}
name: {{ .name | default (printf "%s-%s" (include "octavo.name" .) .service) }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "octavo.labels" . | nindent 2 }}
{{- end }}

{{/*
The value that a Secret's key has in the cluster, or a new one. A new value at each upgrade would
lock the new pods out from the old. Takes (root, name, key).
*/}}
{{- define "octavo.keptSecret" -}}
{{- $existing := lookup "v1" "Secret" (first .).Release.Namespace (index . 1) -}}
{{ dig "data" (index . 2) "" $existing | b64dec | default (randAlphaNum 48) }}
{{- end }}
