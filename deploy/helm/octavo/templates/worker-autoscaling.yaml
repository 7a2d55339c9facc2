{{/* PromQL matchers for the series of this release's model, on routers and schedulers. */}}
{{- define "octavo.modelSeries" -}}
{{ printf "{%s,model_name=%q}" (include "octavo.fleetSeries" .) (include "octavo.modelName" .) }}
{{- end }}

{{/* PromQL for a scheduler's metric of this model, from replicas of these workers' role. Takes (context, name). */}}
{{- define "octavo.roleSeries" -}}
{{- $context := first . }}
{{- print (last .) (include "octavo.modelSeries" $context) }}
{{- if or $context.Values.worker.pools (ne ($context.own.role | default "both") "both") }}
{{- printf " and on(replica) octavo:replica_role{%s,role=%q}" (include "octavo.fleetSeries" $context) ($context.own.role | default "both") }}
{{- end }}
{{- end }}

{{/*
PromQL for the sum of an expression. With no series it is 0, but only while Prometheus has a metric
that the same service always reports: a fleet that is not scraped must not pass for an idle one.
Takes (root, expression, "router" or "scheduler").
*/}}
{{- define "octavo.sum" -}}
{{- $always := get (dict "router" "octavo:open_requests" "scheduler" "octavo:scheduler_replicas") (last .) }}
{{- printf "(sum(%s) or 0 * count(%s{%s}))" (index . 1) $always (include "octavo.fleetSeries" (first .)) }}
{{- end }}

{{/*
As JSON, the autoscaler's `metrics` and the recording `rules` that they read. A selector cannot hold
a model's name, which has a slash. So each of Octavo's metrics that has no selector is summed over
the model into a series that is labelled with the workers' Deployment.
*/}}
{{- define "octavo.perModel" -}}
{{- $label := dict "workers" (printf "%s-worker" (include "octavo.poolName" .)) }}
{{- $metrics := .own.autoscaling.metrics | default list | deepCopy }}
{{- $rules := list }}
{{- range $metrics }}
{{- $metric := dig "external" "metric" dict . }}
{{- if and (hasPrefix "octavo:" ($metric.name | default "")) (not $metric.selector) }}
{{- $record := printf "%s:sum" $metric.name }}
{{- $sum := include "octavo.sum" (list $ (include "octavo.roleSeries" (list $ $metric.name)) "scheduler") }}
{{- $rules = append $rules (dict "record" $record "expr" $sum "labels" (merge (dict "namespace" $.Release.Namespace) $label)) }}
{{- $_ := set $metric "name" $record }}
{{- $_ := set $metric "selector" (dict "matchLabels" $label) }}
{{- end }}
{{- end }}
{{- dict "metrics" $metrics "rules" $rules | toJson }}
{{- end }}

{{- range include "octavo.workloads" (list . "worker") | fromJsonArray }}
{{- with merge . $ }}
{{- if and .own.autoscaling.enabled .own.autoscaling.perModel }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "octavo.metadata" (merge (dict "labels" (.Values.monitoring).labels) .) | nindent 2 }}
spec:
  groups:
    - name: octavo-autoscaling
      rules: {{- (include "octavo.perModel" . | fromJson).rules | toYaml | nindent 8 }}
{{- end }}

{{- if (.own.keda).enabled }}
{{- $keda := .own.keda }}
{{- $model := include "octavo.modelSeries" . }}
{{- $running := include "octavo.sum" (list . (include "octavo.roleSeries" (list . "octavo:num_requests_running")) "scheduler") }}
{{- $waiting := include "octavo.sum" (list . (include "octavo.roleSeries" (list . "octavo:num_requests_waiting")) "scheduler") }}
{{- $unplaced := include "octavo.sum" (list . (print "octavo:requests_unplaced" $model) "router") }}
{{- /* A short call can come and go between two scrapes, but it moves this counter. */}}
{{- $served := include "octavo.sum" (list . (printf "rate(octavo:generation_tokens_total%s[2m])" $model) "router") }}
{{- $triggers := dict
  "open" (list (printf "%s + %s + %s" $running $waiting $unplaced) ($keda.requestsPerReplica | default 64))
  "waiting" (list $waiting ($keda.waitingPerReplica | default 4))
  "used" (list (printf "%s > bool 0" $served) 1)
}}
{{- $cooldown := dig "cooldownSeconds" 900 $keda | int }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "octavo.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ include "octavo.poolName" . }}-worker}
  minReplicaCount: {{ int $keda.minReplicas }}
  maxReplicaCount: {{ $keda.maxReplicas | default 8 | int }}
  pollingInterval: 10
  cooldownPeriod: {{ $cooldown }}
  initialCooldownPeriod: {{ $cooldown }} # or workers that are idle when KEDA is enabled go at once
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: {{ min $cooldown 3600 }}}
  triggers:
    {{- range $name, $trigger := $triggers }}
    - type: prometheus
      name: {{ $name }}
      metadata:
        serverAddress: {{ required "Set worker.keda.prometheusAddress to the URL of the Prometheus that scrapes the fleet." $keda.prometheusAddress | quote }}
        query: {{ first $trigger | quote }}
        threshold: {{ last $trigger | quote }}
        {{- /* An empty answer is then an error, at which KEDA keeps the count. */}}
        {{- range $key, $value := merge dict ($keda.triggerMetadata | default dict) (dict "ignoreNullValues" "false") }}
        {{ $key }}: {{ quote $value }}
        {{- end }}
      {{- with $keda.authenticationRef }}
      authenticationRef: {{ toJson . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
