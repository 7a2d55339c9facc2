{{/* Peers: the fleet's pods of some services, in any release. Takes (root, services). */}}
{{- define "octavo.members" -}}
- podSelector:
    matchLabels:
      app.kubernetes.io/name: octavo
      app.kubernetes.io/part-of: {{ include "octavo.fleet" (first .) | quote }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: {{ rest . | toJson }}}
{{- with (first .).Values.networkPolicy.members }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- $policy := .Values.networkPolicy }}
{{- $scrapers := $policy.monitoring }}
{{- if and ((.Values.monitoring).serviceMonitor).enabled (not $scrapers) }}
{{- /* The pods that Prometheus Operator makes, in any namespace. */}}
{{- $names := dict "key" "app.kubernetes.io/name" "operator" "In" "values" (list "prometheus" "prometheus-agent") }}
{{- $scrapers = list (dict "namespaceSelector" dict "podSelector" (dict "matchExpressions" (list $names))) }}
{{- end }}
{{- if $policy.enabled }}
{{- range include "octavo.workloads" (list . "router" "scheduler" "worker" "redis") | fromJsonArray }}
{{- with merge . $ }}
{{- $service := .service }}
{{- $kvPorts := include "octavo.kvPorts" . | fromJsonArray }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "octavo.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "octavo.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- /* A worker on one node that serves no KV only dials out, so it may have no rule at all. */}}
  {{- if or (ne $service "worker") (gt (int .own.nodes) 1) $kvPorts $scrapers }}
  ingress:
  {{- end }}
    {{- if eq $service "router" }}
    - ports: [{port: http}, {port: grpc}]
      {{- with $policy.clients }}
      from: {{ toJson . }}
    - ports: [{port: http}]
      from:
        - podSelector:
            matchLabels: {{- include "octavo.selector" (merge (dict "service" "test") $) | nindent 14 }}
      {{- end }}
    {{- else if eq $service "scheduler" }}
    - ports: [{port: grpc}]
      from: {{- include "octavo.members" (list . "router" "worker") | nindent 8 }}
    {{- else if eq $service "redis" }}
    - ports: [{port: redis}]
      from: {{- include "octavo.members" (list . "router" "scheduler") | nindent 8 }}
    {{- else if gt (int .own.nodes) 1 }}
    # torch.distributed takes any free port, and nothing but this rule keeps strangers from it.
    - from:
        - podSelector:
            matchLabels: {{- include "octavo.selector" . | nindent 14 }}
    {{- end }}
    {{- if $kvPorts }}
    - ports:
        {{- range $kvPorts }}
        - {port: {{ .name }}}
        {{- end }}
      from: {{- include "octavo.members" (list . "worker") | nindent 8 }}
    {{- end }}
    {{- if and $scrapers (ne $service "redis") }}
    - ports: [{port: http}]
      from: {{ toJson $scrapers }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
