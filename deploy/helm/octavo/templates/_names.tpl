{{/*
Helpers that take a `service` take the root context with two more keys: `service`, its name, and
`own`, its block of values. For the workers of one of `worker.pools`, there is also its name, `pool`.

Under `helm upgrade --reuse-values`, a value that the installed chart lacked is absent, default and
all. So a template gives the default again for each value that is newer than chart 0.1.0.
*/}}

{{- define "octavo.name" -}}
{{ .Values.fullnameOverride | default .Release.Name }}
{{- end }}

{{/* The start of the names of a service's own objects. */}}
{{- define "octavo.poolName" -}}
{{ list (include "octavo.name" .) .pool | compact | join "-" }}
{{- end }}

{{/*
As a JSON list, the keys to add to the root context for each set of pods: the routers, the schedulers,
the workers, and each of their pools. Takes (root, services).
*/}}
{{- define "octavo.workloads" -}}
{{- $workloads := list }}
{{- range $service := rest . }}
{{- $own := get (first $).Values $service }}
{{- if $own.enabled }}
{{- $workloads = append $workloads (dict "service" $service "own" $own) }}
{{- range $pool, $values := $own.pools }}
{{- $laid := include "octavo.overlay" (list (omit $own "pools") $values) | fromJson }}
{{- if $laid.enabled }}
{{- $workloads = append $workloads (dict "service" $service "own" $laid "pool" $pool) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $workloads }}
{{- end }}

{{/* Where a context's `own` is in the values, for messages. */}}
{{- define "octavo.valuesPath" -}}
{{ .service }}{{ with .pool }}.pools.{{ . }}{{ end }}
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
{{- $sleeps := false }}
{{- $stays := false }}
{{- range include "octavo.workloads" (list . "worker") | fromJsonArray }}
{{- if and (.own.keda).enabled (not .own.keda.minReplicas) }}
{{- $sleeps = true }}
{{- else if ne (include "octavo.replicasAsked" .) "0" }}
{{- $stays = true }}
{{- end }}
{{- end }}
{{- if and $sleeps (not $stays) }}
{{- $models = append $models (include "octavo.modelName" .) }}
{{- end }}
{{- uniq $models | toJson }}
{{- end }}

{{/* PromQL matchers for this fleet's series. */}}
{{- define "octavo.fleetSeries" -}}
{{ (.Values.monitoring).matchers | default (printf "namespace=%q,fleet=%q" .Release.Namespace (include "octavo.fleet" .)) }}
{{- end }}

{{/* A pool is an instance of its own: the other workers' selector, which cannot change, must miss it. */}}
{{- define "octavo.selector" -}}
app.kubernetes.io/name: octavo
app.kubernetes.io/instance: {{ list .Release.Name .pool | compact | join "." | quote }}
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
name: {{ .name | default (printf "%s-%s" (include "octavo.poolName" .) .service) }}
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
